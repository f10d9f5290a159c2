"""What both protocols do with a request: decode it, wait for its commit, and say what was rejected."""

import json
import logging
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from lanescope.errors import LanescopeError
from lanescope.telemetry.emitter import guard
from lanescope_collector.ingest import protobuf, shapes
from lanescope_collector.ingest.compression import TooLarge, decompress
from lanescope_collector.ingest.rows import BATCH_LOAD, LOAD_BYTES, Row, RowMaker, Settings, store_rows
from lanescope_collector.ingest.spans import Malformed, Span
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.store.store import Store

MAX_QUEUED_BYTES = 128 * 2**20
MAX_JSON_PARTS = 2_500_000  # Objects and arrays. Values count for a third each.
RETRY_SECONDS = 1  # Exporters give up after 10 s, and drop a batch that is told to wait longer.
_log = logging.getLogger("lanescope")


class Unavailable(Exception):
    """Nothing was acknowledged. The sender should retry, and a span that did land is not stored twice."""


class Intake:
    def __init__(self, store: Store, monitoring: Monitoring, settings: Settings) -> None:
        self._store, self._monitoring, self._maker = store, monitoring, RowMaker(settings)
        self._waiting: queue.SimpleQueue[tuple[list[Row], Future[None], int] | None] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._lock = threading.Lock()
        self._decoding = (
            threading.Lock()
        )  # Decoding holds the interpreter anyway; in turn, it needs less memory.
        self.problem: str | None = None  # Why the last commit failed.
        self._writer = threading.Thread(target=self._write, name="writer", daemon=True)
        self._writer.start()

    def reserve(self, size: int) -> None:
        """Count bytes held in memory against the limit. A negative size gives them back."""
        with self._lock:
            if size > 0 and self._queued_bytes + size > MAX_QUEUED_BYTES:
                raise Unavailable("the collector has 128 MiB queued")
            self._queued_bytes += size
            self._monitoring.queued_bytes.set(self._queued_bytes)

    def is_busy(self) -> bool:
        return self._queued_bytes > 0

    def export(self, body: bytes, *, is_json: bool, encoding: str = "identity") -> ExportTraceServiceResponse:
        """Returns after the commit. Raises Malformed or Unavailable."""
        rejected, problem = 0, ""
        with ExitStack() as held:
            held.enter_context(self._holding(len(body)))
            with self._decoding:
                if encoding != "identity":
                    body = decompress(body, encoding)
                    held.enter_context(self._holding(len(body)))
                rows, load = list[Row](), 0
                for found in _read_json(body) if is_json else protobuf.read_request(body):
                    row = found if isinstance(found, Malformed) else self._maker.make(found)
                    if isinstance(row, Malformed):
                        rejected, problem = rejected + 1, problem or str(row)
                        continue
                    rows.append(row)
                    if (load := load + row.load) >= BATCH_LOAD:  # A small body can become a great deal.
                        self._store_and_wait(rows, load)
                        rows, load = [], 0
                held.enter_context(
                    self._holding(min(load * LOAD_BYTES, max(0, MAX_QUEUED_BYTES - 2 * len(body))))
                )
            if rows:
                self._store_and_wait(rows, load)
        response = ExportTraceServiceResponse()
        if rejected:
            self._monitoring.spans.labels("rejected").inc(rejected)
            response.partial_success.rejected_spans = rejected
            response.partial_success.error_message = problem
        return response

    def _store_and_wait(self, rows: list[Row], load: int) -> None:
        self._waiting.put((rows, done := Future[None](), load))
        done.result()

    def close(self) -> None:
        self._waiting.put(None)
        self._writer.join()

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        self.reserve(size)
        try:
            yield
        finally:
            self.reserve(-size)

    def _write(self) -> None:
        """Whatever arrived during one commit goes into the next together."""
        while first := self._waiting.get():
            rows, waiters, load = list(first[0]), [first[1]], first[2]
            while load < 2 * BATCH_LOAD and not self._waiting.empty():
                if (more := self._waiting.get()) is None:
                    self._waiting.put(None)
                    break
                rows += more[0]
                load += more[2]
                waiters.append(more[1])
            committed = self._commit(rows)
            for waiter in waiters:
                if committed:
                    waiter.set_result(None)
                else:
                    waiter.set_exception(Unavailable(self.problem))
            del first, rows  # Or they would be held until the next request.

    def _commit(self, rows: list[Row]) -> bool:
        started = time.perf_counter()
        try:
            stored = store_rows(self._store, rows)
        except Exception as error:
            if self.problem is None:
                _log.error("a commit failed: %s", error, exc_info=not isinstance(error, LanescopeError))
            self.problem = str(error)
            self._monitoring.commit_failures.inc()
            return False
        self.problem = None
        with guard:
            self._monitoring.committed(stored, len(rows), time.perf_counter() - started)
        return True


def _read_json(body: bytes) -> Iterable[Span | Malformed]:
    if body.count(b"{") + body.count(b"[") + body.count(b",") // 3 > MAX_JSON_PARTS:
        raise TooLarge("has too many parts")
    try:
        document = json.loads(body)
        if document and not document.keys() & {"resourceSpans", "resource_spans"}:
            raise Malformed("the body has no resourceSpans")
        return list(shapes.read_otlp(document))
    except Malformed:
        raise
    except (ValueError, RecursionError, AttributeError, TypeError):
        raise Malformed("this is not an OTLP trace request in JSON, or is nested too deeply") from None
