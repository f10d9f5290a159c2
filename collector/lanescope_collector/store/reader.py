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
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.store import freshness, health, views
from lanescope_collector.store.datafiles import Damaged, DataFile, fingerprint, is_of_format_1
from lanescope_collector.store.health import Damage
from lanescope_collector.store.schema import TABLES, Layout
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import to_ms

MEMORY_LIMIT = "1GB"  # Past it, DuckDB spills to a temporary folder.
# DuckDB keeps the footers of replaced files too, at about 0.6 MB each. Past this many, a new database takes over.
STALE_FOOTERS = 50
REACH = timedelta(hours=1)  # How far apart in time the spans of one call are looked for.
_DAMAGED = "a_damaged_table"
# The way that this warning advises plans a query twice, and planning takes longer than the copy does.
warnings.filterwarnings("ignore", "Arrow output on a DB-API result")


class RangeQuery(str):
    """A query that needs no span more than REACH outside a time range. The engine may then skip the rest."""

    since: datetime | None = None
    until: datetime | None = None

    def needs(self, file: DataFile) -> bool:
        too_early = self.since and file.last_ms < to_ms(self.since - REACH)
        too_late = self.until and file.first_ms > to_ms(self.until + REACH)
        return not (too_early or too_late)


class Snapshot(Struct, frozen=True):
    """All that a query's answer depends on."""

    files: dict[str, list[DataFile]]  # By table.
    views: dict[str, str]


class Reader(ABC):
    """Safe to share between threads."""

    store: Store
    snapshot: Snapshot | None = None  # Unknown where the engine picks the version of each query itself.
    damage = Damage()  # As of the last refresh.
    lag: str | None = None  # What could not be derived, in words.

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


