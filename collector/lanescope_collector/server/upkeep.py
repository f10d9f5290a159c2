"""Background work on the store: merging files, retention and the derived tables."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property

import pyarrow as pa

from lanescope.errors import LanescopeError
from lanescope_collector.analysis import rollups
from lanescope_collector.derived.deriver import BACKGROUND, Deriver
from lanescope_collector.derived.rollups import update_rollups
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.store import health
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table

ROLLUP_SECONDS = 120
SWEEP_SECONDS = 120
PATIENCE_SECONDS = 20
SCRUB_BYTES, SCRUB_SECONDS = 64 * 2**20, 86_400  # In one round, and between two readings of a file.
_log = logging.getLogger("lanescope")


class Upkeep:
    def __init__(
        self,
        store: Store,
        monitoring: Monitoring,
        retention: timedelta | None,
        is_busy: Callable[[], bool],
        follow: Callable[[], object] | None = None,
    ) -> None:
        self._is_busy = is_busy
        self._store, self._monitoring, self._retention = store, monitoring, retention
        self._stopping = threading.Event()
        self._deriver = Deriver(store, monitoring.calls.replaced if monitoring.calls else None)
        self._rollups_due = self._scrub_due = 0.0
        self._unread: list[tuple[Table, DataFile]] = []
        sweep_every = min(SWEEP_SECONDS, retention.total_seconds() / 10) if retention else SWEEP_SECONDS
        # The work, its interval, and how many times its own duration it rests.
        jobs = [
            (self._compact, 1, 0),
            (self._derive, 1, 2),
            (self._sweep, sweep_every, 0),
            (self._inspect, 2, 20),
            (follow, 1, 3),
        ]
        self._threads = [
            threading.Thread(target=self._repeat, args=job, daemon=True) for job in jobs if job[0]
        ]
        for thread in self._threads:
            thread.start()

    @cached_property
    def _reader(self) -> DuckDbReader:
        return DuckDbReader(self._store, **BACKGROUND)

    def close(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self._attempt(lambda: self._deriver.catch_up(seconds=5))

    def _repeat(self, work: Callable[[], object], interval: float, rest: float) -> None:
        wait = min(interval, 1.0)
        while not self._stopping.wait(wait):
            started = time.monotonic()
            succeeded = self._attempt(work)
            pa.default_memory_pool().release_unused()
            wait = max(interval if succeeded else max(interval, 10), rest * (time.monotonic() - started))

    def _attempt(self, work: Callable[[], object]) -> bool:
        try:
            work()
        except Exception as error:
            self._monitoring.upkeep_failures.inc()
            _log.warning(
                "upkeep failed and will be retried: %s", error, exc_info=not isinstance(error, LanescopeError)
            )
            return False
        return True

    def _compact(self) -> None:
        self._monitoring.free_bytes.set(self._store.location.free_bytes())
        self._store.compact()
        self._monitoring.live_files.set(len(self._store.spans.snapshot(refresh=False)[1]))

    def _derive(self) -> None:
        # Ingest comes first: wait for a pause in it, though not for ever.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._is_busy() and time.monotonic() < deadline and not self._stopping.is_set():
            self._stopping.wait(0.05)
        self._deriver.catch_up(seconds=2)
        if time.monotonic() >= self._rollups_due:
            for name in rollups.NAMES:
                if not self._stopping.is_set():
                    update_rollups(self._reader, [name])
            self._rollups_due = time.monotonic() + ROLLUP_SECONDS

    def _inspect(self) -> None:
        """Look at every file, and read the next few whole. Resting between rounds, that takes a twentieth of a core."""
        store, allowance = self._store, SCRUB_BYTES
        with store.reaching():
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
            self._monitoring.damaged(health.look(store).of_sources, store.location.uri)

    def _sweep(self) -> None:
        if self._retention:
            self._store.prune(datetime.now(UTC) - self._retention, slack=self._retention / 10)
        self._store.vacuum()
