"""Runs SQL on a store's views. Every query in lanescope is written for DuckDB and goes through a Reader."""

import glob
import os
import tempfile
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.store import views
from lanescope_collector.store.models import Models
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import DataFile, Table, to_ms

MEMORY_LIMIT = "1GB"  # Past it, DuckDB spills to a temporary folder.
# DuckDB keeps the footers of replaced files too, at about 0.6 MB each. Past this many, a new database takes over.
STALE_FOOTERS = 50
REACH = timedelta(hours=1)  # How far apart in time the spans of one call are looked for.
# A filter on `calls` cannot reach the joins that find foreign calls, so each cursor's variables bound those.
_NEARBY = """SELECT * FROM _spans WHERE time BETWEEN
    coalesce(getvariable('since'), '-infinity'::TIMESTAMPTZ) AND coalesce(getvariable('until'), 'infinity'::TIMESTAMPTZ)"""


class Bounded(str):
    """A query that needs no span more than REACH outside a time range. The engine may then skip the rest."""

    since: datetime | None = None
    until: datetime | None = None
    only_calls: bool = False  # The range holds for `calls`, but it reads other rows from any time.

    def needs(self, file: DataFile) -> bool:
        too_early = self.since and file.last_ms < to_ms(self.since - REACH)
        too_late = self.until and file.first_ms > to_ms(self.until + REACH)
        return self.only_calls or not (too_early or too_late)


class Snapshot(Struct, frozen=True):
    """All that a query's answer depends on."""

    files: dict[str, list[DataFile]]  # By table.
    views: dict[str, str]


