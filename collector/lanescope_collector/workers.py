"""A pool of processes, for work that one interpreter is too slow for."""

import os
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from lanescope_collector.processes import Channel, Child

T = TypeVar("T")


class WorkerDied(OSError):
    def __str__(self) -> str:
        return "a worker process was killed, perhaps because memory ran out"


def cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Pool:
    """Runs functions in processes that start as they are needed. It is safe to share between threads.

    The queue has an entry for each free slot: an idle process, or None if the slot has no process yet.
    """

    def __init__(self, processes: int) -> None:
        self._idle: queue.LifoQueue[Child | None] = queue.LifoQueue()
        for _ in range(processes):
            self._idle.put(None)

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Wait for a free process, run `work` in it, and return its result or raise its exception."""
        result: T
        worker = self._idle.get()
        try:
            if worker is None:
                worker = Child(_serve)
            worker.channel.send((work, arguments))
            result, failure = worker.channel.receive()
        except OSError as error:
            if worker:
                worker.close()
            worker = None
            raise WorkerDied from error
        finally:
            self._idle.put(worker)
        if failure:
            raise failure
        return result

    def close(self) -> None:
        """Stop the processes. Call this only when no work is running."""
        for worker in filter(None, self._idle.queue):
            worker.close()


def in_order(
    work: Callable[..., T], jobs: Iterable[tuple[Any, ...]], processes: int, ahead: int
) -> Generator[T, None, None]:
    """Run `work` on each tuple of arguments in parallel, and yield the results in order.

    At most `ahead` jobs run ahead of the caller. `Executor.map` would hold every result in memory.
    """
    if processes == 1:
        yield from (work(*job) for job in jobs)
        return
    threads = ThreadPoolExecutor(processes)
    running = deque[Future[T]]()
    with closing(Pool(processes)) as pool:
        try:
            for job in jobs:
                running.append(threads.submit(pool.run, work, *job))
                if len(running) > ahead:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)


def _serve(channel: Channel) -> None:
    while True:
        work, arguments = channel.receive()
        try:
            result = work(*arguments)
        except Exception as failure:
            channel.send((None, failure))
        else:
            channel.send((result, None))
