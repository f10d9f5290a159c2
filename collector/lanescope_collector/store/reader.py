"""Runs SQL on a store's views. Every query in lanescope is written for DuckDB and goes through a Reader."""

import glob
import tempfile
import threading
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.store import freshness, health, views
from lanescope_collector.store.datafiles import Damaged, DataFile, fingerprint, is_of_older_format
from lanescope_collector.store.health import Damage
from lanescope_collector.store.schema import FORMAT, TABLES, Layout
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import to_ms

MEMORY_LIMIT = "1GB"  # Past it, DuckDB spills to a temporary folder.
# DuckDB keeps the footers of replaced files too, at about 0.6 MB each. Past this many, a new database takes over.
STALE_FOOTERS = 50
MAX_SPAN_DISTANCE = timedelta(hours=1)  # How far apart in time the spans of one call are looked for.
REACH_MS = MAX_SPAN_DISTANCE // timedelta(milliseconds=1)  # A span can change a row this far from it.
# The view of a damaged derived table selects from this missing table, so any query that needs it fails.
_DAMAGED = "a_damaged_table"
# Following this warning's advice would plan each query twice, which takes longer than the copy it saves.
warnings.filterwarnings("ignore", "Arrow output on a DB-API result")


class RangeQuery(str):
    """A query that needs no span more than MAX_SPAN_DISTANCE outside a time range. The engine may then skip the rest."""

    since: datetime | None = None
    until: datetime | None = None
    margin_before = MAX_SPAN_DISTANCE  # A caller that knows that no earlier span matters can lower it.

    def needs(self, file: DataFile) -> bool:
        too_early = self.since and file.last_ms < to_ms(self.since - self.margin_before)
        too_late = self.until and file.first_ms > to_ms(self.until + MAX_SPAN_DISTANCE)
        return not (too_early or too_late)


class Snapshot(Struct, frozen=True):
    """All that a query's answer depends on."""

    files: dict[str, list[DataFile]]  # By table.
    views: dict[str, str]


class _Source(Struct, frozen=True):
    """The query that reads one table, and the Arrow dataset behind it if the table is in a bucket."""

    query: str
    dataset: Any = None


