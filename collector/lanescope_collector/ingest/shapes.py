"""The JSON shapes that traces are saved in: OTLP, Tempo, Jaeger and the Python console exporter."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from lanescope_collector.ingest.spans import (
    Attributes,
    Malformed,
    Span,
    clean,
    failure,
    read_id,
    read_parent,
    read_time,
)

Json = dict[str, Any]
MAX_VALUE_DEPTH = 32
_OTLP_KEYS = ("resourceSpans", "resource_spans", "batches")
_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs", "resourceProfiles", "resource_metrics", "resource_logs"}
_WRONG_TYPE = (AttributeError, KeyError, TypeError, IndexError)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Unfinished(Malformed):
    """A span that was printed at its start. It is printed again when it ends."""


def read_document(document: Any) -> Iterator[Span | Malformed]:
    """Yields a Malformed in place of whatever cannot be read."""
    try:
        if isinstance(document, list):
            for entry in document:
                yield from (
                    [Malformed("arrays are nested")] if isinstance(entry, list) else read_document(entry)
                )
        elif not isinstance(document, dict):
            yield Malformed("expected a JSON object")
        elif any(key in document for key in _OTLP_KEYS):
            yield from read_otlp(document)
        elif isinstance(document.get("trace"), dict):
            yield from read_otlp(document["trace"])
        elif isinstance(document.get("data"), list):
            for trace in document["data"]:
                yield from _jaeger(trace)
        elif "traceID" in document and "spans" in document:
            yield from _jaeger(document)
        elif "context" in document and "start_time" in document:
            yield _attempt(_console_span, document, {})
        elif document and not document.keys() & _OTHER_SIGNALS:
            keys = ", ".join(repr(key[:30]) for key in list(document)[:5])
            yield Malformed(
                f"an object with the keys {keys} is not a shape that lanescope reads. "
                "Export OTLP, Jaeger or Tempo JSON, or the Python console exporter's output"
            )
    except _WRONG_TYPE:
        yield Malformed("a list of spans or its resource has the wrong structure")


def _attempt(read: Callable[[Json, Any], Span], record: Json, context: Any) -> Span | Malformed:
    try:
        return read(record, context)
    except Malformed as problem:
        return problem
    except (*_WRONG_TYPE, ValueError, OverflowError):
        return Malformed("a span has a field of the wrong type")


def _either(record: Json, *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def read_otlp(document: Json) -> Iterator[Span | Malformed]:
    for group in _either(document, *_OTLP_KEYS) or ():
        resource = _otlp_attributes((group.get("resource") or {}).get("attributes"))
        for scope in _either(group, "scopeSpans", "scope_spans", "instrumentationLibrarySpans") or ():
            for span in scope.get("spans") or ():
                yield _attempt(_otlp_span, span, resource)


def _otlp_span(span: Json, resource: Attributes) -> Span:
    get = span.get
    return Span(
        read_id(get("traceId") or get("trace_id"), 16, "trace id"),
        read_id(get("spanId") or get("span_id"), 8, "span id"),
        read_parent(get("parentSpanId") or get("parent_span_id")),
        clean(str(get("name", ""))),
        read_time(get("startTimeUnixNano") or get("start_time_unix_nano")),
        read_time(get("endTimeUnixNano") or get("end_time_unix_nano")),
        _otlp_attributes(get("attributes")),
        resource,
        (get("status") or {}).get("code") in (2, "2", "STATUS_CODE_ERROR"),
        str(get("traceState") or get("trace_state") or ""),
        int(get("droppedAttributesCount") or get("dropped_attributes_count") or 0),
        failure(
            (get("status") or {}).get("message"),
            (_otlp_attributes(each.get("attributes")) for each in get("events") or () if _is_exception(each)),
        ),
    )


def _is_exception(event: Any) -> bool:
    return isinstance(event, dict) and event.get("name") == "exception"


def _otlp_attributes(pairs: Any, depth: int = 0) -> Attributes:
    return {pair.get("key"): _otlp_value(pair.get("value"), depth) for pair in pairs or ()}


def _otlp_value(value: Any, depth: int) -> Any:
    for kind, inner in (value or {}).items():
        if kind in ("stringValue", "string_value"):
            return clean(inner)
        if kind in ("intValue", "int_value", "boolValue", "bool_value", "doubleValue", "double_value"):
            return (
                int(inner)
                if isinstance(inner, str) and inner.isdecimal() and len(inner) < 20
                else clean(inner)
            )
        if kind in ("arrayValue", "array_value") and depth < MAX_VALUE_DEPTH:
            return [_otlp_value(item, depth + 1) for item in inner.get("values") or ()]
        if kind in ("kvlistValue", "kvlist_value") and depth < MAX_VALUE_DEPTH:
            return _otlp_attributes(inner.get("values"), depth + 1)
    return None


def _jaeger(trace: Json) -> Iterator[Span | Malformed]:
    processes = {key: _jaeger_process(process) for key, process in (trace.get("processes") or {}).items()}
    for span in trace["spans"]:
        yield _attempt(_jaeger_span, span, processes)


def _jaeger_process(process: Json) -> Attributes:
    return {**_jaeger_tags(process), "service.name": clean(process.get("serviceName"))}


def _jaeger_tags(record: Json, key: str = "tags") -> Attributes:
    return {tag["key"]: clean(tag.get("value")) for tag in record.get(key) or ()}


def _jaeger_span(span: Json, processes: dict[str, Attributes]) -> Span:
    tags = _jaeger_tags(span)
    start = read_time(span.get("startTime"), 1000)
    parents = [
        link.get("spanID") for link in span.get("references") or () if link.get("refType") == "CHILD_OF"
    ]
    return Span(
        read_id(span.get("traceID"), 16, "trace id"),
        read_id(span.get("spanID"), 8, "span id"),
        read_parent(parents[0] if parents else span.get("parentSpanID")),
        clean(str(span.get("operationName", ""))),
        start,
        start + read_time(span.get("duration"), 1000),
        tags,
        processes.get(span.get("processID", "")) or _jaeger_process(span.get("process") or {}),
        tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        str(tags.get("w3c.tracestate", "")),
        int(tags.get("otel.dropped_attributes_count") or 0),
        failure(
            tags.get("otel.status_description"),
            (_jaeger_tags(log, "fields") for log in span.get("logs") or ()),
        ),
    )


def _console_span(span: Json, _: object) -> Span:
    def nanoseconds(text: str) -> int:
        moment = datetime.fromisoformat(text)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000

    if not span.get("end_time"):
        raise Unfinished("a span has not ended")
    resource: Any = span.get("resource") or {}
    return Span(
        read_id(span["context"].get("trace_id"), 16, "trace id"),
        read_id(span["context"].get("span_id"), 8, "span id"),
        read_parent(span.get("parent_id")),
        clean(str(span.get("name", ""))),
        nanoseconds(span["start_time"]),
        nanoseconds(span["end_time"]),
        {key: clean(value) for key, value in (span.get("attributes") or {}).items()},
        {key: clean(value) for key, value in resource.get("attributes", resource).items()},
        (span.get("status") or {}).get("status_code") == "ERROR",
        str(span["context"].get("trace_state") or ""),
        exception=failure(
            (span.get("status") or {}).get("description"),
            (each.get("attributes") or {} for each in span.get("events") or () if _is_exception(each)),
        ),
    )
