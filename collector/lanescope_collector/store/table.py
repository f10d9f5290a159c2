"""One Delta table. deltalake never syncs to disk, so files are written here and only committed through it."""

import json
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Field, PostCommitHookProperties, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction

from lanescope_collector.store import delta_log
from lanescope_collector.store.datafiles import Damaged, DataFile, checksum, fingerprint, new_name
from lanescope_collector.store.formats import read_format
from lanescope_collector.store.inspector import Inspector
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
_FINGERPRINT_MARKER = "files"
# A commit must not delete old log entries, because only `trim_log` knows which are still needed.
_KEEP_LOG = PostCommitHookProperties(cleanup_expired_logs=False)
_NO_VERSION = -1
# The values of these columns do not repeat, so dictionary encoding would only make them larger.
_UNIQUE = {"time", "start_ns", "duration_ns", "trace_id", "span_id", "parent_span_id", "manifest_sha256"}
_UNIQUE |= {"allocation_id", "call_id", "response_id", "prompt_node", "node", "parent", "digest"}
_UNIQUE |= {"given_node", "shadow_node", "given_extra_usd", "shadow_extra_usd"}
_UNIQUE |= {"cost_usd", "items_cost_usd", "part_cost_usd.list.element"}
# What lets a query skip a row group: the range of some columns, and a Bloom filter of the ids that people look up.
_RANGED = {"time", "start_ns", "kind", "supersedes"}
_LOOKED_UP = {"trace_id", "span_id", "manifest_sha256", "conversation", "thread"}
_BLOOM_FILTER = {"ndv": 65_536, "fpp": 0.01}  # The writer shrinks it to fit a smaller group.


class Conflict(Exception):
    """Another writer committed first. Look again, and retry."""


