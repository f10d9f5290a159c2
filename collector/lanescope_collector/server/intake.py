"""What both protocols do with a request: decode it, wait for its commit, and say what was rejected."""

import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from lanescope.telemetry.emitter import guard
from lanescope_collector.ingest.compression import decompress
from lanescope_collector.ingest.rows import RowMaker, Settings
from lanescope_collector.server.decoders import Decoders
from lanescope_collector.server.decoding import SpanBatch, decode
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.server.writer import SpanWriter, Unavailable
from lanescope_collector.store.store import Store

MAX_QUEUED_BYTES = 128 * 2**20
HELPED_FROM_BYTES = 128 * 2**10  # A smaller body takes longer to hand over than to decode.
RETRY_SECONDS = 1  # Exporters give up after 10 s, and drop a batch that is told to wait longer.


class Intake:
    def __init__(self, store: Store, monitoring: Monitoring, settings: Settings) -> None:
        self.writer = SpanWriter(store, monitoring)
        self._monitoring = monitoring
        self._maker = RowMaker(settings)
        self._helpers = Decoders(settings)
        self._queued_bytes = 0
        self._lock = threading.Lock()
        # Decoding holds the interpreter anyway. Done in turn, it needs less memory.
        self._decoding = threading.Lock()

    def reserve(self, size: int) -> None:
        """Count bytes held in memory against the limit. A negative size gives them back."""
        with self._lock:
            if size > 0 and self._queued_bytes + size > MAX_QUEUED_BYTES:
                raise Unavailable("the collector has 128 MiB queued")
            self._queued_bytes += size
            self._monitoring.queued_bytes.set(self._queued_bytes)

    def export(self, body: bytes, *, is_json: bool, encoding: str = "identity") -> ExportTraceServiceResponse:
        """Returns after the commit. Raises Malformed or Unavailable."""
        response = ExportTraceServiceResponse()
        with ExitStack() as held, self.writer.expecting():
            held.enter_context(self._holding(own := len(body)))
            if encoding != "identity":
                with self._decoding:
                    body = decompress(body, encoding)
                    held.enter_context(self._holding(len(body)))
                own += len(body)
            crowded = len(body) >= HELPED_FROM_BYTES and self._queued_bytes > own
            helped = self._helpers.decode(body, is_json) if crowded else None
            for batch in helped or held.enter_context(closing(self._decode_here(body, is_json))):
                with self._holding(min(batch.size, max(0, MAX_QUEUED_BYTES - own))):
                    stored = self.writer.commit(batch)
                with guard:
                    self._monitoring.committed(batch, stored)
                if batch.rejected:
                    response.partial_success.rejected_spans += batch.rejected
                    response.partial_success.error_message = (
                        response.partial_success.error_message or batch.problem
                    )
        return response

    def _decode_here(self, body: bytes, is_json: bool) -> Generator[SpanBatch, None, None]:
        with self._decoding:
            for batch in decode(body, is_json, self._maker):
                if not batch.is_last:
                    yield batch
        yield batch  # Others may decode while this one is committed.

    def close(self) -> None:
        self.writer.close()
        self._helpers.close()

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        self.reserve(size)
        try:
            yield
        finally:
            self.reserve(-size)
