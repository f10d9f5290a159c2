"""Pools of processes for work that one interpreter is too slow for."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from lanescope_collector.garbage import collect_seldom

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pool(processes: int) -> ProcessPoolExecutor:
    """They start as they are needed, and end when this process does, however it ends."""
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _begin)


def in_order(
    work: Callable[..., T], jobs: Iterable[tuple[Any, ...]], processes: int, ahead: int
) -> Generator[T, None, None]:
    """Only so many jobs are begun `ahead` of the result that is taken. Executor.map would hold them all."""
    if processes == 1:
        yield from (work(*job) for job in jobs)
        return
    executor, running = pool(processes), deque[Future[T]]()
    try:
        for job in jobs:
            running.append(executor.submit(work, *job))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool:
        raise OSError("a worker process was killed, perhaps for want of memory") from None
    finally:
        executor.shutdown(cancel_futures=True)


def _begin() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on.
    threading.Thread(target=end_with_parent, daemon=True).start()
    collect_seldom()
