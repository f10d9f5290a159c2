"""Repeats work in a background thread, and retries it after a failure."""

import logging
import threading
import time
from collections.abc import Callable

import pyarrow as pa

from lanescope.errors import LanescopeError
from lanescope_collector.server.upkeep_events import TaskFailed, UpkeepEvent

RETRY_SECONDS = 10
_log = logging.getLogger("lanescope")


class PeriodicTask:
    """Calls `work` repeatedly in its own thread, from its creation until `stop`."""

    def __init__(
        self,
        work: Callable[[], object],
        on_event: Callable[[UpkeepEvent], None],
        *,
        interval: float = 1,
        rest_factor: float = 0,
    ) -> None:
        """Start the thread.

        Between rounds it waits `interval` seconds, or `rest_factor` times the last round's duration if that is longer.
        If `work` returns True, it has more to do, and the next round starts at once.
        """
        self._work = work
        self._on_event = on_event
        self._interval = interval
        self._rest_factor = rest_factor
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def stop(self, *, wait: bool = True) -> None:
        self._stopping.set()
        if wait:
            self._thread.join()

    def _repeat(self) -> None:
        pause = min(self._interval, 1.0)
        while not self._stopping.wait(pause):
            started = time.monotonic()
            outcome = attempt(self._work, self._on_event)
            pa.default_memory_pool().release_unused()
            pause = self._pause_after(outcome, seconds=time.monotonic() - started)

    def _pause_after(self, outcome: object, *, seconds: float) -> float:
        """Return how long to wait after a round that took `seconds`."""
        has_more_work = outcome is True
        if has_more_work:
            return 0
        pause = max(self._interval, self._rest_factor * seconds)
        if isinstance(outcome, TaskFailed):
            return max(pause, RETRY_SECONDS)
        return pause


def attempt(work: Callable[[], object], on_event: Callable[[UpkeepEvent], None]) -> object:
    """Return the result of `work`. If it raises, report and log the failure, and return TaskFailed."""
    try:
        return work()
    except Exception as error:
        on_event(TaskFailed())
        _log.warning(
            "upkeep failed and will be retried: %s", error, exc_info=not isinstance(error, LanescopeError)
        )
        return TaskFailed()
