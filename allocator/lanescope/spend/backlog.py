"""Charges that the ledger could not take when their calls ended. They are made as soon as it is back."""

import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from lanescope.errors import LanescopeError
from lanescope.host import forks

MAX_CHARGES = 100_000
RETRY_SECONDS = 0.5
_log = logging.getLogger("lanescope")


class Backlog:
    """A queue of charges, in memory. A thread retries them for as long as there are any."""

    def __init__(self) -> None:
        self._charges: deque[Callable[[], object]] = deque()
        self._owner_pid = os.getpid()
        self._is_retrying = False
        self._lock = forks.Lock()
        self._flush_lock = forks.Lock()

    def add(self, charge: Callable[[], object]) -> None:
        with self._lock:
            self._forget_inherited()
            if len(self._charges) >= MAX_CHARGES:
                _log.warning(
                    "a call is not being charged, because too many charges are waiting for the ledger"
                )
                return
            self._charges.append(charge)
            if not self._is_retrying:
                self._is_retrying = True
                atexit.register(self.close)
                threading.Thread(target=self._retry, name="lanescope-backlog", daemon=True).start()

    def close(self) -> None:
        """Try the waiting charges once more, and warn of any that are lost."""
        self._flush()
        with self._lock:
            if self._charges:
                _log.warning("the ledger is unavailable. Charges that were lost: %d", len(self._charges))
            self._charges.clear()

    def _retry(self) -> None:
        while True:
            time.sleep(RETRY_SECONDS)
            self._flush()
            with self._lock:
                if not self._charges:
                    self._is_retrying = False
                    atexit.unregister(self.close)
                    return

    def _flush(self) -> None:
        """Make the charges in order, and stop at the first that finds the ledger unavailable."""
        with self._flush_lock:
            while charge := self._take():
                try:
                    charge()
                except LanescopeError as error:
                    if error.code in ("ledger_unavailable", "ledger_damaged"):
                        self._charges.appendleft(charge)
                        return
                    _log.warning("a finished call could not be charged: %s", error)

    def _take(self) -> Callable[[], object] | None:
        with self._lock:
            self._forget_inherited()
            return self._charges.popleft() if self._charges else None

    def _forget_inherited(self) -> None:
        """After a fork, leave the parent's charges to the parent, or they would be made twice."""
        if self._owner_pid != os.getpid():
            self._owner_pid = os.getpid()
            self._charges.clear()
            self._is_retrying = False
