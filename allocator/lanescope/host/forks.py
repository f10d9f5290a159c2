"""Locks that are safe across a fork. A plain lock could stay held in the child, where its holder does not exist."""

import os
import threading
import weakref
from collections.abc import Callable

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()
_quiet_locks: "weakref.WeakSet[ForkBlockingLock]" = weakref.WeakSet()
_registry_lock = threading.Lock()
_held_during_fork: list["ForkBlockingLock"] = []


class Lock:
    """A lock that is replaced by a new, free one in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class ForkBlockingLock(Lock):
    """A lock for state inside other libraries, which a fork must not copy in the middle of a change.

    A fork waits for the lock, and then calls `prepare`. Never hold two of these at once.
    """

    def __init__(self, prepare: Callable[[], None] = lambda: None) -> None:
        self._lock = threading.Lock()
        self.prepare = prepare
        with _registry_lock:
            _quiet_locks.add(self)


def _acquire_before_fork() -> None:
    _registry_lock.acquire()
    for lock in list(_quiet_locks):
        lock.__enter__()
        _held_during_fork.append(lock)
        lock.prepare()


def _release_after_fork() -> None:
    while _held_during_fork:
        _held_during_fork.pop().__exit__()
    _registry_lock.release()


def _reset_in_child() -> None:
    _release_after_fork()
    for lock in _locks:
        lock._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_before_fork, after_in_parent=_release_after_fork, after_in_child=_reset_in_child
    )
