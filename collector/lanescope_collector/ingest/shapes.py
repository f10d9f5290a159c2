"""The JSON shapes that traces are saved in: OTLP, Tempo, Jaeger and the Python console exporter."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from lanescope_collector.ingest.spans import (
    READ_EVENTS,
    SPAN_ID_BYTES,
    TRACE_ID_BYTES,
    Attributes,
    Event,
    Malformed,
    Span,
    classify_failure,
    clean,
    read_id,
    read_parent,
    read_time,
)

Json = dict[str, Any]
MAX_VALUE_DEPTH = 32
UNKNOWN_SHAPE = "is not a shape that lanescope reads"
_OTLP_KEYS = ("resourceSpans", "resource_spans", "batches")
_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs", "resourceProfiles", "resource_metrics", "resource_logs"}
_WRONG_TYPE = (AttributeError, KeyError, TypeError, IndexError)
_OTLP_ERROR_CODES = (2, "2", "STATUS_CODE_ERROR")
_MAX_INT64_DIGITS = 19
_NS_PER_MICROSECOND = 1000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Unfinished(Malformed):
    """A span that was printed at its start. It is printed again when it ends."""


def read_document(document: Any) -> Iterator[Span | Malformed]:
    """Yield the spans in a JSON document of any known shape, and a Malformed for whatever cannot be read."""
    try:
        if isinstance(document, list):
            for entry in document:
                if isinstance(entry, list):
                    yield Malformed("arrays are nested")
                else:
                    yield from read_document(entry)
        elif not isinstance(document, dict):
            yield Malformed("expected a JSON object")
        elif any(key in document for key in _OTLP_KEYS):
            yield from read_otlp(document)
        elif isinstance(document.get("trace"), dict) and document["trace"].keys() & _OTLP_KEYS:
            yield from read_otlp(document["trace"])
        elif isinstance(document.get("data"), list):
            for trace in document["data"]:
                yield from _read_jaeger(trace)
        elif "traceID" in document and "spans" in document:
            yield from _read_jaeger(document)
        elif "context" in document and "start_time" in document:
            yield _span_or_problem(_console_span, document, {})
        elif document and not document.keys() & _OTHER_SIGNALS:
            keys = ", ".join(repr(key[:30]) for key in list(document)[:5])
            yield Malformed(
                f"an object with the keys {keys} {UNKNOWN_SHAPE}. "
                "Export OTLP, Jaeger or Tempo JSON, or the Python console exporter's output"
            )
    except _WRONG_TYPE:
        yield Malformed("a list of spans or its resource has the wrong structure")


def _span_or_problem(read: Callable[[Json, Any], Span], record: Json, context: Any) -> Span | Malformed:
    try:
        return read(record, context)
    except Malformed as problem:
        return problem
    except (*_WRONG_TYPE, ValueError, OverflowError):
        return Malformed("a span has a field of the wrong type")


def _first_present(record: Json, *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def read_otlp(document: Json) -> Iterator[Span | Malformed]:
    for group in _first_present(document, *_OTLP_KEYS) or ():
        resource = _otlp_attributes((group.get("resource") or {}).get("attributes"))
        for scope in _first_present(group, "scopeSpans", "scope_spans", "instrumentationLibrarySpans") or ():
            for span in scope.get("spans") or ():
                yield _span_or_problem(_otlp_span, span, resource)


def _otlp_span(span: Json, resource: Attributes) -> Span:
    get = span.get
    status = get("status") or {}
    return Span(
        trace_id=read_id(get("traceId") or get("trace_id"), TRACE_ID_BYTES, "trace id"),
        span_id=read_id(get("spanId") or get("span_id"), SPAN_ID_BYTES, "span id"),
        parent_span_id=read_parent(get("parentSpanId") or get("parent_span_id")),
        name=clean(str(get("name", ""))),
        start_ns=read_time(get("startTimeUnixNano") or get("start_time_unix_nano")),
        end_ns=read_time(get("endTimeUnixNano") or get("end_time_unix_nano")),
        attributes=_otlp_attributes(get("attributes")),
        resource=resource,
        failed=status.get("code") in _OTLP_ERROR_CODES,
        trace_state=str(get("traceState") or get("trace_state") or ""),
        dropped_attributes=int(get("droppedAttributesCount") or get("dropped_attributes_count") or 0),
        exception=classify_failure(
            status.get("message"),
            (
                _otlp_attributes(event.get("attributes"))
                for event in get("events") or ()
                if _is_exception(event)
            ),
        ),
        events=[
            Event(event["name"], _otlp_attributes(event.get("attributes"))) for event in _read_events(span)
        ],
    )


def _read_events(span: Json) -> list[Json]:
    return [
        event
        for event in span.get("events") or ()
        if isinstance(event, dict) and event.get("name") in READ_EVENTS
    ]


def _is_exception(event: Any) -> bool:
    return isinstance(event, dict) and event.get("name") == "exception"


def _otlp_attributes(pairs: Any, depth: int = 0) -> Attributes:
    return {pair.get("key"): _otlp_value(pair.get("value"), depth) for pair in pairs or ()}


def _otlp_value(value: Any, depth: int) -> Any:
    for kind, inner in (value or {}).items():
        if kind in ("stringValue", "string_value"):
            return clean(inner)
        if kind in ("intValue", "int_value", "boolValue", "bool_value", "doubleValue", "double_value"):
            # OTLP's JSON writes 64-bit integers as text.
            if isinstance(inner, str) and inner.isdecimal() and len(inner) <= _MAX_INT64_DIGITS:
                return int(inner)
            return clean(inner)
        if kind in ("arrayValue", "array_value") and depth < MAX_VALUE_DEPTH:
            return [_otlp_value(item, depth + 1) for item in inner.get("values") or ()]
        if kind in ("kvlistValue", "kvlist_value") and depth < MAX_VALUE_DEPTH:
            return _otlp_attributes(inner.get("values"), depth + 1)
    return None


def _read_jaeger(trace: Json) -> Iterator[Span | Malformed]:
    processes = {key: _jaeger_process(process) for key, process in (trace.get("processes") or {}).items()}
    for span in trace["spans"]:
        yield _span_or_problem(_jaeger_span, span, processes)


def _jaeger_process(process: Json) -> Attributes:
    return {**_jaeger_tags(process), "service.name": clean(process.get("serviceName"))}


def _jaeger_tags(record: Json, key: str = "tags") -> Attributes:
    return {tag["key"]: clean(tag.get("value")) for tag in record.get(key) or ()}


def _jaeger_span(span: Json, processes: dict[str, Attributes]) -> Span:
    tags = _jaeger_tags(span)
    logs = [_jaeger_tags(log, "fields") for log in span.get("logs") or ()]
    start = read_time(span.get("startTime"), _NS_PER_MICROSECOND)
    parents = [
        link.get("spanID") for link in span.get("references") or () if link.get("refType") == "CHILD_OF"
    ]
    return Span(
        trace_id=read_id(span.get("traceID"), TRACE_ID_BYTES, "trace id"),
        span_id=read_id(span.get("spanID"), SPAN_ID_BYTES, "span id"),
        parent_span_id=read_parent(parents[0] if parents else span.get("parentSpanID")),
        name=clean(str(span.get("operationName", ""))),
        start_ns=start,
        end_ns=start + read_time(span.get("duration"), _NS_PER_MICROSECOND),
        attributes=tags,
        resource=processes.get(span.get("processID", "")) or _jaeger_process(span.get("process") or {}),
        failed=tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR",
        trace_state=str(tags.get("w3c.tracestate", "")),
        dropped_attributes=int(tags.get("otel.dropped_attributes_count") or 0),
        exception=classify_failure(tags.get("otel.status_description"), logs),
        events=[Event(fields["event"], fields) for fields in logs if fields.get("event") in READ_EVENTS],
    )


def _console_span(span: Json, _: object) -> Span:
    if not span.get("end_time"):
        raise Unfinished("a span has not ended")
    status = span.get("status") or {}
    resource: Any = span.get("resource") or {}
    return Span(
        trace_id=read_id(span["context"].get("trace_id"), TRACE_ID_BYTES, "trace id"),
        span_id=read_id(span["context"].get("span_id"), SPAN_ID_BYTES, "span id"),
        parent_span_id=read_parent(span.get("parent_id")),
        name=clean(str(span.get("name", ""))),
        start_ns=_iso_time_ns(span["start_time"]),
        end_ns=_iso_time_ns(span["end_time"]),
        attributes={key: clean(value) for key, value in (span.get("attributes") or {}).items()},
        resource={key: clean(value) for key, value in resource.get("attributes", resource).items()},
        failed=status.get("status_code") == "ERROR",
        trace_state=str(span["context"].get("trace_state") or ""),
        exception=classify_failure(
            status.get("description"),
            (event.get("attributes") or {} for event in span.get("events") or () if _is_exception(event)),
        ),
        events=[Event(event["name"], dict(event.get("attributes") or {})) for event in _read_events(span)],
    )


def _iso_time_ns(text: str) -> int:
    time = datetime.fromisoformat(text)
    if time.tzinfo is None:
        time = time.replace(tzinfo=UTC)
    microseconds = (time - _EPOCH) // timedelta(microseconds=1)
    return microseconds * _NS_PER_MICROSECOND
