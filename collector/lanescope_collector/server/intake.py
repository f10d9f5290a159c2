"""What both protocols do with a request: decode it, wait for its commit, and say what was rejected."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from lanescope.telemetry.emitter import guard
from lanescope_collector.ingest.compression import decompress
from lanescope_collector.ingest.rows import IngestSettings, RowMaker
from lanescope_collector.server.decoders import Decoders
from lanescope_collector.server.decoding import SpanBatch, decode
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.server.writer import SpanWriter, Unavailable
from lanescope_collector.store.store import Store

MAX_QUEUED_BYTES = 128 * 2**20
MIN_HELPER_BYTES = 128 * 2**10  # A smaller body takes longer to hand over than to decode.
RETRY_SECONDS = 1  # Exporters give up after 10 s, and drop a batch that is told to wait longer.


class Intake:
    """Decodes and commits requests. The bytes reserved by all requests in progress never exceed MAX_QUEUED_BYTES."""

    def __init__(self, store: Store, monitoring: Monitoring, settings: IngestSettings) -> None:
        self.writer = SpanWriter(store, monitoring)
        self._monitoring = monitoring
        self._maker = RowMaker(settings)
        self._helpers = Decoders(settings)
        self._queued_bytes = 0
        self._lock = threading.Lock()
        # Decoding holds the GIL anyway, and decoding one request at a time needs less memory.
        self._decoding_lock = threading.Lock()

    def reserve(self, size: int) -> None:
        """Count bytes held in memory against the limit. A negative size gives them back."""
        with self._lock:
            if size > 0 and self._queued_bytes + size > MAX_QUEUED_BYTES:
                raise Unavailable("the collector has 128 MiB queued")
            self._queued_bytes += size
            self._monitoring.queued_bytes.set(self._queued_bytes)

    def export(self, body: bytes, *, is_json: bool, encoding: str = "identity") -> ExportTraceServiceResponse:
        """Store a request's spans, and return the response once they are committed. Raise Malformed or Unavailable."""
        response = ExportTraceServiceResponse()
        with ExitStack() as held, self.writer.expecting():
            request_bytes = len(body)
            held.enter_context(self._reserving(request_bytes))
            if encoding != "identity":
                with self._decoding_lock:
                    body = decompress(body, encoding)
                    held.enter_context(self._reserving(len(body)))
                request_bytes += len(body)

            batches: Iterable[SpanBatch] | None = None
            others_are_queued = self._queued_bytes > request_bytes
            if others_are_queued and len(body) >= MIN_HELPER_BYTES:
                batches = self._helpers.decode(body, is_json)
            if not batches:
                batches = held.enter_context(closing(self._decode_here(body, is_json)))

            # A batch reserves no more than this, or a large request could never succeed, even alone.
            spare_bytes = max(0, MAX_QUEUED_BYTES - request_bytes)
            for batch in batches:
                with self._reserving(min(batch.size, spare_bytes)):
                    stored = self.writer.commit(batch)
                with guard:
                    self._monitoring.committed(batch, stored)
                if batch.rejected:
                    response.partial_success.rejected_spans += batch.rejected
                    if not response.partial_success.error_message:
                        response.partial_success.error_message = batch.problem
        return response

    def _decode_here(self, body: bytes, is_json: bool) -> Generator[SpanBatch, None, None]:
        with self._decoding_lock:
            for batch in decode(body, is_json, self._maker):
                if not batch.is_last:
                    yield batch
        # The last batch is yielded outside the lock, so that other requests can decode while it is committed.
        yield batch

    def close(self) -> None:
        self.writer.close()
        self._helpers.close()

    @contextmanager
    def _reserving(self, size: int) -> Iterator[None]:
        self.reserve(size)
        try:
            yield
        finally:
            self.reserve(-size)
