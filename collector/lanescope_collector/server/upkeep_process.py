"""Runs upkeep in a process of its own, so that it never takes the interpreter from ingest.

The collector writes its orders as a line, and a second line to stop it. News comes back a line at a time.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import msgspec

from lanescope_collector.garbage import collect_seldom
from lanescope_collector.server.chores import RETRY_SECONDS
from lanescope_collector.server.news import Failed, News
from lanescope_collector.store.store import Store
from lanescope_collector.workers import ignore_signals

Orders = tuple[str, timedelta | None]  # The store, and its retention.
_log = logging.getLogger("lanescope")


class UpkeepProcess:
    """Starts it again if it dies."""

    def __init__(self, store: Store, tell: Callable[[News], None], retention: timedelta | None) -> None:
        self._orders, self._tell = msgspec.json.encode((store.location.uri, retention)), tell
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._start()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def close(self) -> None:
        """Waits for it to derive the last spans."""
        with self._lock:
            self._stopping.set()
            self._write(b"stop")
        self._listener.join()

    def _start(self) -> None:
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)
        self._write(self._orders)

    def _write(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError, ValueError):  # It has died, which the listener sees.
            os.write(self._process.stdin.fileno(), line + b"\n")

    def _listen(self) -> None:
        decode = msgspec.json.Decoder(News).decode
        while True:
            with self._process as process:
                for line in process.stdout or ():
                    with suppress(msgspec.DecodeError):  # Its death cut the line short.
                        self._tell(decode(line))
            if not self._stopping.is_set():
                self._tell(Failed())
                _log.warning("upkeep ended with status %s, and will be started again", process.returncode)
            self._stopping.wait(RETRY_SECONDS)
            with self._lock:
                if self._stopping.is_set():
                    return
                self._start()


def _serve() -> None:
    ignore_signals()
    from lanescope_collector.server.upkeep import Upkeep

    address, retention = msgspec.json.decode(sys.stdin.buffer.readline(), type=Orders)
    lock = threading.Lock()

    def tell(news: News) -> None:
        with lock, suppress(BrokenPipeError):
            sys.stdout.buffer.write(msgspec.json.encode(news) + b"\n")
            sys.stdout.buffer.flush()

    collect_seldom()
    upkeep = Upkeep(Store(address), tell, retention, alone=True)
    if sys.stdin.buffer.readline():  # Otherwise the collector was killed, and this ends as suddenly.
        upkeep.close()
    os._exit(0)


if __name__ == "__main__":
    _serve()
