"""A WSGI application for gunicorn's multiprocess mode."""

import os
from contextlib import suppress

from prometheus_client import CollectorRegistry, make_wsgi_app, multiprocess

from lanescope import Budgeter, RequiredOverflow, Usage, export_to_collector
from lanescope.spend import RunBudget
from tests.builders import candidates, triage, triage_policy

export_to_collector(os.environ["COLLECTOR"], service="web")
budgeter = Budgeter(triage_policy())
multiprocess.MultiProcessCollector(registry := CollectorRegistry())
metrics = make_wsgi_app(registry)


def application(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        return metrics(environ, start_response)
    with budgeter.allocate(triage()).call(provider="p", model="m", run=RunBudget(5000)) as call:
        call.record(Usage(input_tokens=700, output_tokens=256, cache_read_tokens=200, output_truncated=True))
    with suppress(RequiredOverflow):
        budgeter.allocate(candidates(("big", "tools", 999, {"required": True})))
    start_response("200 OK", [])
    return [b"ok"]
