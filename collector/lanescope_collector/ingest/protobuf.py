"""OTLP in protobuf."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lanescope_collector.ingest.compression import TooLarge
from lanescope_collector.ingest.spans import Attributes, Malformed, Span, checked_id, failure

MAX_SPANS = 200_000
MAX_PARTS = 6_000_000


def read_request(body: bytes) -> Iterator[Span | Malformed]:
    """Raises Malformed for a body that cannot be read, and yields it for one bad span."""
    # Each nested message begins with one of these bytes, and takes up to a hundred times its size once parsed.
    if len(body) > MAX_PARTS and 3 * body.count(b"\x12") + sum(map(body.count, b"\n\x1aJZj")) > MAX_PARTS:
        raise TooLarge("has too many parts")
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError:
        raise Malformed("this is not an OTLP trace request in protobuf, or is nested over 100 deep") from None
    if sum(len(scope.spans) for group in request.resource_spans for scope in group.scope_spans) > MAX_SPANS:
        raise TooLarge(f"has over {MAX_SPANS:,} spans")
    for group in request.resource_spans:
        resource = _attributes(group.resource.attributes)
        for scope in group.scope_spans:
            for span in scope.spans:
                try:
                    yield Span(
                        checked_id(span.trace_id, 16, "trace id"),
                        checked_id(span.span_id, 8, "span id"),
                        parent.hex() if len(parent := span.parent_span_id) == 8 and any(parent) else None,
                        span.name,
                        span.start_time_unix_nano,
                        span.end_time_unix_nano,
                        _attributes(span.attributes),
                        resource,
                        span.status.code == 2,
                        span.trace_state,
                        span.dropped_attributes_count,
                        _failure(span) if span.status.code == 2 or span.events else None,
                    )
                except Malformed as problem:
                    yield problem


def _failure(span: Any) -> str | None:
    exceptions = (_attributes(event.attributes) for event in span.events if event.name == "exception")
    return failure(span.status.message, exceptions)


def _attributes(pairs: Any) -> Attributes:
    attributes = {}
    for pair in pairs[:]:  # A slice is quicker than the iterator.
        value = pair.value
        # Most values are a non-zero number or a non-empty string, and asking for the kind costs as much again.
        attributes[pair.key] = value.string_value or value.int_value or _value(value)
    return attributes


def _value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "kvlist_value":
        return _attributes(value.kvlist_value.values)
    if kind == "array_value":
        return [item.int_value or item.string_value or _value(item) for item in value.array_value.values[:]]
    return (
        getattr(value, kind) if kind in ("string_value", "int_value", "bool_value", "double_value") else None
    )
