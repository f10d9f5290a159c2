"""Sends spans from a background thread. It limits its memory, survives a fork, and does not delay exit for long.

The SDK's own processor batches by count alone, and a few hundred of an agent's spans are too large for one request.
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
# At exit, the sender gives up once no batch has been delivered for this long, or after `MAX_EXIT_SECONDS` in all.
PATIENCE_SECONDS = 1.5
MAX_EXIT_SECONDS = 30
_EXIT_POLL_MILLISECONDS = 50
# A span's size is estimated as this plus the length of its text attributes.
_SPAN_OVERHEAD_BYTES = 1000
_log = logging.getLogger("lanescope")


def otlp_exporter(endpoint: str, token: str | None) -> SpanExporter:
    """Return an OTLP/HTTP exporter. The endpoint may be given with or without `/v1/traces`."""
    base_url = endpoint.rstrip("/").removesuffix("/v1/traces")
    return OTLPSpanExporter(
        base_url + "/v1/traces",
        headers={"Authorization": f"Bearer {token}"} if token else None,
        compression=Compression.Gzip,
    )


class _SpanQueue:
    """The spans that wait to be sent, oldest first. `size` is always the sum of their estimated bytes."""

    def __init__(self) -> None:
        self._spans_with_sizes: deque[tuple[ReadableSpan, int]] = deque()
        self.size = 0

    def add(self, span: ReadableSpan, size: int) -> None:
        self._spans_with_sizes.append((span, size))
        self.size += size

    def has_full_batch(self) -> bool:
        return self.size >= BATCH_BYTES or len(self._spans_with_sizes) >= BATCH_SPANS

    def take_batch(self) -> list[ReadableSpan]:
        """Remove and return the oldest spans that fit in one batch. An oversized span is a batch by itself."""
        batch: list[ReadableSpan] = []
        batch_size = 0
        while self._spans_with_sizes and len(batch) < BATCH_SPANS:
            span, size = self._spans_with_sizes[0]
            if batch and batch_size + size > BATCH_BYTES:
                break
            self._spans_with_sizes.popleft()
            batch.append(span)
            batch_size += size
        self.size -= batch_size
        return batch


class Sender(SpanProcessor):
    """A span processor that exports in batches, at least every `delay` seconds.

    `_queued_count` counts the spans ever queued, and `_done_count` those whose export has ended, in success or not. A
    flush is complete when the second reaches `_flush_target`. These and the queue change only under `_changed`.
    """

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
        # A fork hook cannot be removed, so it must not keep the sender alive.
        weak_start = weakref.WeakMethod(self._start)

        def restart_in_child() -> None:
            start = weak_start()
            if start is not None:
                start()

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=restart_in_child)

    def _start(self) -> None:
        """Start with an empty queue and a new thread. After a fork, the parent sends what was already queued."""
        self._queue = _SpanQueue()
        self._changed = threading.Condition()
        self._queued_count = 0
        self._done_count = 0
        self._flush_target = 0
        self._delivered_at = 0.0
        self._warned_of_full_queue = False
        if not self._stopped:
            threading.Thread(target=self._run, name="lanescope-sender", daemon=True).start()

    def on_end(self, span: ReadableSpan) -> None:
        if self._stopped or not span.context.trace_flags.sampled:
            return
        attributes = span.attributes or {}
        text_bytes = sum([len(value) for value in attributes.values() if isinstance(value, str)])
        size = _SPAN_OVERHEAD_BYTES + text_bytes
        with self._changed:
            if self._queue.size + size <= QUEUE_BYTES:
                self._queue.add(span, size)
                self._queued_count += 1
                if self._queue.has_full_batch():
                    self._changed.notify_all()
            elif not self._warned_of_full_queue:
                self._warned_of_full_queue = True
                _log.warning("256 MiB of spans are waiting for the collector, so new ones are dropped")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        with self._changed:
            target = self._queued_count
            self._flush_target = target
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._done_count >= target, timeout_millis / 1000)

    def shutdown(self) -> None:
        """Send what is queued for as long as the collector keeps accepting it, and then stop the thread."""
        started = time.monotonic()
        while not self._stopped and not self.force_flush(_EXIT_POLL_MILLISECONDS):
            now = time.monotonic()
            last_progress = max(started, self._delivered_at)
            if now - last_progress > self._patience or now - started > MAX_EXIT_SECONDS:
                unsent = self._queued_count - self._done_count
                _log.warning("the collector is not answering, so %d spans may be lost", unsent)
                break
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        # Without this, an instrumented HTTP client would trace each export.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        exporter = None
        while not self._stopped:
            with self._changed:
                self._changed.wait_for(self._should_wake, self._delay)
                batch = self._queue.take_batch()
            if not batch:
                continue
            try:
                if exporter is None:
                    exporter = self._connect()
                if exporter.export(batch) == SpanExportResult.SUCCESS:
                    self._delivered_at = time.monotonic()
            except Exception as error:
                _log.warning("%d spans could not be sent: %s", len(batch), type(error).__name__)
            with self._changed:
                self._done_count += len(batch)
                self._changed.notify_all()

    def _should_wake(self) -> bool:
        is_flushing = self._flush_target > self._done_count
        return self._stopped or is_flushing or self._queue.has_full_batch()
