"""A WSGI application for gunicorn's multiprocess mode. It uses the policy that `init` writes, and the default counter."""

import os
from contextlib import suppress

from prometheus_client import CollectorRegistry, make_wsgi_app, multiprocess

from lanescope import Budgeter, RequiredOverflow, Usage, export_to_collector
from lanescope.spend import RunBudget
from tests.builders import starter
from tests.wire import filler

export_to_collector(os.environ["COLLECTOR"], service="web")
budgeter = Budgeter(starter(window=8000))
multiprocess.MultiProcessCollector(registry := CollectorRegistry())
metrics = make_wsgi_app(registry)


def application(environ, start_response):
    if environ["PATH_INFO"] == "/metrics":
        return metrics(environ, start_response)
    context = budgeter.fit("Why?", system=filler(300), evidence=[filler(900, number) for number in range(30)])
    with context.call(provider="anthropic", model="claude-sonnet-4-5", run=RunBudget(50_000)) as call:
        context.anthropic_messages()
        call.record(Usage(input_tokens=3000, output_tokens=256, cache_read_tokens=200, output_truncated=True))
    with suppress(RequiredOverflow):
        budgeter.fit(filler(9000))
    start_response("200 OK", [])
    return [b"ok"]
