"""Receives traces, stores them, and answers questions about them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lanescope_collector.reading import connect
    from lanescope_collector.store.reader import Reader

__all__ = ["Reader", "connect"]
_MODULES = {"Reader": "store.reader", "connect": "reading"}


def __getattr__(name: str) -> Any:
    # These are imported on first use, because a process that only reads logs needs no DuckDB.
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
