"""The one thread that commits. Whatever arrives during one commit goes into the next together."""

import logging
import queue
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import pyarrow as pa
from msgspec import Struct, field

from lanescope.errors import LanescopeError
from lanescope_collector.server.decoding import SpanBatch
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.store.store import Store

MAX_COMMIT_BYTES = 64 * 2**20
MAX_GATHER_SECONDS = 0.2
_log = logging.getLogger("lanescope")


class Unavailable(Exception):
    """Nothing was acknowledged. The sender should retry, and a span that did land is not stored twice."""


class _PendingBatch(Struct):
    """A batch that awaits its commit, and the future that receives the indexes of its new spans."""

    batch: SpanBatch
    stored: Future[list[int]] = field(default_factory=Future)


class SpanWriter:
    """Commits batches from a queue, in one thread. None in the queue tells the thread to stop.

    A batch's sender is answered only after its commit has succeeded or failed.
    """

    def __init__(self, store: Store, monitoring: Monitoring) -> None:
        self._store = store
        self._monitoring = monitoring
        self._queue: queue.SimpleQueue[_PendingBatch | None] = queue.SimpleQueue()
        self._requests_in_progress: set[object] = set()
        self.problem: str | None = None  # Why the last commit failed.
        self._thread = threading.Thread(target=self._write, name="writer", daemon=True)
        self._thread.start()

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Mark a request as in progress during the block, so that a commit can wait briefly for its batch."""
        request = object()
        self._requests_in_progress.add(request)
        try:
            yield
        finally:
            self._requests_in_progress.remove(request)

    def commit(self, batch: SpanBatch) -> list[int]:
        """Return the indexes of the batch's new spans, once they are durable. Raise Unavailable if the commit fails."""
        if not batch.events:
            return []
        pending = _PendingBatch(batch)
        self._queue.put(pending)
        return pending.stored.result()

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _write(self) -> None:
        gather_seconds = 0.0
        while group := self._gather(gather_seconds):
            started = time.perf_counter()
            try:
                self._commit(group)
            except Exception as error:
                if self.problem is None:
                    _log.error("a commit failed: %s", error, exc_info=not isinstance(error, LanescopeError))
                self.problem = str(error)
                self._monitoring.commit_failures.inc()
                while group:
                    group.pop().stored.set_exception(Unavailable(self.problem))
            else:
                seconds = time.perf_counter() - started
                self._monitoring.commit_seconds.observe(seconds)
                gather_seconds = min(2 * seconds, MAX_GATHER_SECONDS)
            # Otherwise the batches would stay in memory until the next request.
            group.clear()

    def _gather(self, gather_seconds: float) -> list[_PendingBatch]:
        """Return the batches for the next commit, or an empty list if the writer must stop.

        A commit costs about the same for few spans as for many, so this waits up to `gather_seconds` for requests that
        are still being decoded.
        """
        group: list[_PendingBatch] = []
        size = 0
        pending = self._queue.get()
        deadline = time.monotonic() + gather_seconds
        with suppress(queue.Empty):
            while pending:
                group.append(pending)
                size += pending.batch.size
                if size >= MAX_COMMIT_BYTES:
                    break
                # The last request in progress is not waited for, so that decoding continues during the commit.
                more_are_coming = len(self._requests_in_progress) > len(group) + 1
                seconds_left = max(0, deadline - time.monotonic())
                pending = self._queue.get(block=more_are_coming, timeout=seconds_left)
        if pending is None:
            # Put the stop signal back, so that the next round sees it after this group is committed.
            self._queue.put(None)
        return group

    def _commit(self, group: list[_PendingBatch]) -> None:
        """Append the batches in one commit, and tell each sender which of its spans were new."""
        spans = pa.concat_tables(pending.batch.spans for pending in group).combine_chunks()
        nodes = pa.concat_tables(pending.batch.nodes for pending in group)
        new_indexes = self._store.append(spans, nodes)
        self.problem = None
        start = 0
        for pending in group:
            end = start + len(pending.batch.events)
            in_batch = new_indexes[bisect_left(new_indexes, start) : bisect_left(new_indexes, end)]
            pending.stored.set_result([index - start for index in in_batch])
            start = end
