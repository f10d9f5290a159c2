"""Chooses the traffic to replay, in whole conversations, and reads it a part at a time."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from lanescope.models.rules import Models
from lanescope.vocabulary import LANES
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.recorded import RecordedAllocation, read_recorded
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.analysis.whatif.engine import Engine, ReplayRequest
from lanescope_collector.analysis.whatif.from_candidates import Targets
from lanescope_collector.analysis.whatif.tally import ReplaySettings
from lanescope_collector.calls.record import STORED_COLUMNS, StoredCall, read_calls
from lanescope_collector.store.reader import MAX_SPAN_DISTANCE
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import id_set, literal

# The most that is read at a time. Only a conversation with more than BATCH_BYTES of candidates is split.
BATCH_REQUESTS = 20_000
BATCH_ALLOCATIONS = 5_000
BATCH_BYTES = 64 * 2**20
# The most candidates that are held in memory to be replayed many times.
HELD_CANDIDATES = 60_000
# Requests that have no conversation are grouped into at most this many stretches of time.
TIME_SLOTS = 20_000
# Calls are read from this long before a batch, to warm the cache. No cache lasts longer.
WARM_UP = timedelta(days=1)
_NS_PER_MS = 10**6
_STARVED_COLUMNS = ", ".join(f"{lane}_starved" for lane in LANES)
_STRANDED_SUM = " + ".join(f"{lane}_stranded_tokens" for lane in LANES)
_LANE_COLUMNS = Sql(f", {_STARVED_COLUMNS}, {_STRANDED_SUM} AS stranded_by_lanes")


class ServiceRelease(Struct, frozen=True):
    """One policy release of one service."""

    service: str
    name: str


class ReplayUnit(Struct, frozen=True):
    """Requests that are replayed all or not at all: a conversation, or those without one in a stretch of time."""

    name: str  # A digest, so the order of names is a random one that never changes.
    service: str
    conversation: str | None
    requests: int
    replayable: int  # The requests that have a record of their candidates or items.
    allocations: int  # The replayable requests that are known by their candidates.
    replayable_usd: float
    other_usd: float
    first_ns: int
    last_ns: int


class ReplayBatch(Struct, frozen=True):
    """Stored rows, in a form that can be sent to another process."""

    calls: pa.Table
    allocations: pa.Table | None
    # For the key of each call in the scope: the id of the allocation that it is replayed from, if any.
    members: dict[str, str | None]
    # The ids of the allocations that made no call.
    without_call: frozenset[str]
    targets: Targets

    def requests(self, store: Store, models: Models) -> Iterator[ReplayRequest]:
        """Yield the batch's requests in time order, merging those known by candidates with those known by items."""
        by_allocation: dict[str, list[StoredCall]] = {}
        by_items = []
        for call in read_calls(self.calls, models):
            if allocation_id := self.members.get(call.key):
                by_allocation.setdefault(allocation_id, []).append(call)
            elif call.prompt_node is not None:
                by_items.append(call)
        waiting = deque(_with_items(by_items, store))
        for recorded in self._read_allocations():
            allocation_id = recorded.facts["allocation_id"]
            while waiting and waiting[0].start_ns < recorded.facts["start_ns"]:
                yield self._item_request(waiting.popleft())
            if allocation_id in self.without_call:
                yield ReplayRequest(call=None, recorded=recorded)
            for call in by_allocation.get(allocation_id, ()):
                yield ReplayRequest(call, recorded)
        for call in waiting:
            yield self._item_request(call)

    def _item_request(self, call: StoredCall) -> ReplayRequest:
        return ReplayRequest(call, counted=call.key in self.members)

    def _read_allocations(self) -> Iterator[RecordedAllocation]:
        """Yield the allocations whose policy is known. They are decoded as they are reached, to save memory."""
        if not self.allocations:
            return
        for part in self.allocations.to_batches(100):
            for recorded in read_recorded(part):
                if recorded.policy:
                    yield recorded