class Reader(ABC):
    """Safe to share between threads."""

    store: Store
    snapshot: Snapshot | None = None  # Unknown where the engine picks the version of each query itself.

    @abstractmethod
    def refresh(self) -> object:
        """Move to the newest commit. The result changes whenever a query's answer might."""

    @abstractmethod
    def batches(self, sql: str, size: int = 8192, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        """At least one batch, so that an empty result still has its columns."""

    def register(self) -> None:
        """Make the views in an engine that keeps them. The embedded one makes its own at each start."""
        self.refresh()

    def table(self, sql: str, seconds: float | None = None) -> pa.Table:
        return pa.Table.from_batches(list(self.batches(sql, 65_536, seconds)))

    def rows(self, sql: str) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = self.table(sql).to_pylist()
        return rows


def connect(store: str | os.PathLike[str], *, engine: str | None = None) -> Reader:
    """Read a store with the embedded DuckDB or, given `trino://host:port/catalog/schema`, with Trino."""
    if not engine or engine == "duckdb":
        return DuckDbReader(Store(store))
    try:
        from lanescope_collector.store.trino import TrinoReader
    except ImportError:
        raise LanescopeError("engine_unavailable", "--engine needs the trino extra. Install it.") from None
    return TrinoReader(Store(store), engine)


class DuckDbReader(Reader):
    def __init__(self, store: Store, **settings: str | int) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._state: tuple[int, int, Models] | None = None
        self._sources: dict[str, Any] = {}
        self._settings = settings
        self._seen: set[str] = set()
        self.refresh()

    def refresh(self) -> object:
        with self._lock, self.store.reaching():
            tables = (self.store.spans, self.store.cache_calls)
            snapshots, models = [table.snapshot() for table in tables], self.store.models()
            state = (snapshots[0][0], snapshots[1][0], models)
            if state != self._state:
                self._sources = {
                    t.name: self._source(t, files) for t, (_, files) in zip(tables, snapshots, strict=True)
                }
                live = {file.name for _, files in snapshots for file in files}
                definitions = views.definitions(models)
                self._define(definitions, live)
                self._state = state
                self.snapshot = Snapshot(
                    {"spans": snapshots[0][1], "cache_calls": snapshots[1][1]}, definitions
                )
            return repr(state)

    def _define(self, definitions: dict[str, str], live: set[str]) -> None:
        queries = {f"_{name}": query for name, (query, _) in self._sources.items()}
        if self._state and len(self._seen - live) <= len(live) + STALE_FOOTERS:
            database, seen = self._database, self._seen | live
            queries["_prices"] = definitions["_prices"]
        else:
            database, seen = _open_database(self._settings), live
            reported = definitions["_reported_calls"].replace("_spans", "_nearby")
            queries |= {"_nearby": _NEARBY, **definitions, "_reported_calls": reported}
        with self._cursor(database, None) as cursor:
            for name, query in queries.items():
                cursor.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")
        self._database: duckdb.DuckDBPyConnection = database
        self._seen = seen

    def _source(self, table: Table, files: list[DataFile]) -> tuple[str, Any]:
        if files and table.location.local:
            chosen = f"coalesce(getvariable('{table.name}_files'), {_path_list(table, files)})"
            return f"SELECT * FROM read_parquet({chosen}, hive_partitioning = false)", None
        if not (paths := [table.path(file) for file in files]):
            return f"SELECT * FROM {table.name}_source", table.schema.empty_table()
        # DuckDB's own S3 support is a download at run time, so PyArrow does the reading.
        import pyarrow.dataset

        dataset = pyarrow.dataset.dataset(paths, table.schema, "parquet", table.location.filesystem)
        return f"SELECT * FROM {table.name}_source", dataset

    @contextmanager
    def _cursor(
        self, database: duckdb.DuckDBPyConnection, seconds: float | None
    ) -> Iterator[duckdb.DuckDBPyConnection]:
        with database.cursor() as cursor:
            timer = threading.Timer(seconds, cursor.interrupt) if seconds else None
            try:
                for name, (_, source) in self._sources.items():
                    if source is not None:
                        cursor.register(f"{name}_source", source)
                if timer:
                    timer.start()
                yield cursor
            except (duckdb.Error, OSError, pa.ArrowException) as error:
                if timer and timer.finished.is_set() | ("INTERRUPT" in str(error).upper()):
                    raise timed_out(seconds) from None
                raise LanescopeError("invalid_query", str(error).strip()) from None
            finally:
                if timer:
                    timer.cancel()

    def _narrow(self, cursor: duckdb.DuckDBPyConnection, query: Bounded) -> None:
        """DuckDB would visit every file's footer for each mention of a view, so it is given only those in range."""
        for name, end, margin in (("since", query.since, -REACH), ("until", query.until, REACH)):
            if end:
                cursor.execute(f"SET VARIABLE {name} = {views.literal(end + margin)}")
        assert self.snapshot
        for table in (self.store.spans, self.store.cache_calls):
            files = self.snapshot.files[table.name]
            needed = list(filter(query.needs, files)) or files[:1]  # It takes its columns from a file.
            if needed != files and table.location.local:
                cursor.execute(f"SET VARIABLE {table.name}_files = {_path_list(table, needed)}")
            elif needed != files:
                cursor.register(f"{table.name}_source", self._source(table, needed)[1])

    def batches(self, sql: str, size: int = 8192, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        with self._cursor(self._database, seconds) as cursor:
            if isinstance(sql, Bounded):
                self._narrow(cursor, sql)
            relation: duckdb.DuckDBPyRelation | None = cursor.sql(sql)
            if relation is None:
                raise LanescopeError("invalid_query", "that statement returns no rows. Write a SELECT.")
            stream = relation.to_arrow_reader(size)
            yield plain(next(stream, pa.RecordBatch.from_pylist([], stream.schema)))
            yield from map(plain, stream)


def _open_database(settings: dict[str, str | int]) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": str(Path(tempfile.gettempdir(), f"lanescope-{uuid.uuid4().hex}")),
            "enable_external_file_cache": False,
            **settings,
        }
    )
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL parquet_metadata_cache = true")
    return database.execute("SET GLOBAL python_enable_replacements = false")


def _path_list(table: Table, files: list[DataFile]) -> str:
    # Brackets in a folder's name would be read as a pattern.
    return f"[{views.literal([glob.escape(table.path(file)) for file in files])}]"


def timed_out(seconds: float | None) -> LanescopeError:
    return LanescopeError(
        "query_timeout", f"the query ran for over {seconds:g} s. Narrow it, or use `lanescope sql`."
    )


def plain(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Sums come back as 128-bit decimals, which few tools take."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_decimal(field.type):
            batch = batch.set_column(
                index, field.name, batch[index].cast(pa.float64() if field.type.scale else pa.int64())
            )
    return batch
