"""Finds the range of time that new spans can change, and resolves the calls in a range from the spans."""

from datetime import timedelta

import pyarrow as pa
from msgspec import Struct

from lanescope_collector.derived.queries import render
from lanescope_collector.store import schema
from lanescope_collector.store.reader import REACH_MS, Reader
from lanescope_collector.store.table import from_ms

CLOCK_SKEW_MS = 5_000  # Between the spans of one call.
# The columns of the spans that tell of a call.
_SPAN_COLUMNS = [
    *(name for name in schema.RESOLVED.names if name in schema.SPANS.names),
    *("kind", "span_id", "parent_span_id", "revision"),
]


class TimeRange(Struct, frozen=True):
    """A range of time that includes both its ends."""

    first_ms: int
    last_ms: int
    stands_alone: bool = False  # No span before it has anything to do with its calls.


def changed_range(reader: Reader, new_from_ms: int, last_ms: int) -> TimeRange:
    """Return the range up to `last_ms` that begins with the earliest call that new spans may belong to."""
    running_ns = (new_from_ms - CLOCK_SKEW_MS) * 10**6
    near = (new_from_ms - REACH_MS, new_from_ms + REACH_MS)
    (row,) = reader.rows(render("reach", near, new_from=from_ms(new_from_ms), running_ns=running_ns))
    if not row["is_linked"]:
        return TimeRange(new_from_ms, last_ms, stands_alone=True)
    if row["first_ns"] is None:
        return TimeRange(new_from_ms, last_ms)
    return TimeRange(row["first_ns"] // 10**6, last_ms)


def resolve_calls(reader: Reader, during: TimeRange) -> pa.Table:
    """Return a row for each real call in the range, in the order that they were sent."""
    ends = (during.first_ms, during.last_ms)
    nearby = render("nearby", ends, _SPAN_COLUMNS)
    if during.stands_alone:
        nearby.margin_before = timedelta(0)
    reader.table(nearby)
    return reader.table(render("resolved", ends, schema.RESOLVED.names)).cast(schema.RESOLVED)
