"""Processes for work that one interpreter is too slow for.

Each has a socket of its own, so either side sees the other's death at once. The standard library's pool shares one pipe,
and hangs if a worker dies while it writes. It also runs the parent's main script, and imports from the current folder.
"""

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, TypeVar

from lanescope_collector.garbage import collect_seldom

T = TypeVar("T")


class WorkerDied(OSError):
    def __str__(self) -> str:
        return "a worker process was killed, perhaps for want of memory"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__], stdin=theirs.fileno(), process_group=0
            )

    def close(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.wait()


class Pool:
    """Its processes start as they are needed. Safe to share between threads."""

    def __init__(self, processes: int) -> None:
        self._idle: queue.LifoQueue[_Worker | None] = queue.LifoQueue()
        for _ in range(processes):
            self._idle.put(None)

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Waits for a free process, and raises what `work` does."""
        job, worker = pickle.dumps((work, arguments)), self._idle.get()
        try:
            worker = worker or _Worker()
            _send(worker.channel, job)
            answer = _receive(worker.channel)
        except OSError as error:
            if worker:
                worker.close()
            worker = None
            raise WorkerDied from error
        finally:
            self._idle.put(worker)
        result: T
        result, failure = pickle.loads(answer)
        if failure:
            raise failure
        return result

    def close(self) -> None:
        """Call it once no work is under way."""
        for worker in filter(None, self._idle.queue):
            worker.close()


def in_order(
    work: Callable[..., T], jobs: Iterable[tuple[Any, ...]], processes: int, ahead: int
) -> Generator[T, None, None]:
    """Only so many jobs are begun `ahead` of the result that is taken. Executor.map would hold them all."""
    if processes == 1:
        yield from (work(*job) for job in jobs)
        return
    # Twice the threads, so that a process has its next job while its last answer is being unpickled.
    threads, running = ThreadPoolExecutor(2 * processes), deque[Future[T]]()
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


def ignore_signals() -> None:
    """A service manager signals every process at once, but the parent has work to finish first."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def _send(channel: socket.socket, data: bytes) -> None:
    channel.sendall(len(data).to_bytes(8) + data)


def _receive(channel: socket.socket) -> bytes:
    def exactly(size: int) -> bytes:
        data = b""
        while len(data) < size:
            # In one call, since each return must wait for the interpreter.
            if not (more := channel.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += more
        return data

    return exactly(int.from_bytes(exactly(8)))


def _serve() -> None:
    ignore_signals()
    collect_seldom()
    with socket.socket(fileno=0) as channel, suppress(ConnectionError):
        while True:
            work, arguments = pickle.loads(_receive(channel))
            try:
                answer = pickle.dumps((work(*arguments), None))
            except Exception as failure:
                answer = pickle.dumps((None, failure))
            _send(channel, answer)


if __name__ == "__main__":
    _serve()
