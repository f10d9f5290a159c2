"""Sends spans from a background thread, on the host's terms: bounded in memory, safe across a fork, and quick to exit.

The SDK's own batching goes by count, and a few hundred of an agent's spans are more than any collector takes at once.
"""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from opentelemetry import context
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

BATCH_BYTES = 3 * 2**20
BATCH_SPANS = 512
QUEUE_BYTES = 256 * 2**20
DELAY_SECONDS = 1.0
PATIENCE_SECONDS = 1.5  # At exit, it waits for as long as batches go out at least this often,
MOST_EXIT_SECONDS = 30  # up to this.
_SPAN_BYTES = 1000
_log = logging.getLogger("lanescope")


def otlp(endpoint: str, token: str | None) -> SpanExporter:
    return OTLPSpanExporter(
        endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces",
        headers={"Authorization": f"Bearer {token}"} if token else None,
        compression=Compression.Gzip,
    )


class Sender(SpanProcessor):
    def __init__(
        self,
        connect: Callable[[], SpanExporter],
        patience: float = PATIENCE_SECONDS,
        delay: float = DELAY_SECONDS,
    ) -> None:
        self._connect = connect
        self._patience = patience
        self._delay = delay
        self._stopped = False
        self._start()
        again = weakref.WeakMethod(self._start)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: (start := again()) and start())

    def _start(self) -> None:
        """A child leaves what was queued to its parent, and has a connection of its own."""
        self._waiting: deque[tuple[ReadableSpan, int]] = deque()
        self._changed = threading.Condition()
        self._bytes = self._queued = self._done = self._hurry = 0
        self._sent_at = 0.0
        self._warned = False
        if not self._stopped:
            threading.Thread(target=self._run, name="lanescope-sender", daemon=True).start()

    def on_end(self, span: ReadableSpan) -> None:
        if self._stopped or not span.context.trace_flags.sampled:
            return
        size = _SPAN_BYTES + sum(
            [len(value) for value in (span.attributes or {}).values() if isinstance(value, str)]
        )
        with self._changed:
            if self._bytes + size <= QUEUE_BYTES:
                self._waiting.append((span, size))
                self._bytes += size
                self._queued += 1
                if self._bytes >= BATCH_BYTES or len(self._waiting) == BATCH_SPANS:
                    self._changed.notify_all()
            elif not self._warned:
                self._warned = True
                _log.warning("256 MiB of spans are waiting for the collector, so new ones are dropped")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        with self._changed:
            wanted = self._hurry = self._queued
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._done >= wanted, timeout_millis / 1000)

    def shutdown(self) -> None:
        started = time.monotonic()
        while not self._stopped and not self.force_flush(50):
            now = time.monotonic()
            if now - max(started, self._sent_at) > self._patience or now - started > MOST_EXIT_SECONDS:
                _log.warning(
                    "the collector is not answering, so %d spans may be lost", self._queued - self._done
                )
                break
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        context.attach(
            context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True)
        )  # Or each export would be traced.
        exporter = None
        while not self._stopped:
            if not (batch := self._next_batch()):
                continue
            try:
                exporter = exporter or self._connect()
                if exporter.export(batch) == SpanExportResult.SUCCESS:
                    self._sent_at = time.monotonic()
            except Exception as error:
                _log.warning("%d spans could not be sent: %s", len(batch), type(error).__name__)
            with self._changed:
                self._done += len(batch)
                self._changed.notify_all()

    def _next_batch(self) -> list[ReadableSpan]:
        def is_due() -> bool:
            return (
                self._stopped
                or self._hurry > self._done
                or self._bytes >= BATCH_BYTES
                or len(self._waiting) >= BATCH_SPANS
            )

        batch = list[ReadableSpan]()
        size = 0
        with self._changed:
            self._changed.wait_for(is_due, self._delay)
            while (
                self._waiting
                and len(batch) < BATCH_SPANS
                and (not batch or size + self._waiting[0][1] <= BATCH_BYTES)
            ):
                span, more = self._waiting.popleft()
                batch.append(span)
                size += more
            self._bytes -= size
        return batch
