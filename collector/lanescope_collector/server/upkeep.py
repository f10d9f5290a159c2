"""Background work on the store: merging files, retention and the derived tables."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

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
SCRUB_BYTES_PER_ROUND = 64 * 2**20
SCRUB_INTERVAL_SECONDS = 86_400


class _Scrubber:
    """Reads every file in full once a day to find damage. A pass starts only when the previous one has finished."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._next_pass_at = 0.0
        self._unread: list[tuple[Table, DataFile]] = []

    def read_next_files(self) -> None:
        if not self._unread and time.monotonic() >= self._next_pass_at:
            self._unread = self._all_files()
            self._next_pass_at = time.monotonic() + SCRUB_INTERVAL_SECONDS
        bytes_left = SCRUB_BYTES_PER_ROUND
        while self._unread and bytes_left > 0:
            table, file = self._unread.pop()
            bytes_left -= file.size
            with suppress(Damaged):
                health.scrub(table, [file])

    def _all_files(self) -> list[tuple[Table, DataFile]]:
        found = []
        for table in self._store.readable_tables():
            _, files = table.snapshot()
            found += [(table, file) for file in files]
        return found


class Upkeep:
    """Runs each maintenance task in a thread, from its creation until `close`."""

    def __init__(
        self,
        store: Store,
        on_event: Callable[[UpkeepEvent], None],
        retention: timedelta | None = None,
    ) -> None:
        self._store = store
        self._on_event = on_event
        self._retention = retention
        self._deriver = Deriver(store, background=True)
        self._scrubber = _Scrubber(store)
        sweep_interval: float = SWEEP_SECONDS
        if retention:
            sweep_interval = min(SWEEP_SECONDS, retention.total_seconds() / 10)
        self._tasks = [
            PeriodicTask(self._compact, on_event),
            PeriodicTask(self._derive, on_event),
            PeriodicTask(self._sweep, on_event, interval=sweep_interval),
            # This rest factor limits the checks to about 5% of a core.
            PeriodicTask(self._check_for_damage, on_event, interval=2, rest_factor=20),
        ]
        self._rollup_task = PeriodicTask(
            self._update_rollups, on_event, interval=ROLLUP_SECONDS, rest_factor=8
        )

    def close(self) -> None:
        """Stop the tasks, and derive the last spans."""
        # Rollups can be slow and are safe to interrupt, so this process, which is about to exit, does not wait for them.
        self._rollup_task.stop(wait=False)
        for task in self._tasks:
            task.stop()
        attempt(lambda: self._deriver.catch_up(seconds=5), self._on_event)

    def _compact(self) -> None:
        try:
            self._store.compact()
        finally:
            # The free space matters most when merging fails.
            free_bytes = self._store.location.free_bytes()
            _, files = self._store.spans.snapshot(refresh=False)
            self._on_event(DiskUsage(free_bytes=free_bytes, live_files=len(files)))

    def _derive(self) -> bool:
        """Derive new spans for a short time, and return whether to continue without a pause."""
        self._deriver.catch_up(seconds=2)
        return self._deriver.is_midway

    def _update_rollups(self) -> None:
        with self._store.storage_errors():
            version, _ = self._store.spans.snapshot()
            age = self._store.spans.age_of(version)
        # A small store needs no rollups, which saves the memory of a second DuckDB.
        if freshness.is_large(self._store) or self._store.location.listing("rollups"):
            is_being_written = age is not None and age.total_seconds() < ROLLUP_SECONDS
            # Each round has a DuckDB of its own, so that its memory is free until the next.
            reader = DuckDbReader(self._store, **BACKGROUND)
            update_rollups(reader, is_being_written=is_being_written)

    def _check_for_damage(self) -> None:
        """Read the next few files in full, check all the others quickly, and report the result."""
        with self._store.storage_errors():
            self._scrubber.read_next_files()
            damage = health.quick_check(self._store)
            self._on_event(DamageFound(faults=damage.of_sources, root=self._store.location.uri))

    def _sweep(self) -> None:
        """Remove the spans that are past retention, and delete the files that are no longer used."""
        if self._retention:
            self._store.prune(datetime.now(UTC) - self._retention, slack=self._retention / 10)
        self._store.vacuum()
