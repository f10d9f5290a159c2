"""Chooses the traffic to replay, in whole conversations, and reads it a part at a time."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from lanescope.models.rules import Models
from lanescope.vocabulary import LANES
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.recorded import read_recorded
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.analysis.whatif.engine import Engine, ReplayRequest
from lanescope_collector.analysis.whatif.from_candidates import Targets
from lanescope_collector.analysis.whatif.tally import ReplaySettings
from lanescope_collector.calls.record import STORED_COLUMNS, StoredCall, read_calls
from lanescope_collector.store.reader import REACH
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import literal, many

# The most that is read at a time. Only a conversation with more than BATCH_BYTES of candidates is split.
BATCH_REQUESTS = 20_000
BATCH_ALLOCATIONS = 5_000
BATCH_BYTES = 64 * 2**20
HELD_CANDIDATES = 60_000
TIME_SLOTS = 20_000
WARM_UP = timedelta(days=1)  # No cache lasts longer.
_TOTALS = Sql(
    f", {', '.join(f'{lane}_starved' for lane in LANES)}, "
    f"{' + '.join(f'{lane}_stranded_tokens' for lane in LANES)} AS stranded_by_lanes"
)


class ReplayUnit(Struct, frozen=True):
    """What is replayed whole or not at all: a conversation, or a stretch of time's requests that have none."""

    name: str  # A digest, so the order of names is a random one that never changes.
    service: str
    conversation: str | None
    requests: int
    replayable: int
    allocations: int  # Those of the replayable that are known by their candidates.
    replayable_usd: float
    other_usd: float
    first_ns: int
    last_ns: int


class ReplayBatch(Struct, frozen=True):
    """Stored rows, in a form that another process can be sent."""

    calls: pa.Table
    allocations: pa.Table | None
    members: dict[
        str, str | None
    ]  # The keys of the calls in the scope, each with the allocation that it is replayed from.
    without_call: frozenset[str]
    targets: Targets

    def requests(self, store: Store, models: Models) -> Iterator[ReplayRequest]:
        """In time order. Candidates are decoded as they are reached."""
        by_allocation: dict[str, list[StoredCall]] = {}
        by_items = []
        for call in read_calls(self.calls, models):
            if allocation_id := self.members.get(call.key):
                by_allocation.setdefault(allocation_id, []).append(call)
            elif call.prompt_node is not None:
                by_items.append(call)
        nodes = store.nodes.load(call.prompt_node or 0 for call in by_items) if by_items else {}
        waiting = []
        for call in by_items:
            call.tip = nodes.get(call.prompt_node or 0)
            if call.tip:
                waiting.append(ReplayRequest(call, counted=call.key in self.members))
        waiting.reverse()
        for part in self.allocations.to_batches(100) if self.allocations else ():
            for recorded in (each for each in read_recorded(part) if each.policy):
                while waiting and waiting[-1].call and waiting[-1].call.start_ns < recorded.facts["start_ns"]:
                    yield waiting.pop()
                if recorded.facts["allocation_id"] in self.without_call:
                    yield ReplayRequest(None, recorded)
                for call in by_allocation.get(recorded.facts["allocation_id"], ()):
                    yield ReplayRequest(call, recorded)
        yield from reversed(waiting)


