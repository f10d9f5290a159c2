"""Runs upkeep in a process of its own, so that it never competes with ingest or the proxy for the GIL."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from lanescope_collector.processes import Channel, Child
from lanescope_collector.server.periodic import RETRY_SECONDS
from lanescope_collector.server.upkeep_events import TaskFailed, UpkeepEvent
from lanescope_collector.store.store import Store

NICENESS = 5  # When the cores are busy, taking in spans and relaying calls come first.
_log = logging.getLogger("lanescope")


class UpkeepProcess:
    """Supervises the upkeep process: it relays its events, and restarts it if it dies before `close`."""

    def __init__(
        self, store: Store, on_event: Callable[[UpkeepEvent], None], retention: timedelta | None
    ) -> None:
        self._arguments = (store.location.uri, retention)
        self._on_event = on_event
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._child = Child(_run_upkeep, *self._arguments)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def close(self) -> None:
        """Stop the process, and wait for it to derive the last spans."""
        with self._lock, suppress(OSError):  # It may have just died, which the listener sees.
            self._stopping.set()
            self._child.channel.send("stop")
        self._listener.join()

    def _listen(self) -> None:
        while True:
            with suppress(ConnectionError):
                while True:
                    self._on_event(self._child.channel.receive())
            self._child.close(seconds=1)
            if not self._stopping.is_set():
                self._on_event(TaskFailed())
                status = self._child.process.returncode
                _log.warning("upkeep ended with status %s, and will be started again", status)
            self._stopping.wait(RETRY_SECONDS)
            with self._lock:
                if self._stopping.is_set():
                    return
                self._child = Child(_run_upkeep, *self._arguments)


def _run_upkeep(channel: Channel, address: str, retention: timedelta | None) -> None:
    """Run upkeep until the collector says to stop. This is the child process's entry point."""
    from lanescope_collector.server.upkeep import Upkeep

    def on_event(event: UpkeepEvent) -> None:
        with suppress(ConnectionError):
            channel.send(event)

    os.nice(NICENESS)
    upkeep = Upkeep(Store(address), on_event, retention)
    with suppress(ConnectionError):  # If the collector was killed, this process exits at once too.
        channel.receive()
        upkeep.close()
    os._exit(0)
