"""Locks that a fork cannot leave held. The thread that held one does not exist in the child."""

import os
import threading
import weakref
from collections.abc import Callable

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
_quiet: "weakref.WeakSet[QuietLock]" = weakref.WeakSet()
_registry = threading.Lock()
_held: list["QuietLock"] = []


class Lock:
    """The child gets a new one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class QuietLock(Lock):
    """For state in other libraries: a fork waits for it, and then calls `prepare`. Never hold two at once."""

    def __init__(self, prepare: Callable[[], None] = lambda: None) -> None:
        self._lock = threading.Lock()
        self.prepare = prepare
        with _registry:
            _quiet.add(self)


def _before() -> None:
    _registry.acquire()
    for lock in list(_quiet):
        lock.__enter__()
        _held.append(lock)
        lock.prepare()


def _after() -> None:
    while _held:
        _held.pop().__exit__()
    _registry.release()


def _in_child() -> None:
    _after()
    for lock in _locks:
        lock._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