class Source:
    """The requests in a scope, but for those under the live releases that are `left_out`."""

    def __init__(
        self,
        traffic: Traffic,
        *,
        conversation: str | None = None,
        left_out: Sequence[tuple[str, str]] = (),
        by_time: bool = False,
    ) -> None:
        """`left_out` has services and their releases. `by_time` makes a unit of each stretch of time instead."""
        self.traffic = traffic
        first, last = traffic.extent
        others = [
            f"service = {literal(service)} AND policy_release = {literal(name)}" for service, name in left_out
        ]
        self._values = {
            "slot_ns": ((last - first) // TIME_SLOTS // 10**6 + 1) * 10**6,
            "by_time": by_time,
            "included": Sql(f"NOT coalesce(NOT shadow AND ({' OR '.join(others) or 'FALSE'}), FALSE)"),
            "condition": Sql(f"conversation = {literal(conversation)}" if conversation else "TRUE"),
        }
        found = [ReplayUnit(**row) for row in traffic.reader.rows(self._query("replay_units", traffic.scope))]
        self.requests = sum(unit.requests for unit in found)
        self.uncovered_usd = sum(unit.other_usd for unit in found)
        self.units = [unit for unit in found if unit.replayable]  # In the order that they began.

    def batches(self, units: Sequence[ReplayUnit]) -> Iterator[ReplayBatch]:
        start = requests = allocations = 0
        for end, unit in enumerate(units, 1):
            requests += unit.replayable
            allocations += unit.allocations
            if requests >= BATCH_REQUESTS or allocations >= BATCH_ALLOCATIONS or end == len(units):
                yield from self._read(units[start:end])
                start = end
                requests = 0
                allocations = 0

    def held(self, units: Sequence[ReplayUnit], terms: ReplaySettings, most_allocations: int) -> Engine:
        """To be replayed many times. Of the allocations it keeps the latest, and fewer if they are large."""
        store = self.traffic.reader.store
        requests: list[ReplayRequest] = []
        sizes: dict[
            int, int
        ] = {}  # The candidates of each allocation that is kept, by its place in `requests`.
        candidates = 0
        targets = Targets()
        for batch in self.batches(units):
            targets |= batch.targets
            for request in batch.requests(store, terms.models):
                if request.recorded:
                    sizes[len(requests)] = len(request.recorded.candidates)
                    candidates += len(request.recorded.candidates)
                requests.append(request)
                while len(sizes) > most_allocations or (candidates > HELD_CANDIDATES and len(sizes) > 1):
                    oldest = next(iter(sizes))
                    candidates -= sizes.pop(oldest)
                    requests[oldest] = ReplayRequest(None)
        return Engine([each for each in requests if each.call or each.recorded], targets, terms)

    def _query(self, name: str, scope: Scope, **values: object) -> str:
        requests = Sql(render("replay_requests", scope, **self._values))
        return render(name, scope, requests_query=requests, **values)

    def _read(self, units: Sequence[ReplayUnit]) -> Iterator[ReplayBatch]:
        reader = self.traffic.reader
        scope = self.traffic.scope
        first = from_ns(min(unit.first_ns for unit in units))
        last = from_ns(max(unit.last_ns for unit in units))
        names = Sql(many(unit.name for unit in units))
        # An allocation and its call must be seen together, or each would pass for a request.
        near = replace(
            scope,
            since=max(filter(None, (first - REACH, scope.since))),
            until=min(filter(None, (last + REACH, scope.until))),
        )
        rows = reader.rows(self._query("replay_members", near, units=names))
        members = {row["call_key"]: row["allocation_id"] for row in rows if row["call_key"]}
        without_call = frozenset(row["allocation_id"] for row in rows if not row["call_key"])
        calls = reader.table(
            render(
                "replay_calls",
                columns=Sql(", ".join(STORED_COLUMNS)),
                keys=Sql(many(members)),
                units=names,
                first=first - WARM_UP,
                last=last,
            )
        )
        if not (ids := {row["allocation_id"] for row in rows} - {None}):
            yield ReplayBatch(calls, None, members, without_call, {})
            return
        services = sorted({unit.service for unit in units})
        found = reader.rows(render("replay_targets", since=first, until=last, services=services))
        targets = {(row["conversation"], row["tool_call_id"]): row["target"] for row in found}
        wanted = Sql(f"time BETWEEN {literal(first)} AND {literal(last)} AND allocation_id IN {many(ids)}")
        query = render("recorded", condition=wanted, more=_TOTALS, first=first, last=last)
        pending: list[pa.RecordBatch] = []
        for part in reader.batches(query, 200):
            if sum(each.nbytes for each in pending) > BATCH_BYTES:
                earlier = _sent_before(calls, members, pending, part["start_ns"][0].as_py())
                yield ReplayBatch(
                    calls.filter(earlier), pa.Table.from_batches(pending), members, without_call, targets
                )
                calls = calls.filter(pc.invert(earlier))
                pending = []
            pending.append(part)
        yield ReplayBatch(calls, pa.Table.from_batches(pending), members, without_call, targets)


def _sent_before(
    calls: pa.Table, members: dict[str, str | None], allocations: Iterable[pa.RecordBatch], end_ns: int
) -> pa.Array:
    """For each call, whether it goes with these allocations, and not with later ones."""
    ids = {name for part in allocations for name in part["allocation_id"].to_pylist()}
    keys = pc.binary_join_element_wise(calls["trace_id"], calls["call_id"], "").to_pylist()
    starts = zip(keys, calls["start_ns"].to_pylist(), strict=True)
    return pa.array(
        [members[name] in ids if members.get(name) else at < end_ns for name, at in starts], pa.bool_()
    )


def last_active(units: Iterable[ReplayUnit], requests: int) -> list[ReplayUnit]:
    """Those that ended last, up to about that many requests."""
    return _enough(sorted(units, key=lambda unit: -unit.last_ns), requests)


def at_random(units: Iterable[ReplayUnit], requests: int) -> list[ReplayUnit]:
    """About that many requests. Every reader of the same traffic draws the same ones."""
    return _enough(sorted(units, key=lambda unit: unit.name), requests)


def _enough(units: Iterable[ReplayUnit], requests: int) -> list[ReplayUnit]:
    kept = []
    for unit in units:
        kept.append(unit)
        if (requests := requests - unit.replayable) <= 0:
            break
    return sorted(kept, key=lambda unit: (unit.first_ns, unit.name))
