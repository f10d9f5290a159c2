"""Sends records to spans and metrics. A failure in either is logged, and never reaches the application."""

import logging
import time
from types import TracebackType
from typing import Any

import msgspec
from opentelemetry import trace
from prometheus_client import REGISTRY, CollectorRegistry

from lanescope.telemetry.metrics import Metrics
from lanescope.telemetry.records import PREFIX, SCHEMA_VERSION, Record, printable

_log = logging.getLogger("lanescope")
_LOG_INTERVAL_SECONDS = 60


class _Guard:
    """A context manager that suppresses exceptions, and logs at most one a minute."""

    _logged_at = float("-inf")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        if time.monotonic() - self._logged_at > _LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            _log.warning("lanescope could not record telemetry; the request is unaffected", exc_info=error)
        return True


guard = _Guard()


class Emitter:
    """Turns each record into a span and into updates of the metrics. None of its methods raises."""

    def __init__(
        self, tracer_provider: trace.TracerProvider | None, registry: CollectorRegistry | None
    ) -> None:
        self._tracer = trace.get_tracer("lanescope", tracer_provider=tracer_provider)
        self.metrics: Metrics | None = None
        with guard:
            self.metrics = Metrics.of(REGISTRY if registry is None else registry)

    def start(
        self, kind: type[Record], after: trace.Span | None = None, start_ns: int | None = None
    ) -> trace.Span:
        """Start a span under the application's current one or, if there is none, under `after`."""
        with guard:
            parent = None
            if after is not None and not trace.get_current_span().get_span_context().is_valid:
                parent = trace.set_span_in_context(after)
            return self._tracer.start_span(kind.span_name, parent, start_time=start_ns)
        # This line is reached only if the guard suppressed an error.
        return trace.INVALID_SPAN

    def finish(
        self, span: trace.Span, record: Record, seconds: float = 0.0, end_ns: int | None = None
    ) -> None:
        """End the span with the record as its attributes, and update the metrics. `seconds` is how long the work took."""
        trace_id = None
        with guard:
            if span.is_recording():
                trace_id = f"{span.get_span_context().trace_id:032x}"
                span.set_attributes(span_attributes(record))
                if error := getattr(record, "error", None):
                    span.set_status(trace.StatusCode.ERROR, error)
            span.end(end_ns)
        with guard:
            if self.metrics:
                self.metrics.observe(record, seconds, trace_id)

    def emit(self, record: Record, after: trace.Span | None = None) -> None:
        """Record an event that has no duration."""
        self.finish(self.start(type(record), after), record)


def span_attributes(record: Record) -> dict[str, Any]:
    attributes = {PREFIX + "schema_version": SCHEMA_VERSION, **msgspec.to_builtins(record)}
    for key, value in attributes.items():
        if type(value) is str and not value.isascii():
            attributes[key] = printable(value)
    return attributes


def span_id(span: trace.Span) -> str | None:
    """Return the span's id in hex, or None if tracing is off."""
    context = span.get_span_context()
    return f"{context.span_id:016x}" if context.is_valid else None
