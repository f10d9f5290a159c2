"""Background work on the store: merging files, retention and the derived tables."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property

from lanescope_collector.derived.deriver import BACKGROUND, Deriver
from lanescope_collector.derived.rollups import update_rollups
from lanescope_collector.server.periodic import PeriodicTask, attempt
from lanescope_collector.server.upkeep_events import DamageFound, DiskUsage, UpkeepEvent
from lanescope_collector.store import freshness, health
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table

ROLLUP_SECONDS = 120
SWEEP_SECONDS = 120
# Ingest comes first: deriving waits for a burst to end, though not for ever.
BURST_SPANS_A_SECOND = 2000
PATIENCE_SECONDS = 20
SCRUB_BYTES, SCRUB_SECONDS = 64 * 2**20, 86_400  # In one round, and between two readings of a file.


class Upkeep:
    """Runs in threads, from when it is made until it is closed."""

    def __init__(
        self,
        store: Store,
        tell: Callable[[UpkeepEvent], None],
        retention: timedelta | None = None,
        *,
        alone: bool = False,
    ) -> None:
        """Only when it is `alone` in its process does it work off a backlog without resting."""
        self._store = store
        self._tell = tell
        self._retention = retention
        self._alone = alone
        self._deriver = Deriver(store, background=True)
        self._scrub_due = 0.0
        self._derived_at = time.monotonic()
        self._counted = (0, time.monotonic())
        self._unread: list[tuple[Table, DataFile]] = []
        sweep_every = min(SWEEP_SECONDS, retention.total_seconds() / 10) if retention else SWEEP_SECONDS
        self._chores = [
            PeriodicTask(self._compact, tell),
            PeriodicTask(self._derive, tell, rest=2),
            PeriodicTask(self._sweep, tell, interval=sweep_every),
            PeriodicTask(self._inspect, tell, interval=2, rest=20),
        ]
        self._summaries = PeriodicTask(self._summarise, tell, interval=ROLLUP_SECONDS, rest=8)

    @cached_property
    def _reader(self) -> DuckDbReader:
        return DuckDbReader(self._store, **BACKGROUND)

    def close(self) -> None:
        # Summaries can take long and lose nothing if they are cut short, so a process that is about to end leaves them.
        self._summaries.stop(wait=not self._alone)
        for chore in self._chores:
            chore.stop()
        attempt(lambda: self._deriver.catch_up(seconds=5), self._tell)

    def _compact(self) -> None:
        store = self._store
        try:
            store.compact()
        finally:  # The free space matters most when merging fails.
            self._tell(DiskUsage(store.location.free_bytes(), len(store.spans.snapshot(refresh=False)[1])))

    def _derive(self) -> bool:
        if self._in_a_burst() and time.monotonic() < self._derived_at + PATIENCE_SECONDS:
            return False
        self._deriver.catch_up(seconds=2)
        self._derived_at = time.monotonic()
        return self._alone and self._deriver.is_midway

    def _in_a_burst(self) -> bool:
        (before, then) = self._counted
        self._counted = (self._spans(), time.monotonic())
        return self._counted[0] - before > BURST_SPANS_A_SECOND * (self._counted[1] - then)

    def _spans(self) -> int:
        with self._store.storage_errors():
            return sum(file.rows for file in self._store.spans.snapshot()[1])

    def _summarise(self) -> None:
        # A small store is spared the memory of a second DuckDB.
        if self._spans() >= freshness.LARGE_SPANS or self._store.location.listing("rollups"):
            update_rollups(self._reader)

    def _inspect(self) -> None:
        """Look at every file, and read the next few whole. Resting between rounds, that takes a twentieth of a core."""
        store = self._store
        allowance = SCRUB_BYTES
        with store.storage_errors():
            if not self._unread and time.monotonic() >= self._scrub_due:
                self._unread = [
                    (table, file) for table in store.readable_tables() for file in table.snapshot()[1]
                ]
                self._scrub_due = time.monotonic() + SCRUB_SECONDS
            while self._unread and allowance > 0:
                table, file = self._unread.pop()
                allowance -= file.size
                with suppress(Damaged):
                    health.scrub(table, [file])
            self._tell(DamageFound(health.look(store).of_sources, store.location.uri))

    def _sweep(self) -> None:
        if self._retention:
            self._store.prune(datetime.now(UTC) - self._retention, slack=self._retention / 10)
        self._store.vacuum()
