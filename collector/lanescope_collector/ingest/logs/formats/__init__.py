"""The log formats. Each module here describes one agent's in its `FORMAT`, and is discovered automatically."""

import pkgutil
from functools import cache
from importlib import import_module

from lanescope_collector.ingest.logs.calls import LogFormat


@cache
def log_formats() -> list[LogFormat]:
    return [import_module(f"{__name__}.{module.name}").FORMAT for module in pkgutil.iter_modules(__path__)]


def agents_in_words() -> str:
    """Return the agents' names for use in a sentence, as in "Claude Code, Codex or pi"."""
    *others, last = (log_format.title for log_format in log_formats())
    return f"{', '.join(others)} or {last}"
