"""Keeps the derived tables in step with the spans.

New spans dirty a range of time, which is worked out again from the spans. So the order in which spans arrive changes
nothing, and several collectors can do this at once: one commit wins, and the rest look again.
"""

import logging
import secrets
import time
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from lanescope.models.rules import Models
from lanescope_collector.derived.cache_misses import MEMORY_MS
from lanescope_collector.derived.chunks import Derived, derive
from lanescope_collector.derived.queries import render
from lanescope_collector.derived.ranges import TimeRange, changed_range
from lanescope_collector.derived.recent import RecentWork
from lanescope_collector.store import health, rewrite
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.freshness import rules_number
from lanescope_collector.store.reader import REACH_MS, DuckDbReader
from lanescope_collector.store.store import LAST_REMOVAL, Store
from lanescope_collector.store.table import Conflict
from lanescope_collector.workers import cores

# For a DuckDB that shares a process with ingest. Only the joins on other instrumentations' spans come near the limit.
BACKGROUND: dict[str, Any] = {
    "memory_limit": "500MB",
    "threads": 1,
    "allocator_bulk_deallocation_flush_threshold": "2MB",
}
FOREGROUND: dict[str, Any] = BACKGROUND | {"threads": min(4, cores())}
CHUNK_CALLS = 10_000
_log = logging.getLogger("lanescope")


class _Stamp(Struct, frozen=True):
    """What changes when the derived tables are emptied or pruned, or their rules change."""

    table_id: str
    rules: int
    oldest_ms: int
    last_removal: bytes | None


