"""Reads spans from OTLP in protobuf."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lanescope_collector.ingest.compression import TooLarge
from lanescope_collector.ingest.spans import (
    READ_EVENTS,
    SPAN_ID_BYTES,
    TRACE_ID_BYTES,
    Attributes,
    Event,
    Malformed,
    Span,
    checked_id,
    classify_failure,
)

MAX_SPANS = 200_000
MAX_PARTS = 6_000_000
_STATUS_ERROR = 2
# Each nested message begins with one of these tags. Field 2 holds the spans and the attributes' values.
_FIELD_2_TAG = b"\x12"
_FIELD_2_WEIGHT = 3
_OTHER_MESSAGE_TAGS = b"\n\x1aJZj"


def read_request(body: bytes) -> Iterator[Span | Malformed]:
    """Yield a request's spans, with a Malformed in place of a bad one. Raise Malformed for an unreadable body."""
    if _has_too_many_parts(body):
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
                # This runs for every span, so Span takes its fields by position, which is quicker.
                parent = span.parent_span_id
                has_parent = len(parent) == SPAN_ID_BYTES and any(parent)
                parent_span_id = parent.hex() if has_parent else None
                failed = span.status.code == _STATUS_ERROR
                exception = _failure(span) if failed or span.events else None
                try:
                    yield Span(
                        checked_id(span.trace_id, TRACE_ID_BYTES, "trace id"),
                        checked_id(span.span_id, SPAN_ID_BYTES, "span id"),
                        parent_span_id,
                        span.name,
                        span.start_time_unix_nano,
                        span.end_time_unix_nano,
                        _attributes(span.attributes),
                        resource,
                        failed,
                        span.trace_state,
                        span.dropped_attributes_count,
                        exception,
                        _events(span) if span.events else (),
                    )
                except Malformed as problem:
                    yield problem


def _has_too_many_parts(body: bytes) -> bool:
    """Estimate the nested messages without parsing, since each takes up to a hundred times its size once parsed."""
    if len(body) <= MAX_PARTS:
        return False
    parts = _FIELD_2_WEIGHT * body.count(_FIELD_2_TAG)
    parts += sum(body.count(tag) for tag in _OTHER_MESSAGE_TAGS)
    return parts > MAX_PARTS


def _failure(span: Any) -> str | None:
    exceptions = (_attributes(event.attributes) for event in span.events if event.name == "exception")
    return classify_failure(span.status.message, exceptions)


def _events(span: Any) -> list[Event]:
    return [
        Event(event.name, _attributes(event.attributes)) for event in span.events if event.name in READ_EVENTS
    ]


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
    if kind in ("string_value", "int_value", "bool_value", "double_value"):
        return getattr(value, kind)
    return None