def _with_items(calls: list[StoredCall], store: Store) -> list[StoredCall]:
    """Load each call's items into its `tip`, and return the calls whose items the store has."""
    if not calls:
        return []
    nodes = store.nodes.load(call.prompt_node or 0 for call in calls)
    for call in calls:
        call.tip = nodes.get(call.prompt_node or 0)
    return [call for call in calls if call.tip]


class Source:
    """The requests in a scope, grouped into units. `units` holds the replayable ones, in the order that they began."""

    def __init__(
        self,
        traffic: Traffic,
        *,
        conversation: str | None = None,
        left_out: Sequence[ServiceRelease] = (),
        by_time: bool = False,
    ) -> None:
        """Live requests under the `left_out` releases are skipped. `by_time` groups by time, not by conversation."""
        self.traffic = traffic
        first_ns, last_ns = traffic.extent
        slot_ms = (last_ns - first_ns) // TIME_SLOTS // _NS_PER_MS + 1
        release_conditions = [
            f"service = {literal(release.service)} AND policy_release = {literal(release.name)}"
            for release in left_out
        ]
        is_left_out = " OR ".join(release_conditions) or "FALSE"
        self._query_values = {
            "slot_ns": slot_ms * _NS_PER_MS,
            "by_time": by_time,
            "included": Sql(f"NOT coalesce(NOT shadow AND ({is_left_out}), FALSE)"),
            "condition": Sql(f"conversation = {literal(conversation)}" if conversation else "TRUE"),
        }
        rows = traffic.reader.rows(self._query("replay_units", traffic.scope))
        all_units = [ReplayUnit(**row) for row in rows]
        self.requests = sum(unit.requests for unit in all_units)
        self.uncovered_usd = sum(unit.other_usd for unit in all_units)
        self.units = [unit for unit in all_units if unit.replayable]

    def batches(self, units: Sequence[ReplayUnit]) -> Iterator[ReplayBatch]:
        """Read `units` from the store, in batches that are small enough to hold in memory."""
        start = 0
        requests = 0
        allocations = 0
        for end, unit in enumerate(units, 1):
            requests += unit.replayable
            allocations += unit.allocations
            is_full = requests >= BATCH_REQUESTS or allocations >= BATCH_ALLOCATIONS
            if is_full or end == len(units):
                yield from self._read(units[start:end])
                start = end
                requests = 0
                allocations = 0

    def held(self, units: Sequence[ReplayUnit], terms: ReplaySettings, most_allocations: int) -> Engine:
        """Return an engine that holds `units` in memory, so that they can be replayed many times.

        It keeps only the latest `most_allocations` allocations, and fewer if they are large.
        """
        store = self.traffic.reader.store
        # Both are keyed by the request's number, and have the oldest first.
        requests: dict[int, ReplayRequest] = {}
        allocation_sizes: dict[int, int] = {}
        numbers = count()
        candidates = 0
        targets = Targets()
        for batch in self.batches(units):
            targets |= batch.targets
            for request in batch.requests(store, terms.models):
                number = next(numbers)
                requests[number] = request
                if request.recorded:
                    allocation_sizes[number] = len(request.recorded.candidates)
                    candidates += allocation_sizes[number]
                while _holds_too_much(len(allocation_sizes), candidates, most_allocations):
                    oldest = next(iter(allocation_sizes))
                    candidates -= allocation_sizes.pop(oldest)
                    del requests[oldest]
        return Engine(list(requests.values()), targets, terms)

    def _query(self, name: str, scope: Scope, **values: object) -> str:
        requests = Sql(render("replay_requests", scope, **self._query_values))
        return render(name, scope, requests_query=requests, **values)

    def _read(self, units: Sequence[ReplayUnit]) -> Iterator[ReplayBatch]:
        """Yield `units` as one batch, or as several if their candidates are larger than BATCH_BYTES."""
        reader = self.traffic.reader
        first = from_ns(min(unit.first_ns for unit in units))
        last = from_ns(max(unit.last_ns for unit in units))
        names = Sql(id_set(unit.name for unit in units))
        rows = reader.rows(self._query("replay_members", self._scope_around(first, last), units=names))
        members = {row["call_key"]: row["allocation_id"] for row in rows if row["call_key"]}
        without_call = frozenset(row["allocation_id"] for row in rows if not row["call_key"])
        calls_query = render(
            "replay_calls",
            columns=Sql(", ".join(STORED_COLUMNS)),
            keys=Sql(id_set(members)),
            units=names,
            first=first - WARM_UP,
            last=last,
        )
        calls = reader.table(calls_query)
        batch = ReplayBatch(
            calls=calls, allocations=None, members=members, without_call=without_call, targets={}
        )
        allocation_ids = {row["allocation_id"] for row in rows} - {None}
        if not allocation_ids:
            yield batch
            return

        services = sorted({unit.service for unit in units})
        target_rows = reader.rows(render("replay_targets", since=first, until=last, services=services))
        targets = {(row["conversation"], row["tool_call_id"]): row["target"] for row in target_rows}
        batch = replace(batch, targets=targets)
        condition = Sql(
            f"time BETWEEN {literal(first)} AND {literal(last)} AND allocation_id IN {id_set(allocation_ids)}"
        )
        query = render("recorded", condition=condition, more=_LANE_COLUMNS, first=first, last=last)
        pending: list[pa.RecordBatch] = []
        for part in reader.batches(query, 200):
            if sum(held.nbytes for held in pending) > BATCH_BYTES:
                is_earlier = _sent_before(calls, members, pending, end_ns=part["start_ns"][0].as_py())
                yield replace(
                    batch, calls=calls.filter(is_earlier), allocations=pa.Table.from_batches(pending)
                )
                calls = calls.filter(pc.invert(is_earlier))
                pending = []
            pending.append(part)
        yield replace(batch, calls=calls, allocations=pa.Table.from_batches(pending))

    def _scope_around(self, first: datetime, last: datetime) -> Scope:
        """Return the part of the scope that is near this range.

        The margin lets an allocation and its call be seen together. Apart, each would pass for a request.
        """
        scope = self.traffic.scope
        since = first - MAX_SPAN_DISTANCE
        until = last + MAX_SPAN_DISTANCE
        if scope.since:
            since = max(since, scope.since)
        if scope.until:
            until = min(until, scope.until)
        return replace(scope, since=since, until=until)


