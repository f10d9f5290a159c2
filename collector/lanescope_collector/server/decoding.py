"""Turns a request's body into batches that are ready to commit. A batch can be sent from another process."""

import json
from collections.abc import Iterable, Iterator

import pyarrow as pa
from msgspec import Struct

from lanescope.telemetry.records import Record
from lanescope_collector.ingest import protobuf, shapes
from lanescope_collector.ingest.compression import TooLarge
from lanescope_collector.ingest.rows import BATCH_LOAD, Row, RowMaker, nodes_of, to_arrow
from lanescope_collector.ingest.spans import Malformed, Span
from lanescope_collector.store.schema import NODES, SPANS

MAX_JSON_PARTS = 2_500_000  # Objects and arrays. Values count for a third each.
Event = tuple[Record, float, str]  # With its seconds and its trace id.


class SpanBatch(Struct):
    spans: pa.Table
    nodes: pa.Table
    events: list[Event | None]  # For each span, what the metrics count.
    rejected: int
    problem: str  # With the first span that was rejected.
    is_last: bool

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        return int(self.spans.get_total_buffer_size() + self.nodes.get_total_buffer_size()) + 1000 * len(
            self.events
        )


def decode(body: bytes, is_json: bool, maker: RowMaker) -> Iterator[SpanBatch]:
    """Raises Malformed. A small body can become a great deal, and then gives several batches."""
    rows = list[Row]()
    load = 0
    problems = list[str]()
    for found in _read_json(body) if is_json else protobuf.read_request(body):
        row = found if isinstance(found, Malformed) else maker.make(found)
        if isinstance(row, Malformed):
            problems.append(str(row))
            continue
        rows.append(row)
        if (load := load + row.load) >= BATCH_LOAD:
            yield _batch(rows, problems, is_last=False)
            rows = []
            load = 0
            problems = []
    yield _batch(rows, problems, is_last=True)


def _batch(rows: list[Row], problems: list[str], *, is_last: bool) -> SpanBatch:
    spans, nodes = (to_arrow(rows), nodes_of(rows)) if rows else (SPANS.empty_table(), NODES.empty_table())
    # Other instrumentations repeat each other, and are counted in `calls` once that is settled.
    events = [
        (row.record, row.duration_ns / 1e9, row.trace_id)
        if row.record and row.kind not in ("model_call", "other")
        else None
        for row in rows
    ]
    return SpanBatch(spans, nodes, events, len(problems), problems[0] if problems else "", is_last)


def _read_json(body: bytes) -> Iterable[Span | Malformed]:
    if body.count(b"{") + body.count(b"[") + body.count(b",") // 3 > MAX_JSON_PARTS:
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