class Deriver:
    """Plans which ranges of time to derive again, and derives them a chunk at a time.

    `_dirty` holds the ranges of the plan that are still to do. `_markers` says which spans and rules the plan
    covers, and is committed only with its last chunk, so an interrupted plan is made again. `_recent` is true of the
    derived tables for as long as `_recent_stamp` is.
    """

    def __init__(self, store: Store, *, background: bool = False) -> None:
        """A `background` deriver uses only one core."""
        store.upgrade()
        self._store = store
        self._background = background
        self._models: Models | None = None
        self._dirty: list[TimeRange] = []
        self._markers: dict[str, int] = {}
        self._needs_rebuild = False
        self._id = secrets.randbits(62)  # Each commit names the deriver that made it.
        self._recent: RecentWork | None = None
        self._recent_stamp: _Stamp | None = None

    @cached_property
    def _reader(self) -> DuckDbReader:
        settings = BACKGROUND if self._background else FOREGROUND
        return DuckDbReader(self._store, deriving=True, **settings)

    @property
    def is_midway(self) -> bool:
        """Return whether the last `catch_up` ran out of time."""
        return bool(self._dirty)

    def catch_up(self, *, seconds: float = float("inf"), rebuild: bool = False) -> None:
        """Work until the tables are current, or until `seconds` have passed; the next call goes on from there."""
        deadline = time.monotonic() + seconds
        with self._store.storage_errors():
            if rebuild or health.quick_check(self._store).of_derived:
                self._heal()
            try:
                self._advance(deadline, rebuild)
            except Damaged:  # Rewriting a file reads all of it, which can reveal damage.
                self._heal()
                self._advance(deadline, rebuild)

    def _heal(self) -> None:
        """Check every derived file, and empty the derived tables if any is damaged."""
        with self._store.location.lock("derive"):
            for table in self._store.readable_tables():
                if table.layout.derived:
                    _, files = table.snapshot()
                    health.scrub(table, files)
            if faults := health.quick_check(self._store).of_derived:
                _log.warning("%s, so the derived tables are made again", faults[0])
                self._store.reset_derived()
                self._dirty = []
                self._needs_rebuild = True

    def _advance(self, deadline: float, rebuild: bool) -> None:
        if rebuild and self._store.tables["calls"].marker("rules") == rules_number(self._store.models()):
            # Nothing would make this rebuild start again if it were interrupted, so it must have nothing new to add.
            self._plan(rebuild=False)
        if self._dirty:
            self._work(deadline)
        if not self._dirty and time.monotonic() < deadline:
            self._plan(rebuild or self._needs_rebuild)
            self._needs_rebuild = False
            self._work(deadline)

    def _plan(self, rebuild: bool) -> None:
        """Find the ranges of time that have changed since the tables were last derived."""
        models = self._store.models()
        spans = self._store.spans
        calls = self._store.tables["calls"]
        if models != self._models:
            self._models = models
            self._store.publish()
            with suppress(Damaged):  # It is reported wherever the store is read.
                self._store.renew_files()
        version, files = spans.snapshot()
        self._planned_version, _ = calls.snapshot()
        oldest = min((file.first_ms for file in files), default=0)
        newest = max((file.last_ms for file in files), default=0)
        self._markers = {"spans": version, "rules": rules_number(models), "oldest": oldest}
        derived_version = calls.marker("spans")
        if derived_version is None or rebuild or calls.marker("rules") != self._markers["rules"]:
            added = None
        else:
            added = spans.added_since(derived_version, version)
        self._planned_table_id = calls.identity
        if added is None:
            self._recent = None
            self._dirty = [TimeRange(oldest, newest)] if files else []
            return

        changed = added
        previous_oldest = calls.marker("oldest") or oldest
        if previous_oldest < oldest:
            # A prune has removed the first calls of some threads, so the rest are derived again.
            self._reader.refresh()
            (row,) = self._reader.rows(render("pruned_threads", oldest_ns=oldest * 10**6))
            changed.append((oldest, row["last_ms"] or oldest))
        self._dirty = []
        for first, last in sorted(changed):
            # A call can be the baseline of any call in the MEMORY_MS after it. Calls that are still to come are left
            # to the next plan, which would derive them anyway.
            end = min(last + MEMORY_MS, max(last, newest))
            if self._dirty and first - REACH_MS <= self._dirty[-1].last_ms:
                previous = self._dirty[-1]
                self._dirty[-1] = replace(previous, last_ms=max(previous.last_ms, end))
            else:
                self._reader.refresh()
                self._dirty.append(changed_range(self._reader, first, end))

    def _work(self, deadline: float) -> None:
        """Derive and commit the dirty ranges, a chunk at a time, until none is left or the deadline passes."""
        assert self._models
        while self._dirty:
            first = self._dirty[0].first_ms
            last = self._dirty[0].last_ms
            with self._store.location.lock("derive"):
                versions = {name: table.snapshot()[0] for name, table in self._store.tables.items()}
                if self._store.tables["calls"].identity != self._planned_table_id:
                    self._dirty = []  # Another process has emptied the tables, so the plan is void.
                    return
                self._reader.refresh()
                recent = self._take_recent_work(first)
                # A chunk that ended among the recent calls would leave their threads to be walked from the start.
                recent_calls = len(recent.calls) - recent.index_at(first)
                chunk_end = self._end_of_chunk(first, last, most_calls=CHUNK_CALLS + recent_calls)
                chunk = replace(self._dirty[0], last_ms=chunk_end)
                if versions["calls"] != self._planned_version:
                    # Another process may have derived spans that the plan did not see.
                    chunk = replace(chunk, stands_alone=False)
                derived = derive(self._reader, self._models, recent, chunk, last)
                last = max(last, derived.stale_until)
                remaining = self._dirty[1:]
                if chunk_end < last:
                    remaining.insert(0, TimeRange(chunk_end + 1, last))
                markers = {} if remaining else self._markers
                if self._commit(derived, versions, chunk, markers):
                    self._dirty = remaining
                    self._recent = recent
            if time.monotonic() > deadline:
                return

    def _take_recent_work(self, first: int) -> RecentWork:
        """Return what a chunk that begins at `first` can go on from. It is put back once that chunk is stored."""
        calls = self._store.tables["calls"]
        stamp = _Stamp(
            table_id=calls.identity,
            rules=self._markers["rules"],
            oldest_ms=self._markers["oldest"],
            last_removal=self._store.location.read(LAST_REMOVAL),
        )
        is_current = stamp == self._recent_stamp and calls.marker("deriver") == self._id
        recent = self._recent
        self._recent = None
        self._recent_stamp = stamp
        if recent and is_current and recent.leads_up_to(first, calls.snapshot(refresh=False)[1]):
            return recent
        return RecentWork(first)

    def _end_of_chunk(self, first: int, last: int, most_calls: int) -> int:
        """Return the time up to which the range holds at most `most_calls` calls."""
        _, files = self._store.spans.snapshot(refresh=False)
        spans = sum(file.rows for file in files if file.overlaps(first, last))
        if spans < most_calls:
            return last
        (chunk,) = self._reader.rows(render("chunk", (first, last), calls=most_calls))
        if chunk["calls"] < most_calls:
            return last
        return int(chunk["last_ns"]) // 10**6

    def _commit(
        self, derived: Derived, versions: dict[str, int], chunk: TimeRange, markers: dict[str, int]
    ) -> bool:
        """Replace a chunk's rows in each derived table. Return False if another writer committed first.

        `calls` goes last, with the markers, so a kill before that leaves the range dirty.
        """
        times = []
        if derived.threads:
            item_times = self._reader.table(render("item_times", threads=derived.threads))
            times = item_times["time_ms"].to_pylist()

        def has_threads(file: DataFile) -> bool:
            index = bisect_left(times, file.first_ms)
            return index < len(times) and times[index] <= file.last_ms

        def has_range(file: DataFile) -> bool:
            return file.overlaps(chunk.first_ms, chunk.last_ms)

        of_threads = pc.field("thread").isin(pa.array(derived.threads, pa.int64()))
        moment = pc.field("time").cast(pa.int64())
        in_range = (moment >= chunk.first_ms * 1000) & (moment <= chunk.last_ms * 1000)
        if not self._replace(
            "items", versions, derived.items, may_hold=has_threads, replaced=of_threads, markers={}
        ):
            return False
        if not self._replace(
            "cache_calls",
            versions,
            derived.cache_calls,
            may_hold=has_range,
            replaced=in_range,
            markers={},
        ):
            return False
        return self._replace(
            "calls", versions, derived.calls, may_hold=has_range, replaced=in_range, markers=markers
        )

    def _replace(
        self,
        name: str,
        versions: dict[str, int],
        rows: pa.Table,
        may_hold: Callable[[DataFile], bool],
        replaced: pc.Expression,
        markers: dict[str, int],
    ) -> bool:
        """Put `rows` in place of the rows that match `replaced`, in the files that pass `may_hold`."""
        table = self._store.tables[name]
        with table.locked():
            version, files = table.snapshot()
            if version != versions[name] and not table.location.local:
                return False  # Another collector may have written these rows from newer spans.
            old = list(filter(may_hold, files))
            if not (old or rows.num_rows or markers):
                return True
            kept = (group.filter(~replaced) for group in rewrite.read_rows(table, old))
            # The new rows get a file of their own, so that the next round does not rewrite the older ones.
            written = [table.write(rewrite.row_groups(kept)), table.write([rows])]
            added = [file for file in written if file]
            try:
                table.commit(added, old, markers=markers | {"deriver": self._id})
            except Conflict:
                return False
        self._store.list_files(table)
        return True
