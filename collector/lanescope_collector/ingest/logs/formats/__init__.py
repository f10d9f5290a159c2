"""One module for each agent. Each has a `FORMAT`, and is found by being here."""

import pkgutil
from functools import cache
from importlib import import_module

from lanescope_collector.ingest.logs.calls import LogFormat


@cache
def log_formats() -> list[LogFormat]:
    return [import_module(f"{__name__}.{module.name}").FORMAT for module in pkgutil.iter_modules(__path__)]


def agents_in_words() -> str:
    *others, last = (each.title for each in log_formats())
    return f"{', '.join(others)} or {last}"