class Table:
    """Reads the snapshots of one Delta table, writes its data files, and commits them.

    A data file is synced before it is committed, and the log is synced before `commit` returns. All that is
    cached about the log belongs to one opening of it, and is reset when `_delta` opens it again.
    """

    def __init__(self, location: Location, layout: Layout, *, create: bool = False) -> None:
        self.location = location
        self.layout = layout
        self.name = layout.name
        self.schema = layout.schema
        self.inspector = Inspector(location, layout.name)
        self._delta_schema = Schema.from_arrow(layout.schema)
        self._thread_lock = threading.RLock()
        self._opened: DeltaTable | None = None
        self._head: delta_log.Head | None = None
        columns = [_parquet_column(field) for field in layout.schema]
        self._dictionary_columns = [column for column in columns if column not in _UNIQUE]
        if create:
            self.create()

    def create(self) -> None:
        uri = f"{self.location.uri}/{self.name}"
        options = self.location.delta_options
        if not DeltaTable.is_deltatable(uri, options):
            try:
                DeltaTable.create(
                    uri,
                    self.schema,
                    "ignore",
                    configuration=_CONFIGURATION,
                    storage_options=options,
                )
            except DeltaError:
                if not DeltaTable.is_deltatable(uri, options):
                    raise
            self._opened = None
            head = delta_log.Head(table_id=str(self._delta.metadata().id), version=0, fingerprint=0)
            delta_log.write_head(self.location, self.name, head)

    @property
    def _delta(self) -> DeltaTable:
        if self._opened is None:
            delta = DeltaTable(
                f"{self.location.uri}/{self.name}", storage_options=self.location.delta_options
            )
            self._id = str(delta.metadata().id)
            self._synced_version = max(_NO_VERSION, delta.version() - 2 * CHECKPOINT_INTERVAL)
            self._listed: tuple[int, list[DataFile]] = (_NO_VERSION, [])
            self._committed_ms: dict[str, int] = {}
            self._recorded_fingerprint_cache: tuple[int, int | None] = (_NO_VERSION, None)
            self._added = lru_cache(maxsize=4096)(self._read_added)
            self._opened = delta
        return self._opened

    @property
    def identity(self) -> str:
        """Return the id of the table, which changes when the table is given a new log."""
        return self._id

    def path(self, file: DataFile) -> str:
        return f"{self.location.root}/{self.name}/{file.name}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._thread_lock, self.location.lock(self.name):
            yield

    def hold_snapshot(self) -> AbstractContextManager[object]:
        """Return a lock that keeps this process's other threads from moving the snapshot."""
        return self._thread_lock

    def snapshot(self, *, refresh: bool = True) -> tuple[int, list[DataFile]]:
        """Return the newest version and its files. Raise Damaged if the log cannot be read."""
        with self._thread_lock, self._reading_log():
            if refresh:
                self._head = delta_log.read_head(self.location, self.name)
                if self._opened and self._head and self._head.table_id != self._id:
                    self._opened = None  # A repair has made a new log.
                if not self._is_newest():
                    self._delta.update_incremental()
            version = self._delta.version()
            listed_version, _ = self._listed
            if version != listed_version:
                self._listed = version, self._list_files()
            return self._listed

    def _is_newest(self) -> bool:
        """Return whether the open version is sure to be the last. This is far quicker than to list the log."""
        version = self._delta.version()
        if self._head is None or self._head.version != version:
            return False
        # The head is written after its commit, so it may be one behind.
        last, following = self.location.filesystem.get_file_info(
            [self._entry_path(version), self._entry_path(version + 1)]
        )
        return bool(last.is_file and not following.is_file)

    def _entry_path(self, version: int) -> str:
        return f"{self.location.root}/{self.name}/_delta_log/{version:020}.json"

    @contextmanager
    def _reading_log(self) -> Iterator[None]:
        """Turn a failure to read the log into Damaged, unless the storage itself is at fault."""
        try:
            yield
        except BaseException as error:
            # A panic in deltalake's Rust code does not derive from Exception.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            self._opened = None
            # If the storage is unreachable, this call raises an error that says so.
            faults = delta_log.faults(self.location, self.name)
            if faults:
                raise Damaged(faults[0]) from error
            if not self.location.local or isinstance(error, PermissionError):
                raise
            raise Damaged(f"{self.location.uri}/{self.name}/_delta_log cannot be read") from error

    def log_fault(self) -> str | None:
        """Describe the fault if the last snapshot lacks a commit, and otherwise return None.

        Each commit records a fingerprint of the live files, so a lost or altered commit shows as a mismatch.
        """
        with self._thread_lock, self._reading_log():
            version, files = self.snapshot(refresh=False)
            actual = fingerprint(files)
            if self._agrees_with_head(version, actual) and self._recorded_fingerprint() in (None, actual):
                return None
        faults = delta_log.faults(self.location, self.name)
        if faults:
            return faults[0]
        return f"{self.location.uri}/{self.name}/_delta_log lacks a commit, or one was altered"

    def _agrees_with_head(self, version: int, files_fingerprint: int) -> bool:
        """Return False if the head file records a commit that a snapshot at `version` lacks."""
        head = self._head
        if head is None or head.table_id != self._id:
            return True
        if head.version == version:
            return head.fingerprint == files_fingerprint
        return head.version < version

    def file_faults(self) -> dict[DataFile, str]:
        """Return the damaged files of the last snapshot, each with a description of its fault."""
        with self._thread_lock:
            _, files = self.snapshot(refresh=False)
            committed_ms = self._committed_ms
        return self.inspector.faults(files, committed_ms)

    def undamaged_files(self) -> list[DataFile]:
        """Return the files of the newest snapshot, without those that are known to be damaged."""
        with self._thread_lock:
            _, files = self.snapshot()
            faults = self.file_faults()
        return [file for file in files if file not in faults]

    def _recorded_fingerprint(self) -> int | None:
        """Return the fingerprint of the live files that the last commit recorded, if it recorded one."""
        cached_version, recorded = self._recorded_fingerprint_cache
        version = self._delta.version()
        if cached_version != version:
            recorded = self._delta.transaction_version(_FINGERPRINT_MARKER)
            self._recorded_fingerprint_cache = version, recorded
        return recorded

    def _list_files(self) -> list[DataFile]:
        actions = pa.table(self._delta.get_add_actions(flatten=True))
        if not actions.num_rows:
            return []
        names = actions["path"].to_pylist()
        sizes = actions["size_bytes"].to_pylist()
        row_counts = actions["num_records"].to_pylist()
        first_ms = pc.divide(actions["min.time"].cast(pa.int64()), 1000).to_pylist()
        last_ms = pc.divide(actions["max.time"].cast(pa.int64()), 1000).to_pylist()
        files = [DataFile(*row) for row in zip(names, sizes, row_counts, first_ms, last_ms, strict=True)]
        committed_ms = actions["modification_time"].cast(pa.int64()).to_pylist()
        self._committed_ms = dict(zip(names, committed_ms, strict=True))
        return sorted(files, key=lambda file: (file.first_ms, file.name))

    def marker(self, name: str) -> int | None:
        """Return the number that a commit last recorded under `name`, if any did."""
        with self._thread_lock, self._reading_log():
            return self._delta.transaction_version(name)

    def open(self, file: DataFile, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.path(file),
            metadata=metadata,
            filesystem=self.location.filesystem,
            page_checksum_verification=True,
        )

    def add_missing_columns(self) -> None:
        while missing := self.missing_columns():
            try:
                self._delta.alter.add_columns(missing, post_commithook_properties=_KEEP_LOG)
            except DeltaError:
                if self.missing_columns() == missing:  # Otherwise another writer has just added them.
                    raise

    def missing_columns(self) -> list[Field]:
        self._delta.update_incremental()
        present = self._delta.schema().fields
        return [field for field in self._delta_schema.fields if field not in present]

    def conform(self, rows: pa.Table) -> pa.Table:
        """Return the rows with any columns that their older format lacks added as nulls."""
        if rows.num_columns == len(self.schema):
            return rows
        return pa.concat_tables([self.schema.empty_table(), rows], promote_options="default")

    def write(self, groups: Iterable[pa.Table], *, small: bool = False) -> DataFile | None:
        """Write one synced file, with a row group for each table. It is not visible until it is committed.

        A `small` file will soon be merged. It skips zstd, whose setup for each column would double the time.
        """
        draft = self.location.draft(self.name)
        rows = 0
        times = []
        try:
            with pq.ParquetWriter(
                draft,
                self.schema,
                compression="snappy" if small else "zstd",
                use_dictionary=self._dictionary_columns,
                column_encoding=dict.fromkeys(
                    {"time", "start_ns"}.intersection(self.schema.names), "DELTA_BINARY_PACKED"
                ),
                write_statistics=list(_RANGED.intersection(self.schema.names)),
                bloom_filter_options=dict.fromkeys(_LOOKED_UP.intersection(self.schema.names), _BLOOM_FILTER),
                dictionary_pagesize_limit=8 * 2**20,
                write_page_checksum=True,
                store_schema=False,
            ) as writer:
                for group in groups:
                    if not group.num_rows:
                        continue
                    writer.write_table(group)
                    rows += group.num_rows
                    times += pc.min_max(group["time"].cast(pa.int64())).as_py().values()
                    del group  # Otherwise it would stay in memory while the next one is put together.
            if not rows:
                return None
            first_ms = min(times) // 1000
            last_ms = max(times) // 1000
            with draft.open("rb") as written:
                name = new_name(rows=rows, first_ms=first_ms, last_ms=last_ms, crc=checksum(written))
                file = DataFile(name=name, size=written.tell(), rows=rows, first_ms=first_ms, last_ms=last_ms)
            self.location.keep(draft, f"{self.name}/{file.name}")
            return file
        finally:
            draft.unlink(missing_ok=True)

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
        new_fingerprint = self._last_fingerprint() ^ fingerprint([*add, *remove])
        actions: list[AddAction | RemoveAction] = [
            AddAction(file.name, file.size, {}, now, data_change, _stats(file)) for file in add
        ]
        actions += [RemoveAction(file.name, data_change, now, file.size, {}) for file in remove]
        all_markers = dict(markers or {})
        all_markers[_FINGERPRINT_MARKER] = new_fingerprint
        transactions = [Transaction(name, value) for name, value in all_markers.items()]
        properties = CommitProperties(max_commit_retries=0, app_transactions=transactions)
        version = self._delta.version()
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
        self._recorded_fingerprint_cache = version + 1, new_fingerprint
        self._delta.update_incremental()
        self.sync_log()
        self._head = delta_log.Head(table_id=self._id, version=version + 1, fingerprint=new_fingerprint)
        delta_log.write_head(self.location, self.name, self._head)
        if remove:
            is_merge = bool(add) and not data_change
            self._note_replaced(remove, merged_into=add[0].name if is_merge else None)

    def _last_fingerprint(self) -> int:
        """Return the fingerprint that the next commit extends.

        It is the recorded one where there is one. Computing it again from the files would hide a lost commit.
        """
        recorded = self._recorded_fingerprint()
        if recorded is None:
            _, files = self.snapshot(refresh=False)
            recorded = fingerprint(files)
        head = self._head
        if head and head.table_id == self._id and head.version >= self._delta.version():
            return head.fingerprint
        return recorded

    def _note_replaced(self, files: Sequence[DataFile], merged_into: str | None) -> None:
        """Record which files a commit removed, so that vacuum can delete them after the log has forgotten."""
        name = f"{self.name}/_replaced/{merged_into or secrets.token_hex(16)}"
        with suppress(OSError):
            self.location.replace(name, "\n".join(file.name for file in files).encode(), durable=False)

    def sync_log(self) -> None:
        """Sync every log file that is new to this process: its writer may have died before doing so."""
        version = self._delta.version()
        log = f"{self.name}/_delta_log"
        names = []
        for number in range(self._synced_version + 1, version + 1):
            names.append(f"{log}/{number:020}.json")
            names.append(f"{log}/{number:020}.checkpoint.parquet")
        if names:
            self.location.sync(*names, f"{log}/_last_checkpoint", log, self.name)
        self._synced_version = version

    def added_since(self, version: int, until: int) -> list[tuple[int, int]] | None:
        """Return the time ranges of the rows added after `version`, or None if the log no longer has them."""
        ranges: list[tuple[int, int]] = []
        try:
            for number in range(version + 1, until + 1):
                ranges += self._added(number)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return ranges

    def _read_added(self, version: int) -> list[tuple[int, int]]:
        entry = self.location.read(f"{self.name}/_delta_log/{version:020}.json")
        if not entry:
            raise FileNotFoundError
        actions = [json.loads(line) for line in entry.splitlines()]
        if any("remove" in action for action in actions):
            return []  # The rows that a merge or a prune adds were there before.
        ranges = []
        for action in actions:
            if action.get("add", {}).get("dataChange"):
                stats = json.loads(action["add"]["stats"])
                ranges.append(
                    (_time_statistic_ms(stats["minValues"]), _time_statistic_ms(stats["maxValues"]))
                )
        return ranges

    def age_of(self, version: int) -> timedelta | None:
        """Return how long ago `version` was committed, or None if the log no longer has it."""
        written: datetime | None = self.location.filesystem.get_file_info(self._entry_path(version)).mtime
        return datetime.now(UTC) - written if written else None

    def trim_log(self, *, needed_from: int | None = None) -> None:
        """Delete the log's expired entries, unless version `needed_from` could be among them."""
        with self.locked():
            version, _ = self.snapshot()
            if needed_from is not None and needed_from <= version:
                age = self.age_of(needed_from)
                if age is None or age > timedelta(minutes=LOG_MINUTES / 2):
                    return
            self.sync_log()  # The checkpoint that stands in for them must be on disk.
            self._delta.cleanup_metadata()


def to_ms(moment: datetime) -> int:
    return (moment - EPOCH) // timedelta(milliseconds=1)


def from_ms(milliseconds: int) -> datetime:
    return EPOCH + timedelta(milliseconds=milliseconds)


def _time_statistic_ms(values: dict[str, str]) -> int:
    return to_ms(datetime.fromisoformat(values["time"]))


def _parquet_column(field: pa.Field) -> str:
    if pa.types.is_list(field.type):
        return f"{field.name}.list.element"
    return str(field.name)


def _iso_time(milliseconds: int) -> str:
    return from_ms(milliseconds).isoformat(timespec="milliseconds").removesuffix("+00:00") + "Z"


def _stats(file: DataFile) -> str:
    """Return the file's statistics as the Delta log records them."""
    stats = {
        "numRecords": file.rows,
        "minValues": {"time": _iso_time(file.first_ms)},
        "maxValues": {"time": _iso_time(file.last_ms)},
        "nullCount": {"time": 0},
    }
    return json.dumps(stats)
