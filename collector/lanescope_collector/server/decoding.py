"""Turns a request's body into batches that are ready to commit. A batch can be sent from another process."""

import json
from collections.abc import Iterable, Iterator

import pyarrow as pa
from msgspec import Struct

from lanescope.telemetry.records import Record
from lanescope_collector.ingest import protobuf, shapes
from lanescope_collector.ingest.columns import nodes_of, to_arrow
from lanescope_collector.ingest.compression import TooLarge
from lanescope_collector.ingest.rows import BATCH_LOAD, Row, RowMaker
from lanescope_collector.ingest.spans import Malformed, Span
from lanescope_collector.store.schema import NODES, SPANS

MAX_JSON_PARTS = 2_500_000  # Objects and arrays. Values count for a third each.
_BYTES_PER_EVENT = 1000  # This is an estimate.
# A span's record, its duration in seconds and its trace id. It is a plain tuple, because one is made for each span.
Event = tuple[Record, float, str]


class SpanBatch(Struct):
    """Decoded spans that are committed together. `events` has one entry for each row of `spans`."""

    spans: pa.Table
    nodes: pa.Table
    events: list[Event | None]  # For each span, what the metrics count.
    rejected: int
    problem: str  # Why the first rejected span was rejected.
    is_last: bool

    @property
    def size(self) -> int:
        """Return the approximate size in bytes."""
        table_bytes = int(self.spans.get_total_buffer_size() + self.nodes.get_total_buffer_size())
        return table_bytes + _BYTES_PER_EVENT * len(self.events)


def decode(body: bytes, is_json: bool, maker: RowMaker) -> Iterator[SpanBatch]:
    """Yield a request body's spans in batches, or raise Malformed.

    A small body can expand into many rows, so there may be several batches. There is always at least one.
    """
    rows: list[Row] = []
    load = 0
    problems: list[str] = []
    spans = _read_json(body) if is_json else protobuf.read_request(body)
    for found in spans:
        row = found if isinstance(found, Malformed) else maker.make(found)
        if isinstance(row, Malformed):
            problems.append(str(row))
            continue
        rows.append(row)
        rows.extend(row.passes)
        load += row.load
        if load >= BATCH_LOAD:
            yield _batch(rows, problems, is_last=False)
            rows = []
            load = 0
            problems = []
    yield _batch(rows, problems, is_last=True)


def _batch(rows: list[Row], problems: list[str], *, is_last: bool) -> SpanBatch:
    events: list[Event | None] = []
    for row in rows:
        # Other instrumentations can report one call several times, so their calls are counted after deriving.
        if row.record and row.kind not in ("model_call", "other"):
            events.append((row.record, row.duration_ns / 1e9, row.trace_id))
        else:
            events.append(None)
    return SpanBatch(
        spans=to_arrow(rows) if rows else SPANS.empty_table(),
        nodes=nodes_of(rows) if rows else NODES.empty_table(),
        events=events,
        rejected=len(problems),
        problem=problems[0] if problems else "",
        is_last=is_last,
    )


def _read_json(body: bytes) -> Iterable[Span | Malformed]:
    # Parsed JSON takes far more memory than its text, so its size is estimated before it is parsed.
    parts = body.count(b"{") + body.count(b"[") + body.count(b",") // 3
    if parts > MAX_JSON_PARTS:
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
