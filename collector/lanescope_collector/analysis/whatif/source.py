"""Streams recorded requests in time order, a window at a time, so that memory does not grow with the store."""

from collections.abc import Iterator
from datetime import timedelta

import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from lanescope.vocabulary import LANES
from lanescope_collector.analysis.queries import Scope, Sql, conditions, render
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms

WINDOW_REQUESTS = 5_000
_CALL_DELAY = timedelta(seconds=10)
_TOTALS = Sql(
    f", selected_tokens, {', '.join(f'{lane}_starved' for lane in LANES)}, "
    f"{' + '.join(f'{lane}_stranded_tokens' for lane in LANES)} AS stranded_by_lanes"
)


class Slice(Struct, frozen=True):
    first_ms: int
    last_ms: int
    requests: int
    replayable: int


def slices(reader: Reader, scope: Scope) -> list[Slice]:
    """The scope's requests, counted in up to 5,000 equal stretches of time."""
    (whole,) = reader.rows(render("request_counts", scope, bucket=Sql("start_ns - start_ns"))) or [
        {"first_ns": 0, "last_ns": 0}
    ]
    width = ((whole["last_ns"] - whole["first_ns"]) // 10**6 // 5000 + 1) * 10**6
    rows = reader.rows(render("request_counts", scope, bucket=Sql(f"start_ns - start_ns % {width}")))
    return [
        Slice(row["first_ns"] // 10**6, row["last_ns"] // 10**6, row["requests"], row["replayable"])
        for row in rows
    ]


def newest(traffic: Traffic, requests: int) -> list[Slice]:
    """Like `latest`, without counting the older traffic first."""
    for scope in traffic.widening():
        parts = slices(traffic.reader, scope)
        if sum(part.replayable for part in parts) >= requests:
            break
    return latest(parts, requests)


def latest(parts: list[Slice], requests: int) -> list[Slice]:
    count = 0
    for index in reversed(range(len(parts))):
        if (count := count + parts[index].replayable) >= requests:
            return parts[index:]
    return parts


def windows(reader: Reader, scope: Scope, parts: list[Slice]) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Tables of recorded.sql and replay_calls.sql."""
    start, count = 0, 0
    for index, part in enumerate(parts):
        count += part.replayable
        if count and (count >= WINDOW_REQUESTS or index == len(parts) - 1):
            first, last = from_ms(parts[start].first_ms), from_ms(part.last_ms + 1)
            condition = Sql(
                conditions(replace(scope, since=first, until=last))["requests"] + " AND policy IS NOT NULL"
            )
            calls = reader.table(render("replay_calls", first=first, last=last + _CALL_DELAY))
            pending: list[pa.RecordBatch] = []
            for batch in reader.batches(
                render("recorded", condition=condition, more=_TOTALS, first=first, last=last), WINDOW_REQUESTS
            ):
                pending.append(batch)
                if sum(map(len, pending)) >= 2 * WINDOW_REQUESTS:  # A burst can put very many in one slice.
                    yield pa.Table.from_batches(pending), calls
                    pending = []
            if pending:
                yield pa.Table.from_batches(pending), calls
            start, count = index + 1, 0
