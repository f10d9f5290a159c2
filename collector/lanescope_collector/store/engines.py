"""Chooses the engine that reads a store."""

import os

from lanescope.errors import LanescopeError
from lanescope_collector.store.reader import DuckDbReader, Reader
from lanescope_collector.store.store import Store


def connect(store: str | os.PathLike[str], *, engine: str | None = None) -> Reader:
    """Read a store with the embedded DuckDB or, given `trino://host:port/catalog/schema`, with Trino."""
    if not engine or engine == "duckdb":
        return DuckDbReader(Store(store))
    try:
        from lanescope_collector.store.trino import TrinoReader
    except ImportError:
        raise LanescopeError("engine_unavailable", "--engine needs the trino extra. Install it.") from None
    return TrinoReader(Store(store), engine)
