"""Keeps the derived tables in step with the spans.

New spans dirty a range of time, which is worked out again from the spans. So the order in which spans arrive changes
nothing, and several collectors can do this at once: one commit wins, and the rest look again.
"""

import logging
import time
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lanescope.models.rules import Models
from lanescope_collector.derived.cache_misses import MEMORY_MS
from lanescope_collector.derived.chunks import Derived, derive
from lanescope_collector.derived.queries import render
from lanescope_collector.store import health, rewrite
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.freshness import rules_number
from lanescope_collector.store.reader import REACH, DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Conflict, from_ms
from lanescope_collector.workers import cores

# For a DuckDB that shares a process with ingest. Only the joins on other instrumentations' spans come near the limit.
BACKGROUND: dict[str, Any] = {
    "memory_limit": "500MB",
    "threads": 1,
    "allocator_bulk_deallocation_flush_threshold": "16MB",
}
FOREGROUND: dict[str, Any] = BACKGROUND | {"threads": min(4, cores())}
CHUNK_CALLS = 20_000
CLOCK_SKEW_MS = 5_000  # Between the spans of one call.
_REACH_MS = round(1000 * REACH.total_seconds())
_log = logging.getLogger("lanescope")


class Deriver:
    def __init__(self, store: Store, *, background: bool = False) -> None:
        """In the `background` it keeps to one core."""
        store.upgrade()
        self._store = store
        self._background = background
        self._models: Models | None = None
        self._dirty: list[tuple[int, int]] = []
        self._markers: dict[str, int] = {}
        self._healed = False

    @cached_property
    def _reader(self) -> DuckDbReader:
        return DuckDbReader(self._store, deriving=True, **(BACKGROUND if self._background else FOREGROUND))

    @property
    def is_midway(self) -> bool:
        """The last `catch_up` ran out of time."""
        return bool(self._dirty)

    def catch_up(self, *, seconds: float = float("inf"), rebuild: bool = False) -> None:
        """Work until the tables are current, or until `seconds` have passed; the next call goes on from there."""
        deadline = time.monotonic() + seconds
        with self._store.storage_errors():
            if rebuild or health.look(self._store).of_derived:
                self._heal()
            try:
                self._advance(deadline, rebuild)
            except Damaged:  # Found on rewriting a file.
                self._heal()
                self._advance(deadline, rebuild)

    def _heal(self) -> None:
        with self._store.location.lock("derive"):
            for table in (table for table in self._store.readable_tables() if table.layout.derived):
                health.scrub(table, table.snapshot()[1])
            if faults := health.look(self._store).of_derived:
                _log.warning("%s, so the derived tables are made again", faults[0])
                self._store.reset_derived()
                self._dirty = []
                self._healed = True

    def _advance(self, deadline: float, rebuild: bool) -> None:
        if self._dirty:
            self._work(deadline)
        if not self._dirty and time.monotonic() < deadline:
            self._plan(rebuild or self._healed)
            self._healed = False
            self._work(deadline)

    def _plan(self, rebuild: bool) -> None:
        models = self._store.models()
        spans = self._store.spans
        calls = self._store.tables["calls"]
        if models != self._models:
            self._models = models
            self._store.publish()
            with suppress(Damaged):  # It is reported wherever the store is read.
                self._store.renew_files()
        version, files = spans.snapshot()
        calls.snapshot()
        oldest = min((file.first_ms for file in files), default=0)
        self._markers = {"spans": version, "rules": rules_number(models), "oldest": oldest}
        done = calls.marker("spans")
        if done is None or rebuild or calls.marker("rules") != self._markers["rules"]:
            added = None
        else:
            added = spans.added_since(done, version)
        ranges = [(file.first_ms, file.last_ms) for file in files] if added is None else added
        if added is not None and (calls.marker("oldest") or oldest) < oldest:
            self._reader.refresh()
            (row,) = self._reader.rows(render("pruned_threads", oldest_ns=oldest * 10**6))
            ranges.append((oldest, row["last_ms"] or oldest))
        self._dirty = []
        self._log_of_calls = calls.identity
        for first, last in sorted(ranges):
            if self._dirty and first - _REACH_MS <= self._dirty[-1][1]:
                self._dirty[-1] = (self._dirty[-1][0], max(self._dirty[-1][1], last + MEMORY_MS))
            else:
                self._dirty.append((first if added is None else self._earliest_call(first), last + MEMORY_MS))

    def _earliest_call(self, first: int) -> int:
        self._reader.refresh()
        running_ns = (first - CLOCK_SKEW_MS) * 10**6
        near = (first - _REACH_MS, first + _REACH_MS)
        (row,) = self._reader.rows(render("reach", near, new_from=from_ms(first), running_ns=running_ns))
        return first if row["first_ns"] is None else min(first, int(row["first_ns"]) // 10**6)

    def _work(self, deadline: float) -> None:
        assert self._models
        while self._dirty:
            first, last = self._dirty[0]
            with self._store.location.lock("derive"):
                versions = {name: table.snapshot()[0] for name, table in self._store.tables.items()}
                if self._store.tables["calls"].identity != self._log_of_calls:
                    self._dirty = []  # Another process has emptied the tables, so the plan is void.
                    return
                self._reader.refresh()
                (chunk,) = self._reader.rows(render("chunk", (first, last), calls=CHUNK_CALLS))
                end = chunk["last_ns"] // 10**6 if chunk["calls"] == CHUNK_CALLS else last
                derived = derive(self._reader, self._models, first, end)
                last = max(last, derived.stale_until)
                remaining = ([(end + 1, last)] if end < last else []) + self._dirty[1:]
                if self._commit(derived, versions, first, end, {} if remaining else self._markers):
                    self._dirty = remaining
            if time.monotonic() > deadline:
                return

    def _commit(
        self, derived: Derived, versions: dict[str, int], first: int, last: int, markers: dict[str, int]
    ) -> bool:
        """`calls` goes last, with the markers, so a kill before that leaves the range dirty."""
        times = []
        if derived.threads:
            times = self._reader.table(render("item_times", threads=derived.threads))["time_ms"].to_pylist()

        def has_threads(file: DataFile) -> bool:
            index = bisect_left(times, file.first_ms)
            return index < len(times) and times[index] <= file.last_ms

        def overlaps(file: DataFile) -> bool:
            return file.first_ms <= last and file.last_ms >= first

        of_threads = pc.field("thread").isin(pa.array(derived.threads, pa.int64()))
        moment = pc.field("time").cast(pa.int64())
        in_range = (moment >= first * 1000) & (moment <= last * 1000)
        return (
            self._replace("items", versions, derived.items, has_threads, of_threads, {})
            and self._replace("cache_calls", versions, derived.cache_calls, overlaps, in_range, {})
            and self._replace("calls", versions, derived.calls, overlaps, in_range, markers)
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
        table = self._store.tables[name]
        with table.locked():
            now, files = table.snapshot()
            if now != versions[name] and not table.location.local:
                return False  # Another collector may have written these rows from newer spans.
            old = list(filter(may_hold, files))
            if not (old or rows.num_rows or markers):
                return True
            kept = (group.filter(~replaced) for group in rewrite.read_rows(table, old))
            # Kept apart, so that the next round does not rewrite what has settled.
            written = [table.write(rewrite.row_groups(kept)), table.write([rows])]
            try:
                table.commit([file for file in written if file], old, markers=markers)
            except Conflict:
                return False
        self._store.list_files(table)
        return True
