"""Reads recorded traffic a part at a time, so that memory does not grow with the store."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from lanescope.vocabulary import LANES
from lanescope_collector.analysis.queries import Scope, Sql, conditions, render
from lanescope_collector.analysis.recorded import Recorded, read_recorded
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.analysis.whatif.allocated import Allocations, Targets
from lanescope_collector.analysis.whatif.calls import read_calls
from lanescope_collector.analysis.whatif.observed import Conversations
from lanescope_collector.analysis.whatif.tally import Terms
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms
from lanescope_collector.store.views import literal

WINDOW_REQUESTS, WINDOW_BYTES = 5_000, 64 * 2**20
BATCH_CALLS = 20_000
SAMPLE_CANDIDATES = 60_000
EVERY = Sql("TRUE")
_CALL_DELAY = timedelta(seconds=10)
_TOTALS = Sql(
    f", {', '.join(f'{lane}_starved' for lane in LANES)}, "
    f"{' + '.join(f'{lane}_stranded_tokens' for lane in LANES)} AS stranded_by_lanes"
)


class TimeSlot(Struct, frozen=True):
    """A stretch of time, and the allocations in it."""

    first_ms: int
    last_ms: int
    requests: int
    replayable: int


class Thread(Struct, frozen=True):
    """A conversation that is known by its items. `calls` counts those in the scope."""

    thread: int
    calls: int
    first_ns: int
    last_ns: int


class Window(Struct, frozen=True):
    """Stored allocations and their calls, in a form that another process can be sent."""

    rows: pa.Table
    calls: pa.Table
    targets: Targets

    def requests(self) -> Iterator[Recorded]:
        return (each for batch in self.rows.to_batches(100) for each in read_recorded(batch) if each.policy)


def observed_services(traffic: Traffic) -> list[str]:
    """A service that has allocations with their detail is replayed from those, and any other from its calls' items."""
    requests = traffic.requests
    return sorted(set(traffic.calls["service"]) - set(requests.loc[requests["replayable"] > 0, "service"]))


def time_slots(reader: Reader, scope: Scope, condition: Sql = EVERY) -> list[TimeSlot]:
    """The scope's requests, counted in up to 5,000 equal stretches of time."""
    if not (
        whole := reader.rows(
            render("request_counts", scope, bucket=Sql("start_ns - start_ns"), condition=condition)
        )
    ):
        return []
    width = ((whole[0]["last_ns"] - whole[0]["first_ns"]) // 10**6 // 5000 + 1) * 10**6
    rows = reader.rows(
        render("request_counts", scope, bucket=Sql(f"start_ns - start_ns % {width}"), condition=condition)
    )
    return [
        TimeSlot(row["first_ns"] // 10**6, row["last_ns"] // 10**6, row["requests"], row["replayable"])
        for row in rows
    ]


def newest(traffic: Traffic, requests: int, condition: Sql = EVERY) -> list[TimeSlot]:
    """Like `latest`, without counting the older traffic first."""
    for scope in traffic.widening():
        parts = time_slots(traffic.reader, scope, condition)
        if sum(part.replayable for part in parts) >= requests:
            break
    return latest(parts, requests)


def latest(parts: list[TimeSlot], requests: int) -> list[TimeSlot]:
    count = 0
    for index in reversed(range(len(parts))):
        if (count := count + parts[index].replayable) >= requests:
            return parts[index:]
    return parts


def windows(traffic: Traffic, parts: list[TimeSlot], condition: Sql = EVERY) -> Iterator[Window]:
    reader, start, count = traffic.reader, 0, 0
    for index, part in enumerate(parts):
        count += part.replayable
        if count and (count >= WINDOW_REQUESTS or index == len(parts) - 1):
            first, last = from_ms(parts[start].first_ms), from_ms(part.last_ms + 1)
            in_scope = conditions(replace(traffic.scope, since=first, until=last))["requests"]
            ours = Sql("dialect = 'lanescope'")
            calls = reader.table(
                render(
                    "replay_calls",
                    first=first - _CALL_DELAY,
                    last=last + _CALL_DELAY,
                    condition=ours,
                    counted=EVERY,
                )
            )
            found = reader.rows(
                render(
                    "replay_targets",
                    since=first,
                    until=last,
                    services=sorted(set(traffic.requests["service"])),
                )
            )
            targets = {(row["conversation"], row["tool_call_id"]): row["target"] for row in found}
            wanted = Sql(f"{in_scope} AND {condition} AND policy IS NOT NULL")
            pending: list[pa.RecordBatch] = []
            for batch in reader.batches(
                render("recorded", condition=wanted, more=_TOTALS, first=first, last=last), 200
            ):
                pending.append(batch)
                # A burst can put very many in one slice, and an agent's requests are large.
                if (
                    sum(map(len, pending)) >= 2 * WINDOW_REQUESTS
                    or sum(each.nbytes for each in pending) > WINDOW_BYTES
                ):
                    yield Window(pa.Table.from_batches(pending), calls, targets)
                    pending = []
            if pending:
                yield Window(pa.Table.from_batches(pending), calls, targets)
            start, count = index + 1, 0


def sample(traffic: Traffic, parts: list[TimeSlot], count: int) -> Allocations:
    """The latest `count` requests in `parts`, or fewer if they are large, to be replayed many times."""
    requests, calls, targets, size = list[Recorded](), [], Targets(), 0
    for window in windows(traffic, latest(parts, count)):
        for request in window.requests():
            requests.append(request)
            size += len(request.candidates)
            while len(requests) > count or (size > SAMPLE_CANDIDATES and len(requests) > 1):
                size -= len(requests.pop(0).candidates)
        calls += read_calls(window.calls)
        targets |= window.targets
    return Allocations(requests, calls, targets, Terms(traffic.reader.store.models()))


def threads(traffic: Traffic, services: Sequence[str], condition: Sql = EVERY) -> list[Thread]:
    if not services:
        return []
    query = render(
        "replay_threads",
        replace(traffic.scope, services=tuple(services)),
        services=services,
        condition=condition,
    )
    return [Thread(**row) for row in traffic.reader.rows(query)]


def last_active(found: list[Thread], calls: int) -> list[Thread]:
    """The conversations that ended last, up to about that many calls."""
    kept = []
    for thread in sorted(found, key=lambda thread: -thread.last_ns):
        kept.append(thread)
        if (calls := calls - thread.calls) <= 0:
            break
    return sorted(kept, key=lambda thread: (thread.first_ns, thread.thread))


def batches(found: list[Thread]) -> Iterator[list[Thread]]:
    start, count = 0, 0
    for end, thread in enumerate(found, 1):
        if (count := count + thread.calls) >= BATCH_CALLS or end == len(found):
            yield found[start:end]
            start, count = end, 0


def conversations(traffic: Traffic, found: list[Thread], terms: Terms) -> Conversations:
    first, last = from_ns(min(each.first_ns for each in found)), from_ns(max(each.last_ns for each in found))
    wanted = Sql(f"thread IN ({literal([each.thread for each in found])}) AND prompt_node IS NOT NULL")
    query = render(
        "replay_calls", first=first, last=last, condition=wanted, counted=conditions(traffic.scope)["calls"]
    )
    calls = read_calls(traffic.reader.table(query))
    return Conversations(
        calls, traffic.reader.store.nodes.load(call.prompt_node or 0 for call in calls), terms
    )
