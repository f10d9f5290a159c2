"""Work that is repeated in a thread, and that a failure only delays."""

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
    def __init__(
        self,
        work: Callable[[], object],
        tell: Callable[[UpkeepEvent], None],
        *,
        interval: float = 1,
        rest: float = 0,
    ) -> None:
        """Between rounds it waits `interval` seconds or, if that is longer, `rest` times what the last round took.

        Work that returns True has more to do, and goes on at once.
        """
        self._work = work
        self._tell = tell
        self._interval = interval
        self._rest = rest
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
            outcome = attempt(self._work, self._tell)
            least = max(self._interval, RETRY_SECONDS) if isinstance(outcome, TaskFailed) else self._interval
            pa.default_memory_pool().release_unused()
            pause = 0 if outcome is True else max(least, self._rest * (time.monotonic() - started))


def attempt(work: Callable[[], object], tell: Callable[[UpkeepEvent], None]) -> object:
    try:
        return work()
    except Exception as error:
        tell(TaskFailed())
        _log.warning(
            "upkeep failed and will be retried: %s", error, exc_info=not isinstance(error, LanescopeError)
        )
        return TaskFailed()
