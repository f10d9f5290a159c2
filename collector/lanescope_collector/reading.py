"""Opens a store to read it. The reader catches the derived tables up first, if it may write."""

import os
from datetime import timedelta
from functools import partial

from lanescope.errors import LanescopeError
from lanescope_collector.store.reader import DuckDbReader, Reader
from lanescope_collector.store.store import Store

PAGE_PATIENCE = timedelta(seconds=60)


def connect(store: str | os.PathLike[str], *, engine: str | None = None) -> Reader:
    """Read a store with the embedded DuckDB or, given `trino://host:port/catalog/schema`, with Trino."""
    opened = Store(store)
    opened.publish_if_moved()
    if trino := _trino_reader(opened, engine):
        return trino
    return DuckDbReader(opened, catch_up=partial(_catch_up, opened))


def connect_for_pages(store: str, engine: str | None) -> Reader:
    """Return a reader for the dashboard.

    It shows what it can of a damaged store, and leaves the deriving of a large store to the collector.
    """
    opened = Store(store)
    opened.publish_if_moved()
    if trino := _trino_reader(opened, engine):
        return trino
    return DuckDbReader(opened, catch_up=partial(_catch_up, opened), patience=PAGE_PATIENCE, partial=True)


def _catch_up(store: Store) -> None:
    # Most commands find nothing to derive, and need not load this.
    from lanescope_collector.derived.deriver import Deriver

    Deriver(store).catch_up()


def _trino_reader(store: Store, engine: str | None) -> Reader | None:
    if not engine or engine == "duckdb":
        return None
    try:
        from lanescope_collector.store.trino import TrinoReader
    except ImportError:
        raise LanescopeError("engine_unavailable", "--engine needs the trino extra. Install it.") from None
    return TrinoReader(store, engine)