class DuckDbReader(Reader):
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
        """With `catch_up` it sees every span, but for those that `patience` leaves out: see `freshness.lag`.

        Without it, it reads the derived tables as they are or, if it is `deriving` them, resolves calls from the spans.
        A `partial` one leaves damaged files out, where any other refuses to answer. Its user must say so.
        """
        self.store = store
        self._deriving = deriving
        self._partial = partial or deriving
        self._catch_up = catch_up
        self._patience = patience
        self._lock = threading.Lock()
        self._state: object = None
        self._sources: dict[str, Any] = {}
        self._defined: dict[str, str] = {}
        self._settings = settings
        self._database = _open_database(settings)
        self._seen: set[str] = set()
        self.refresh()

    def refresh(self) -> object:
        with self._lock, self.store.storage_errors():
            self.store.follow_upgrade()
            damage = health.look(self.store)
            models = self.store.models()
            self.lag = None
            if self._catch_up and not damage.of_sources:
                damage = self._caught_up(self._catch_up, damage)
            from_spans = self._deriving or bool(self.lag or damage.faults) or "calls" not in self.store.tables
            state = (damage, models, from_spans)
            if state != self._state:
                files = {each.name: damage.files.get(each.name, []) for each in TABLES}
                self._sources = {each.name: self._source(each, files[each.name]) for each in TABLES}
                definitions = views.definitions(models, from_spans=from_spans)
                tables = {f"_{name}": query for name, (query, _) in self._sources.items()}
                live = {file.name for listed in files.values() for file in listed}
                if len(self._seen - live) > len(live) + STALE_FOOTERS:
                    self._database = _open_database(self._settings)
                    self._seen = set()
                    self._defined = {}
                self._seen |= live
                if not self._deriving:  # Any query that needs a damaged derived table then fails.
                    tables |= {
                        f"_{each.name}": f"SELECT * FROM {_DAMAGED}"
                        for each in TABLES
                        if each.derived and each.name in damage.faults
                    }
                self._define(tables | definitions)
                self._state = state
                self.damage = damage
                self.snapshot = Snapshot(files, definitions)
                self._token = (
                    damage.versions,
                    damage.faults,
                    fingerprint(file for each in files.values() for file in each),
                    models,
                )
            return repr(self._token)

    def _caught_up(self, catch_up: Callable[[], None], damage: Damage) -> Damage:
        lag = None if damage.faults else freshness.lag(self.store, self._patience)
        if not (lag or damage.faults):
            return damage
        # To read a store of an older format must not upgrade it, since older programs may still write there.
        if "calls" in self.store.tables:
            with suppress(LanescopeError):
                catch_up()
                return health.look(self.store)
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

    def _source(self, layout: Layout, files: list[DataFile]) -> tuple[str, Any]:
        """The table's query, and the Arrow data that it reads, if any."""
        if not files:
            return _no_rows(layout), None
        if self.store.location.local:
            chosen = f"coalesce(getvariable('{layout.name}_files'), {self._path_list(layout, files)})"
            scan = f"SELECT * FROM read_parquet({chosen}, hive_partitioning = false"
            if any(map(is_of_format_1, files)):  # They lack columns. This doubles the time to plan a query.
                return f"{_no_rows(layout)} UNION ALL BY NAME {scan}, union_by_name = true)", None
            return f"{scan})", None
        # DuckDB's own S3 support is a download at run time, so PyArrow does the reading.
        import pyarrow.dataset

        paths = list(map(self.store.tables[layout.name].path, files))
        dataset = pyarrow.dataset.dataset(paths, layout.schema, "parquet", self.store.location.filesystem)
        return f"SELECT * FROM {layout.name}_source", dataset

    def _path_list(self, layout: Layout, files: list[DataFile]) -> str:
        # Brackets in a folder's name would be read as a pattern.
        return (
            f"[{views.literal([glob.escape(self.store.tables[layout.name].path(file)) for file in files])}]"
        )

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
                if _DAMAGED in str(error) and self.damage.of_derived:
                    raise Damaged(self.damage.of_derived[0]) from None
                if isinstance(error, duckdb.IOException | duckdb.InvalidInputException | OSError):
                    self._blame_files()
                raise LanescopeError("invalid_query", str(error).strip()) from None
            finally:
                if timer:
                    timer.cancel()

    def _blame_files(self) -> None:
        """A file can be damaged after it was last looked at."""
        with self.store.storage_errors():
            for faults in health.look(self.store).faults.values():
                raise Damaged(faults[0])

    def _narrow(self, cursor: duckdb.DuckDBPyConnection, query: RangeQuery) -> None:
        """DuckDB would visit every file's footer for each mention of a view, so it is given only those in range."""
        for name, end, margin in (("since", query.since, -REACH), ("until", query.until, REACH)):
            if end:
                cursor.execute(f"SET VARIABLE {name} = {views.literal(end + margin)}")
        assert self.snapshot
        for layout in (each for each in TABLES if each.by_time):
            files = self.snapshot.files[layout.name]
            needed = list(filter(query.needs, files)) or files[:1]  # It takes its columns from a file.
            if needed != files and self.store.location.local:
                cursor.execute(f"SET VARIABLE {layout.name}_files = {self._path_list(layout, needed)}")
            elif needed != files:
                cursor.register(f"{layout.name}_source", self._source(layout, needed)[1])

    def batches(self, sql: str, size: int = 8192, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        if (faults := self.damage.of_sources) and not self._partial:
            raise Damaged(faults[0] + f", and {len(faults) - 1} more" * (len(faults) > 1))
        with self._cursor(self._database, seconds) as cursor:
            stream: Any
            if isinstance(sql, RangeQuery):
                self._narrow(cursor, sql)
                stream = cursor.execute(sql).to_arrow_reader(size)
            elif (relation := cursor.sql(sql)) is None:
                raise LanescopeError("invalid_query", "that statement returns no rows. Write a SELECT.")
            else:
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


@cache
def _no_rows(layout: Layout) -> str:
    types = duckdb.from_arrow(layout.schema.empty_table(), connection=duckdb.connect()).types
    columns = (f'NULL::{kind} AS "{name}"' for name, kind in zip(layout.schema.names, types, strict=True))
    return f"SELECT {', '.join(columns)} WHERE FALSE"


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
