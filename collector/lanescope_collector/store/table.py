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
_FILES = "files"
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


class Conflict(Exception):
    """Another writer committed first. Look again, and retry."""


class Table:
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
        columns = [f.name + ".list.element" if pa.types.is_list(f.type) else f.name for f in layout.schema]
        self._dictionaries = [column for column in columns if column not in _UNIQUE]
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
            delta_log.write_head(
                self.location, self.name, delta_log.Head(str(self._delta.metadata().id), 0, 0)
            )

    @property
    def _delta(self) -> DeltaTable:
        if self._opened is None:
            delta = DeltaTable(
                f"{self.location.uri}/{self.name}", storage_options=self.location.delta_options
            )
            self._id = str(delta.metadata().id)
            self._synced = max(-1, delta.version() - 2 * CHECKPOINT_INTERVAL)
            self._listed: tuple[int, list[DataFile]] = (-1, [])
            self._committed_ms: dict[str, int] = {}
            self._stated: tuple[int, int | None] = (-1, None)
            self._added = lru_cache(maxsize=4096)(self._read_added)
            self._opened = delta
        return self._opened

    @property
    def identity(self) -> str:
        """It changes when the table is given a new log."""
        return self._id

    def path(self, file: DataFile) -> str:
        return f"{self.location.root}/{self.name}/{file.name}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._thread_lock, self.location.lock(self.name):
            yield

    def hold_snapshot(self) -> AbstractContextManager[object]:
        """Keeps this process's other threads from moving the snapshot."""
        return self._thread_lock

    def snapshot(self, *, refresh: bool = True) -> tuple[int, list[DataFile]]:
        """The newest version, and its files. Raises Damaged if the log cannot be read."""
        with self._thread_lock, self._reading_log():
            if refresh:
                self._head = delta_log.read_head(self.location, self.name)
                if self._opened and self._head and self._head.table_id != self._id:
                    self._opened = None  # A repair has made a new log.
                self._delta.update_incremental()
            if (version := self._delta.version()) != self._listed[0]:
                self._listed = version, self._list()
            return self._listed

    @contextmanager
    def _reading_log(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            self._opened = None
            found = delta_log.faults(
                self.location, self.name
            )  # If the storage is out of reach, this says so.
            if not found and (not self.location.local or isinstance(error, PermissionError)):
                raise
            raise Damaged(
                found[0] if found else f"{self.location.uri}/{self.name}/_delta_log cannot be read"
            ) from error

    def log_fault(self) -> str | None:
        """Whether the last snapshot lacks a commit. Each commit states the fingerprint of the files that it leaves."""
        with self._thread_lock, self._reading_log():
            version, files = self.snapshot(refresh=False)
            actual = fingerprint(files)
            head = self._head
            behind = (
                head
                and head.table_id == self._id
                and (head.version > version or (head.version == version and head.fingerprint != actual))
            )
            if not behind and self._stated_fingerprint() in (None, actual):
                return None
        return next(
            iter(delta_log.faults(self.location, self.name)),
            f"{self.location.uri}/{self.name}/_delta_log lacks a commit, or one was altered",
        )

    def file_faults(self) -> dict[DataFile, str]:
        """Of the last snapshot."""
        with self._thread_lock:
            files = self.snapshot(refresh=False)[1]
            committed = self._committed_ms
        return self.inspector.faults(files, committed)

    def sound_files(self) -> list[DataFile]:
        """The newest snapshot's, without those that are known to be damaged."""
        with self._thread_lock:
            files = self.snapshot()[1]
            faults = self.file_faults()
        return [file for file in files if file not in faults]

    def _stated_fingerprint(self) -> int | None:
        if self._stated[0] != (version := self._delta.version()):
            self._stated = version, self._delta.transaction_version(_FILES)
        return self._stated[1]

    def _list(self) -> list[DataFile]:
        actions = pa.table(self._delta.get_add_actions(flatten=True))
        if not actions.num_rows:
            return []
        times = [pc.divide(actions[f"{end}.time"].cast(pa.int64()), 1000) for end in ("min", "max")]
        columns = [actions["path"], actions["size_bytes"], actions["num_records"], *times]
        files = [DataFile(*row) for row in zip(*(column.to_pylist() for column in columns), strict=True)]
        self._committed_ms = dict(
            zip(
                actions["path"].to_pylist(),
                actions["modification_time"].cast(pa.int64()).to_pylist(),
                strict=True,
            )
        )
        return sorted(files, key=lambda file: (file.first_ms, file.name))

    def marker(self, name: str) -> int | None:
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
        """Rows of an older format, with the newer columns empty."""
        if rows.num_columns == len(self.schema):
            return rows
        return pa.concat_tables([self.schema.empty_table(), rows], promote_options="default")

    def write(self, groups: Iterable[pa.Table], *, small: bool = False) -> DataFile | None:
        """Write one synced file, with a row group for each table. It is not visible until it is committed.

        A `small` one will soon be merged, and to set zstd up for each of its columns would double the time.
        """
        draft = self.location.draft(self.name)
        rows = 0
        times = []
        try:
            with pq.ParquetWriter(
                draft,
                self.schema,
                compression="snappy" if small else "zstd",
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
            if not rows:
                return None
            facts = rows, min(times) // 1000, max(times) // 1000
            with draft.open("rb") as written:
                file = DataFile(new_name(*facts, checksum(written)), written.tell(), *facts)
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
        stated = self._stated_fingerprint()
        # It builds on what was stated, not on what is found, so that later commits do not hide a lost one.
        stated = fingerprint(self.snapshot(refresh=False)[1]) if stated is None else stated
        if (head := self._head) and head.table_id == self._id and head.version >= self._delta.version():
            stated = head.fingerprint
        stated ^= fingerprint([*add, *remove])
        actions: list[AddAction | RemoveAction] = [
            AddAction(f.name, f.size, {}, now, data_change, _stats(f)) for f in add
        ]
        actions += [RemoveAction(file.name, data_change, now, file.size, {}) for file in remove]
        transactions = [
            Transaction(name, value) for name, value in {**(markers or {}), _FILES: stated}.items()
        ]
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
        self._stated = version + 1, stated
        self._delta.update_incremental()
        self.sync_log()
        self._head = delta_log.Head(self._id, version + 1, stated)
        delta_log.write_head(self.location, self.name, self._head)
        if remove:
            self._note_replaced(remove, add[0].name if add and not data_change else None)

    def _note_replaced(self, files: Sequence[DataFile], merged_into: str | None) -> None:
        """The log forgets a removal after an hour, and a file that nothing accounts for is never deleted."""
        name = f"{self.name}/_replaced/{merged_into or secrets.token_hex(16)}"
        with suppress(OSError):
            self.location.replace(name, "\n".join(file.name for file in files).encode(), durable=False)

    def sync_log(self) -> None:
        """Sync every log file that is new to this process: its writer may have died before doing so."""
        version = self._delta.version()
        log = f"{self.name}/_delta_log"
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
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def _read_added(self, version: int) -> list[tuple[int, int]]:
        if not (entry := self.location.read(f"{self.name}/_delta_log/{version:020}.json")):
            raise FileNotFoundError
        actions = list(map(json.loads, entry.splitlines()))
        if any("remove" in action for action in actions):
            return []  # What a merge or a prune adds was there before.
        stats = [
            json.loads(each["add"]["stats"]) for each in actions if each.get("add", {}).get("dataChange")
        ]
        return [(_stated_ms(each["minValues"]), _stated_ms(each["maxValues"])) for each in stats]

    def age_of(self, version: int) -> timedelta | None:
        """None if the log no longer has it."""
        path = f"{self.location.root}/{self.name}/_delta_log/{version:020}.json"
        written: datetime | None = self.location.filesystem.get_file_info(path).mtime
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
