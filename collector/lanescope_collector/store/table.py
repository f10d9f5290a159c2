"""One Delta table. deltalake never syncs to disk, so files are written here and only committed through it."""

import json
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Field, PostCommitHookProperties, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction
from msgspec import Struct

from lanescope_collector.store.formats import FORMAT, read_format
from lanescope_collector.store.location import Location
from lanescope_collector.store.schema import Layout

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
CHECKPOINT_INTERVAL = 20
GRACE_HOURS = 1  # How long a replaced file stays, for readers that began before it was replaced.
LOG_MINUTES = 5  # Every commit lists the log's folder, so a longer log slows ingest.
_CONFIGURATION = {
    "delta.checkpointInterval": str(CHECKPOINT_INTERVAL),
    "delta.dataSkippingStatsColumns": "time",
    "delta.logRetentionDuration": f"interval {LOG_MINUTES} minutes",
    "delta.deletedFileRetentionDuration": f"interval {GRACE_HOURS} hours",
}
_MADE_NOW = f"Made in format {FORMAT}."
_KEEP_LOG = PostCommitHookProperties(
    cleanup_expired_logs=False
)  # Only `trim_log` knows what is still needed.
# A dictionary only adds to columns whose values do not repeat.
_UNIQUE = {"time", "start_ns", "duration_ns", "trace_id", "span_id", "parent_span_id", "manifest_sha256"}
_UNIQUE |= {"allocation_id", "call_id", "response_id", "prompt_node", "node", "parent", "digest"}
_UNIQUE |= {"cost_usd", "items_cost_usd", "part_cost_usd.list.element"}
# What lets a query skip a row group: the range of some columns, and a Bloom filter of the ids that people look up.
_RANGED = {"time", "start_ns", "kind", "supersedes"}
_LOOKED_UP = {"trace_id", "span_id", "manifest_sha256", "conversation", "thread"}
_BLOOM_FILTER = {"ndv": 65_536, "fpp": 0.01}  # The writer shrinks it to fit a smaller group.


class DataFile(Struct, frozen=True):
    name: str
    size: int
    rows: int
    first_ms: int
    last_ms: int


class Conflict(Exception):
    """Another writer committed first. Look again, and retry."""


