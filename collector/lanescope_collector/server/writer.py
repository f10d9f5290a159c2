"""The one thread that commits. Whatever arrives during one commit goes into the next together."""

import logging
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import pyarrow as pa
from msgspec import Struct, field

from lanescope.errors import LanescopeError
from lanescope_collector.server.decoding import SpanBatch
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.store.store import Store

MAX_COMMIT_BYTES = 64 * 2**20
MAX_GATHER_SECONDS = 0.5
_log = logging.getLogger("lanescope")


class Unavailable(Exception):
    """Nothing was acknowledged. The sender should retry, and a span that did land is not stored twice."""


class _PendingBatch(Struct):
    """A batch that awaits its commit, and the future that receives the indexes of its new spans."""

    batch: SpanBatch
    stored: Future[list[int]] = field(default_factory=Future)


class SpanWriter:
    """Commits the batches that wait, in one thread. `_changed` guards them, and the count of requests in progress.

    A batch's sender is answered only after its commit has succeeded or failed.
    """

    def __init__(self, store: Store, monitoring: Monitoring) -> None:
        self._store = store
        self._monitoring = monitoring
        self._changed = threading.Condition()
        self._waiting: deque[_PendingBatch] = deque()
        self._requests_in_progress = 0
        self._is_closing = False
        self.problem: str | None = None  # Why the last commit failed.
        self._thread = threading.Thread(target=self._write, name="writer", daemon=True)
        self._thread.start()

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Mark a request as in progress during the block, so that a commit can wait briefly for its batch."""
        with self._changed:
            self._requests_in_progress += 1
        try:
            yield
        finally:
            with self._changed:
                self._requests_in_progress -= 1
                self._changed.notify()

    def commit(self, batch: SpanBatch) -> list[int]:
        """Return the indexes of the batch's new spans, once they are durable. Raise Unavailable if the commit fails."""
        if not batch.events:
            return []
        pending = _PendingBatch(batch)
        with self._changed:
            if self._is_closing:
                raise Unavailable("the collector is stopping")
            self._waiting.append(pending)
            self._changed.notify()
        return pending.stored.result()

    def close(self) -> None:
        """Commit the batches that wait, and stop."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()

    def _write(self) -> None:
        while group := self._gather():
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
                self._monitoring.commit_seconds.observe(time.perf_counter() - started)
            # Otherwise the batches would stay in memory until the next request.
            group.clear()

    def _gather(self) -> list[_PendingBatch]:
        """Return the batches for the next commit, or an empty list if the writer must stop.

        A file costs about the same to commit, query and merge for few spans as for many. So this waits up to
        MAX_GATHER_SECONDS for requests that are still being decoded.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closing)
            self._changed.wait_for(self._is_group_complete, timeout=MAX_GATHER_SECONDS)
            group = []
            size = 0
            while self._waiting and size < MAX_COMMIT_BYTES:
                pending = self._waiting.popleft()
                group.append(pending)
                size += pending.batch.size
            return group

    def _is_group_complete(self) -> bool:
        batches = [pending.batch for pending in self._waiting]
        # No other request can be decoded while a long one waits between its batches.
        blocks_decoding = any(not batch.is_last for batch in batches)
        is_full = sum(batch.size for batch in batches) >= MAX_COMMIT_BYTES
        return blocks_decoding or is_full or len(batches) >= self._requests_in_progress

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
