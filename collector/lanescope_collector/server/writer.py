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
MAX_PATIENCE_SECONDS = 0.2
_log = logging.getLogger("lanescope")


class Unavailable(Exception):
    """Nothing was acknowledged. The sender should retry, and a span that did land is not stored twice."""


class _Waiting(Struct):
    batch: SpanBatch
    stored: Future[list[int]] = field(default_factory=Future)


class SpanWriter:
    def __init__(self, store: Store, monitoring: Monitoring) -> None:
        self._store = store
        self._monitoring = monitoring
        self._waiting: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        self._expected: set[object] = set()
        self.problem: str | None = None  # Why the last commit failed.
        self._thread = threading.Thread(target=self._write, name="writer", daemon=True)
        self._thread.start()

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """For as long as a request is under way."""
        self._expected.add(request := object())
        try:
            yield
        finally:
            self._expected.remove(request)

    def commit(self, batch: SpanBatch) -> list[int]:
        """Returns the indexes of the spans that were new, once they are durable. Raises Unavailable."""
        if not batch.events:
            return []
        self._waiting.put(waiting := _Waiting(batch))
        return waiting.stored.result()

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _write(self) -> None:
        patience = 0.0
        while group := self._gather(patience):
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
                self._monitoring.commit_seconds.observe(seconds := time.perf_counter() - started)
                patience = min(2 * seconds, MAX_PATIENCE_SECONDS)
            group.clear()  # Or they would be held until the next request.

    def _gather(self, patience: float) -> list[_Waiting]:
        """A commit costs much the same for few spans as for many, so it waits a little for requests being decoded."""
        group = list[_Waiting]()
        size = 0
        waiting = self._waiting.get()
        deadline = time.monotonic() + patience
        with suppress(queue.Empty):
            while waiting:
                group.append(waiting)
                if (size := size + waiting.batch.size) >= MAX_COMMIT_BYTES:
                    break
                coming = len(self._expected) > len(group) + 1  # One is left out, to keep the decoders busy.
                waiting = self._waiting.get(coming, max(0, deadline - time.monotonic()))
        if waiting is None:
            self._waiting.put(None)
        return group

    def _commit(self, group: list[_Waiting]) -> None:
        spans = pa.concat_tables(each.batch.spans for each in group).combine_chunks()
        new = self._store.append(spans, pa.concat_tables(each.batch.nodes for each in group))
        self.problem = None
        start = 0
        for each in group:
            end = start + len(each.batch.events)
            each.stored.set_result(
                [index - start for index in new[bisect_left(new, start) : bisect_left(new, end)]]
            )
            start = end