class Reader(ABC):
    """Runs queries on a store's views. It is safe to share between threads."""

    store: Store
    snapshot: Snapshot | None = None  # Unknown where the engine picks the version of each query itself.
    damage = Damage()  # As of the last refresh.
    lag: str | None = None  # What could not be derived, in words.

    @abstractmethod
    def refresh(self) -> object:
        """Move to the newest commit. The result changes whenever a query's answer might."""

    @abstractmethod
    def batches(self, sql: str, size: int = 8192, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        """Run a query and yield its rows. There is at least one batch, so that an empty result still has its columns."""

    def register(self) -> None:
        """Make the views in an engine that keeps them. The embedded one makes its own at each start."""
        self.refresh()

    def table(self, sql: str, seconds: float | None = None) -> pa.Table:
        return pa.Table.from_batches(list(self.batches(sql, 65_536, seconds)))

    def rows(self, sql: str) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = self.table(sql).to_pylist()
        return rows


class DuckDbReader(Reader):
    """Runs queries in an embedded DuckDB, whose views always show the files of the last `refresh`."""

    def __init__(
        self,
        store: Store,
        *,
        deriving: bool = False,
        partial: bool = False,
        catch_up: Callable[[], None] | None = None,
        patience: timedelta = timedelta(0),
        **settings: str | int,
    ) -> None:
        """Open a reader on the newest commit.

        With `catch_up`, it first brings the derived tables up to date, except for the spans that `patience`
        leaves out: see `freshness.lag`. Without it, it reads the derived tables as they are.
        A `deriving` reader resolves calls from the spans instead.
        A `partial` reader skips damaged files rather than refusing to answer. Its caller must tell the user so.
        """
        self.store = store
        self._deriving = deriving
        self._partial = partial or deriving
        self._catch_up = catch_up
        self._patience = patience
        self._lock = threading.Lock()
        self._state: object = None
        self._sources: dict[str, _Source] = {}
        self._defined: dict[str, str] = {}
        self._settings = settings
        self._database = _open_database(settings)
        self._files_seen: set[str] = set()
        self.refresh()

    def refresh(self) -> object:
        with self._lock, self.store.storage_errors():
            self.store.follow_upgrade()
            damage = health.quick_check(self.store)
            models = self.store.models()
            self.lag = None
            if self._catch_up and not damage.of_sources:
                damage = self._caught_up(self._catch_up, damage)
            calls_are_usable = "calls" in self.store.tables and not self.lag and not damage.faults
            from_spans = self._deriving or not calls_are_usable
            state = (damage, models, from_spans)
            if state != self._state:
                files = {layout.name: damage.files.get(layout.name, []) for layout in TABLES}
                live_files = list(chain.from_iterable(files.values()))
                self._sources = {layout.name: self._source(layout, files[layout.name]) for layout in TABLES}
                definitions = views.definitions(models, from_spans=from_spans)
                if self._deriving:
                    # It needs no other view, and makes `_nearby` itself, as a table.
                    definitions = {name: definitions[name] for name in views.RESOLVING}
                self._drop_stale_footers(live_files)
                self._define(self._table_queries(damage) | definitions)
                self._state = state
                self.damage = damage
                self.snapshot = Snapshot(files, definitions)
                self._token = (damage.versions, damage.faults, fingerprint(live_files), models)
            return repr(self._token)

    def _drop_stale_footers(self, live_files: list[DataFile]) -> None:
        """Start a new database if this one has cached the footers of too many replaced files."""
        live = {file.name for file in live_files}
        if len(self._files_seen - live) > max(len(live), STALE_FOOTERS):
            self._database = _open_database(self._settings)
            self._files_seen = set()
            self._defined = {}
        self._files_seen |= live

    def _table_queries(self, damage: Damage) -> dict[str, str]:
        """Return the query of each table's private view, by the name of that view."""
        queries = {}
        for layout in TABLES:
            if layout.derived and layout.name in damage.faults and not self._deriving:
                queries[f"_{layout.name}"] = f"SELECT * FROM {_DAMAGED}"
            else:
                queries[f"_{layout.name}"] = self._sources[layout.name].query
        return queries

    def _caught_up(self, catch_up: Callable[[], None], damage: Damage) -> Damage:
        """Update the derived tables if they need it, and return the damage that remains. On failure, set `lag`."""
        lag = None if damage.faults else freshness.lag(self.store, self._patience)
        if not (lag or damage.faults):
            return damage
        # To read a store of an older format must not upgrade it, since older programs may still write there.
        if self.store.format == FORMAT:
            with suppress(LanescopeError):
                catch_up()
                return health.quick_check(self.store)
        self.lag = lag
        return damage

    def _define(self, queries: dict[str, str]) -> None:
        with self._cursor(self._database, None) as cursor:
            cursor.begin()  # A query under way sees the old views or the new, never some of each.
            for name, query in queries.items():
                if self._defined.get(name) != query:
                    cursor.execute(f"CREATE OR REPLACE VIEW {name} WITH (defer_binding) AS {query}")
            cursor.commit()
        self._defined = queries

    def _source(self, layout: Layout, files: list[DataFile]) -> _Source:
        if not files:
            return _Source(self._no_rows(layout))
        if self.store.location.local:
            # `_narrow` sets this variable for a query that needs only some of the files.
            chosen = f"coalesce(getvariable('{layout.name}_files'), {self._path_list(layout, files)})"
            scan = f"SELECT * FROM read_parquet({chosen}, hive_partitioning = false"
            # Files of an older format lack columns. Allowing for that doubles the time to plan a query.
            if any(map(is_of_older_format, files)):
                return _Source(f"{self._no_rows(layout)} UNION ALL BY NAME {scan}, union_by_name = true)")
            return _Source(f"{scan})")
        # DuckDB's own S3 support is a download at run time, so PyArrow does the reading.
        import pyarrow.dataset

        paths = list(map(self.store.tables[layout.name].path, files))
        dataset = pyarrow.dataset.dataset(paths, layout.schema, "parquet", self.store.location.filesystem)
        return _Source(f"SELECT * FROM {layout.name}_source", dataset)

    def _no_rows(self, layout: Layout) -> str:
        """Return a query that has the table's columns and no rows."""
        with self._database.cursor() as cursor:
            types = cursor.from_arrow(layout.schema.empty_table()).types
            columns = [
                f'NULL::{kind} AS "{name}"' for name, kind in zip(layout.schema.names, types, strict=True)
            ]
        return f"SELECT {', '.join(columns)} WHERE FALSE"

    def _path_list(self, layout: Layout, files: list[DataFile]) -> str:
        table = self.store.tables[layout.name]
        # Unescaped brackets in a folder's name would be read as a pattern.
        paths = [glob.escape(table.path(file)) for file in files]
        return f"[{views.literal(paths)}]"

    @contextmanager
    def _cursor(
        self, database: duckdb.DuckDBPyConnection, seconds: float | None
    ) -> Iterator[duckdb.DuckDBPyConnection]:
        with database.cursor() as cursor:
            timer = threading.Timer(seconds, cursor.interrupt) if seconds else None
            try:
                for name, source in self._sources.items():
                    if source.dataset is not None:
                        cursor.register(f"{name}_source", source.dataset)
                if timer:
                    timer.start()
                yield cursor
            except (duckdb.Error, OSError, pa.ArrowException) as error:
                interrupted = "INTERRUPT" in str(error).upper()
                if timer and (timer.finished.is_set() or interrupted):
                    raise timed_out(seconds) from None
                if _DAMAGED in str(error) and self.damage.of_derived:
                    raise Damaged(self.damage.of_derived[0]) from None
                if isinstance(error, duckdb.IOException | duckdb.InvalidInputException | OSError):
                    self._raise_if_damaged()
                raise LanescopeError("invalid_query", str(error).strip()) from None
            finally:
                if timer:
                    timer.cancel()

    def _raise_if_damaged(self) -> None:
        """Raise Damaged if a file has been damaged since the last refresh."""
        with self.store.storage_errors():
            for faults in health.quick_check(self.store).faults.values():
                raise Damaged(faults[0])

    def _narrow(self, cursor: duckdb.DuckDBPyConnection, query: RangeQuery) -> None:
        """Give the query only the files in its range. DuckDB visits every footer for each mention of a view."""
        if query.since:
            cursor.execute(f"SET VARIABLE since = {views.literal(query.since - query.margin_before)}")
        if query.until:
            cursor.execute(f"SET VARIABLE until = {views.literal(query.until + MAX_SPAN_DISTANCE)}")
        assert self.snapshot
        for layout in TABLES:
            if not layout.by_time:
                continue
            files = self.snapshot.files[layout.name]
            needed = [file for file in files if query.needs(file)]
            if not needed:
                needed = files[:1]  # DuckDB needs one file to take the columns from.
            if needed == files:
                continue
            if self.store.location.local:
                cursor.execute(f"SET VARIABLE {layout.name}_files = {self._path_list(layout, needed)}")
            else:
                cursor.register(f"{layout.name}_source", self._source(layout, needed).dataset)

    def batches(self, sql: str, size: int = 8192, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        faults = self.damage.of_sources
        if faults and not self._partial:
            problem = faults[0]
            if len(faults) > 1:
                problem += f", and {len(faults) - 1} more"
            raise Damaged(problem)
        with self._cursor(self._database, seconds) as cursor:
            if isinstance(sql, RangeQuery):
                self._narrow(cursor, sql)
            if not cursor.execute(sql):
                raise LanescopeError("invalid_query", "the query is empty. Write a SELECT.")
            stream: Any = cursor.to_arrow_reader(size)
            empty_batch = pa.RecordBatch.from_pylist([], stream.schema)
            yield without_decimals(next(stream, empty_batch))
            yield from map(without_decimals, stream)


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


def timed_out(seconds: float | None) -> LanescopeError:
    return LanescopeError(
        "query_timeout", f"the query ran for over {seconds:g} s. Narrow it, or use `lanescope sql`."
    )


def without_decimals(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Convert decimal columns to integers or floats. Sums come back as 128-bit decimals, which few tools take."""
    for index, field in enumerate(batch.schema):
        if pa.types.is_decimal(field.type):
            number_type = pa.float64() if field.type.scale else pa.int64()
            batch = batch.set_column(index, field.name, batch[index].cast(number_type))
    return batch