def _holds_too_much(allocations: int, candidates: int, max_allocations: int) -> bool:
    if allocations > max_allocations:
        return True
    # One allocation is kept, however large it is.
    return candidates > HELD_CANDIDATES and allocations > 1


def _sent_before(
    calls: pa.Table, members: dict[str, str | None], allocations: Iterable[pa.RecordBatch], end_ns: int
) -> pa.Array:
    """Return, for each call, whether it belongs with these allocations and not with later ones."""
    allocation_ids = set()
    for part in allocations:
        allocation_ids.update(part["allocation_id"].to_pylist())
    keys = pc.binary_join_element_wise(calls["trace_id"], calls["call_id"], "").to_pylist()
    belongs = []
    for key, start_ns in zip(keys, calls["start_ns"].to_pylist(), strict=True):
        if allocation_id := members.get(key):
            belongs.append(allocation_id in allocation_ids)
        else:
            belongs.append(start_ns < end_ns)
    return pa.array(belongs, pa.bool_())


def last_active(units: Iterable[ReplayUnit], requests: int) -> list[ReplayUnit]:
    """Return the units that ended last, up to about that many requests."""
    return _take(sorted(units, key=lambda unit: -unit.last_ns), requests)


def at_random(units: Iterable[ReplayUnit], requests: int) -> list[ReplayUnit]:
    """Return random units with about that many requests. Every reader of the same traffic draws the same ones."""
    return _take(sorted(units, key=lambda unit: unit.name), requests)


def _take(units: Iterable[ReplayUnit], requests: int) -> list[ReplayUnit]:
    """Take units until they hold that many requests, and return them in the order that they began."""
    taken = []
    total = 0
    for unit in units:
        taken.append(unit)
        total += unit.replayable
        if total >= requests:
            break
    return sorted(taken, key=lambda unit: (unit.first_ns, unit.name))