class Table:
    def __init__(self, location: Location, layout: Layout, *, create: bool = False) -> None:
        name, schema = layout.name, layout.schema
        self.location, self.layout, self.name, self.schema = location, layout, name, schema
        self._delta_schema = Schema.from_arrow(schema)
        self._thread_lock = threading.RLock()
        uri, options = f"{location.uri}/{name}", location.delta_options
        if create and not DeltaTable.is_deltatable(uri, options):
            try:
                DeltaTable.create(
                    uri,
                    schema,
                    "ignore",
                    description=_MADE_NOW,
                    configuration=_CONFIGURATION,
                    storage_options=options,
                )
            except DeltaError:
                if not DeltaTable.is_deltatable(uri, options):
                    raise
        self._delta = DeltaTable(uri, storage_options=options)
        self.has_older_files = self._delta.metadata().description != _MADE_NOW  # They lack the newer columns.
        self._synced = max(-1, self._delta.version() - 2 * CHECKPOINT_INTERVAL)
        self._listed: tuple[int, list[DataFile]] = (-1, [])
        self._added = lru_cache(maxsize=4096)(self._read_added)
        columns = [f.name + ".list.element" if pa.types.is_list(f.type) else f.name for f in schema]
        self._dictionaries = [column for column in columns if column not in _UNIQUE]

    def path(self, file: DataFile) -> str:
        return f"{self.location.root}/{self.name}/{file.name}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._thread_lock, self.location.lock(self.name):
            yield

    def snapshot(self, *, refresh: bool = True) -> tuple[int, list[DataFile]]:
        """The newest version, and its files."""
        with self._thread_lock:
            if refresh:
                self._delta.update_incremental()
            if self._listed[0] != self._delta.version():
                self._listed = self._delta.version(), self._list()
            return self._listed

    def _list(self) -> list[DataFile]:
        actions = pa.table(self._delta.get_add_actions(flatten=True))
        if not actions.num_rows:
            return []
        times = [pc.divide(actions[f"{end}.time"].cast(pa.int64()), 1000) for end in ("min", "max")]
        columns = [actions["path"], actions["size_bytes"], actions["num_records"], *times]
        files = [DataFile(*row) for row in zip(*(column.to_pylist() for column in columns), strict=True)]
        return sorted(files, key=lambda file: (file.first_ms, file.name))

    def marker(self, name: str) -> int | None:
        with self._thread_lock:
            return self._delta.transaction_version(name)

    def open(self, file: DataFile, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
        return pq.ParquetFile(self.path(file), metadata=metadata, filesystem=self.location.filesystem)

    def add_missing_columns(self) -> None:
        while missing := self._missing_columns():
            try:
                self._delta.alter.add_columns(missing, post_commithook_properties=_KEEP_LOG)
            except DeltaError:
                if self._missing_columns() == missing:  # Otherwise another writer has just added them.
                    raise

    def _missing_columns(self) -> list[Field]:
        self._delta.update_incremental()
        present = {field.name for field in self._delta.schema().fields}
        return [field for field in self._delta_schema.fields if field.name not in present]

    def conform(self, rows: pa.Table) -> pa.Table:
        """Rows of an older format, with the newer columns empty."""
        if rows.num_columns == len(self.schema):
            return rows
        return pa.concat_tables([self.schema.empty_table(), rows], promote_options="default")

    def write(self, groups: Iterable[pa.Table]) -> DataFile | None:
        """Write one synced file, with a row group for each table. It is not visible until it is committed."""
        name = f"{uuid.uuid4().hex}.parquet"
        path, filesystem = f"{self.location.root}/{self.name}/{name}", self.location.filesystem
        rows, times = 0, []
        with filesystem.open_output_stream(path) as sink:
            with pq.ParquetWriter(
                sink,
                self.schema,
                compression="zstd",
                use_dictionary=self._dictionaries,
                column_encoding=dict.fromkeys(
                    {"time", "start_ns"}.intersection(self.schema.names), "DELTA_BINARY_PACKED"
                ),
                write_statistics=list(_RANGED.intersection(self.schema.names)),
                bloom_filter_options=dict.fromkeys(_LOOKED_UP.intersection(self.schema.names), _BLOOM_FILTER),
                dictionary_pagesize_limit=8 * 2**20,
                write_page_checksum=True,
                store_schema=False,
            ) as writer:
                for group in (group for group in groups if group.num_rows):
                    writer.write_table(group)
                    rows += group.num_rows
                    times += pc.min_max(group["time"].cast(pa.int64())).as_py().values()
            size = sink.tell()
        if not rows:
            filesystem.delete_file(path)
            return None
        self.location.sync(f"{self.name}/{name}", self.name)
        return DataFile(name, size, rows, min(times) // 1000, max(times) // 1000)

    def commit(
        self,
        add: Sequence[DataFile],
        remove: Sequence[DataFile] = (),
        *,
        data_change: bool = True,
        markers: Mapping[str, int] | None = None,
    ) -> None:
        """Commit on top of the last snapshot, or raise Conflict. Call it while locked."""
        read_format(self.location)  # A newer release may have upgraded the store since it was opened.
        now = int(time.time() * 1000)
        actions: list[AddAction | RemoveAction] = [
            AddAction(f.name, f.size, {}, now, data_change, _stats(f)) for f in add
        ]
        actions += [RemoveAction(file.name, data_change, now, file.size, {}) for file in remove]
        transactions = [Transaction(name, value) for name, value in (markers or {}).items()]
        properties = CommitProperties(max_commit_retries=0, app_transactions=transactions or None)
        try:
            self._delta.create_write_transaction(
                actions,
                "append",
                self._delta_schema,
                commit_properties=properties,
                post_commithook_properties=_KEEP_LOG,
            )
        except CommitFailedError as error:
            raise Conflict from error
        self._delta.update_incremental()
        self.sync_log()

    def sync_log(self) -> None:
        """Sync every log file that is new to this process: its writer may have died before doing so."""
        version, log = self._delta.version(), f"{self.name}/_delta_log"
        numbers = range(self._synced + 1, version + 1)
        names = [
            f"{log}/{number:020}.{kind}" for number in numbers for kind in ("json", "checkpoint.parquet")
        ]
        if names:
            self.location.sync(*names, f"{log}/_last_checkpoint", log, self.name)
        self._synced = version

    def added_since(self, version: int, until: int) -> list[tuple[int, int]] | None:
        """The time ranges of the rows added after `version`. None if the log no longer reaches that far."""
        try:
            return [each for number in range(version + 1, until + 1) for each in self._added(number)]
        except FileNotFoundError:
            return None

    def _read_added(self, version: int) -> list[tuple[int, int]]:
        if (entry := self.location.read(f"{self.name}/_delta_log/{version:020}.json")) is None:
            raise FileNotFoundError
        actions = list(map(json.loads, entry.splitlines()))
        if any("remove" in action for action in actions):
            return []  # What a merge or a prune adds was there before.
        stats = [
            json.loads(each["add"]["stats"]) for each in actions if each.get("add", {}).get("dataChange")
        ]
        return [(_stated_ms(each["minValues"]), _stated_ms(each["maxValues"])) for each in stats]

    def vacuum(self, now: bool = False) -> None:
        with self.locked():
            self._delta.update_incremental()
            # A full vacuum also clears files that were never committed, so it must spare a merge in progress.
            self._delta.vacuum(
                0 if now else GRACE_HOURS,
                dry_run=False,
                enforce_retention_duration=False,
                full=not now,
                post_commithook_properties=_KEEP_LOG,
            )
            self._delta.update_incremental()
            self.sync_log()

    def trim_log(self, *, needed_from: int | None = None) -> None:
        """Delete the log's expired entries, unless version `needed_from` could be among them."""
        with self.locked():
            version, _ = self.snapshot()
            if needed_from is not None and needed_from <= version:
                path = f"{self.location.root}/{self.name}/_delta_log/{needed_from:020}.json"
                written = self.location.filesystem.get_file_info(path).mtime
                if not written or datetime.now(UTC) - written > timedelta(minutes=LOG_MINUTES / 2):
                    return
            self.sync_log()  # The checkpoint that stands in for them must be on disk.
            self._delta.cleanup_metadata()


def to_ms(moment: datetime) -> int:
    return (moment - EPOCH) // timedelta(milliseconds=1)


def from_ms(milliseconds: int) -> datetime:
    return EPOCH + timedelta(milliseconds=milliseconds)


def _stated_ms(values: dict[str, str]) -> int:
    return to_ms(datetime.fromisoformat(values["time"]))


def _stats(file: DataFile) -> str:
    first, last = (
        from_ms(ms).isoformat(timespec="milliseconds")[:-6] + "Z" for ms in (file.first_ms, file.last_ms)
    )
    stats = {
        "numRecords": file.rows,
        "minValues": {"time": first},
        "maxValues": {"time": last},
        "nullCount": {"time": 0},
    }
    return json.dumps(stats)
