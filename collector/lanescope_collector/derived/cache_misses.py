"""Finds each call's baseline, and gives its row of cache_calls."""

from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from lanescope.models.cost import Counts, Rates, input_cost
from lanescope.models.prices import write_rates
from lanescope.models.rules import Cache, Models
from lanescope.prompts.cache import SECOND, SentPrompt
from lanescope.prompts.items import Item
from lanescope.prompts.misses import Miss, Overlap, diagnose, overlap
from lanescope.prompts.prefixes import Prefixes
from lanescope.prompts.slots import PromptSizes
from lanescope.prompts.tree import upwards
from lanescope_collector.calls.caches import Caches, SizedPrompt, route_of
from lanescope_collector.calls.record import StoredCall
from lanescope_collector.derived.candidates import StoredSelections

# How far back a call can be a baseline. A conversation's own previous call always can.
MEMORY_CALLS = 10_000
MEMORY_MS = 24 * 3_600_000
Row = dict[str, Any]


class _SentCall(Struct):
    """A call that has been through the cache model."""

    call: StoredCall
    sent: SentPrompt
    number: int  # Its position among all the calls that were sent.
    expected_read_tokens: int


class _SharedPrefix(Struct):
    """The number of items at the start of a prompt that an earlier call also began with."""

    items: int
    earlier: _SentCall


class _Route:
    """One service's calls to one model, under one digest key."""

    def __init__(self) -> None:
        self.prefixes = Prefixes[_SentCall]()
        self.latest: _SentCall | None = None
        self.by_thread: dict[int | None, _SentCall] = {}


class OldBaselines:
    """The calls that can be a baseline for their own thread however long ago they were: the last on each route."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, StoredCall] = {}

    def add(self, call: StoredCall) -> None:
        """Calls must be given in the order that they were sent."""
        if call.input_tokens is not None and not call.accumulated:
            # The last call that shows a cache lifetime is kept too, since later ones inherit that.
            shows_lifetime = bool(call.cache_write_tokens or call.caching.seconds or call.caching.breakpoints)
            self.calls[call.thread, route_of(call), shows_lifetime] = call


class MissFinder:
    """Finds the cause and cost of each call's cache miss. Calls must be given in the order they were sent."""

    def __init__(self, models: Models) -> None:
        self._caches = Caches(models)
        self._routes: dict[Hashable, _Route] = {}
        self._previous: dict[tuple[int | None, int | None], _SentCall] = {}
        self.call_count = 0
        self._rows: list[Row] = []
        self._blamed: list[tuple[Row, StoredCall, StoredCall]] = []

    def remember(self, call: StoredCall) -> None:
        """Record an earlier call that can be a baseline, without making a row for it."""
        if call.input_tokens is not None and not call.accumulated:
            route, current = self._send(call, tokens_before=lambda items: 0)
            self._keep(route, current)

    def judge(self, call: StoredCall, sizes: PromptSizes | None) -> None:
        """Compare a call with its baseline, and make its row. A call has no `sizes` if its input was not counted."""
        row = {name: getattr(call, name) for name in _COPIED_COLUMNS}
        row["time"] = call.time_ms * 1000
        row["conversation"] = call.known_conversation
        row["provider_reason"] = call.provider_miss_reason
        self._rows.append(row)
        if sizes is None or call.accumulated:
            return
        route, current = self._send(call, sizes.tokens_before)
        rule = self._caches.rule(call)
        baseline, shared = self._baseline(route, current, sizes)
        other_model = baseline is not None and baseline.call.model != call.model
        miss = diagnose(
            current.sent, sizes, shared, current.expected_read_tokens, rule, other_model=other_model
        )
        row |= _miss_columns(miss)
        row |= _cost_columns(call, current.sent, shared, miss, rule)
        row["expected_read_tokens"] = current.expected_read_tokens
        row["lifetime_seconds"] = current.sent.lifetime_seconds
        row["reusable_tokens"] = 0
        row["user_spoke"] = sizes.user_spoke
        if baseline and shared:
            row["baseline_id"] = baseline.call.call_id
            row["gap_seconds"] = (call.start_ns - baseline.call.start_ns) / 1e9
            if not other_model:
                row["reusable_tokens"] = self._reusable(route, current, sizes, shared)
            if miss.item:
                self._blamed.append((row, call, baseline.call))
        self._keep(route, current)

    def take_rows(self, selections: StoredSelections) -> list[Row]:
        """Return the rows of the calls that were judged since the last time.

        Where the allocator chose both prompts, its records say best which candidate differed and why.
        """
        compared_calls = []
        for _, call, baseline in self._blamed:
            compared_calls += [call, baseline]
        selections.load(compared_calls)
        for row, call, baseline in self._blamed:
            if culprit := selections.culprit(call, baseline):
                row["cause"] = culprit.cause
                row["candidate_id"] = culprit.candidate_id
                row["candidate_role"] = culprit.role
            if row["candidate_role"] == "history" and call.thread != baseline.thread:
                row["candidate_role"] = "variable"  # Another conversation's history is bound to differ.
        rows = self._rows
        self._rows = []
        self._blamed = []
        return rows

    def _send(self, call: StoredCall, tokens_before: Callable[[int], int]) -> tuple[_Route, _SentCall]:
        """Run a call through the cache model, and return it with its route."""
        assert call.tip
        assert call.input_tokens is not None
        key = route_of(call)
        route = self._routes.get(key)
        if route is None:
            route = _Route()
            self._routes[key] = route
        prompt = SizedPrompt(call.tip, call.input_tokens, tokens_before)
        sent, expected = self._caches.send(call, prompt, call.caching, self._caches.recorded_lifetime(call))
        self.call_count += 1
        return route, _SentCall(call=call, sent=sent, number=self.call_count, expected_read_tokens=expected)

    def _keep(self, route: _Route, current: _SentCall) -> None:
        """Make a call available as a baseline for later calls."""
        route.prefixes.add(current.sent.tip, current)
        route.latest = current
        route.by_thread[current.call.thread] = current
        self._previous[current.call.thread, current.sent.caching.key] = current

    def _baseline(
        self, route: _Route, current: _SentCall, sizes: PromptSizes
    ) -> tuple[_SentCall | None, Overlap | None]:
        """Return the earlier call that shares the most tokens with this one, and their overlap."""
        baseline = None
        best_overlap: Overlap | None = None
        seen = []
        for past in self._possible_baselines(route, current):
            if past.number in seen:
                continue
            seen.append(past.number)
            shared = overlap(current.sent, sizes, past.sent)
            related = shared.items or shared.tokens > shared.prefix_tokens
            if not related and not current.sent.caching.partial:
                continue
            if best_overlap is None or shared.tokens > best_overlap.tokens:
                baseline = past
                best_overlap = shared
        return baseline, best_overlap

    def _possible_baselines(self, route: _Route, current: _SentCall) -> Iterator[_SentCall]:
        """Yield the earlier calls that could be the baseline. In a tie, the first of them wins."""
        same_thread = route.by_thread.get(current.call.thread)
        if same_thread:
            yield same_thread
        if prefix := self._longest_shared_prefix(route, current):
            yield prefix.earlier
        may_use_latest = not same_thread and not current.sent.caching.partial
        if may_use_latest and route.latest and self._is_recent(route.latest, current):
            yield route.latest
        # The thread's previous call may have been on another route, such as to another model.
        previous = self._previous.get((current.call.thread, current.sent.caching.key))
        if previous and bool(previous.call.prompt_node) == bool(current.call.prompt_node):
            yield previous

    def _longest_shared_prefix(self, route: _Route, current: _SentCall) -> _SharedPrefix | None:
        """Return the longest prefix of this call that an earlier call began with, and the last such call."""
        tip = current.sent.tip
        for items, past in route.prefixes.users(tip):
            if past is route.by_thread.get(current.call.thread):
                return _SharedPrefix(items, past)
            if not self._is_recent(past, current):
                continue
            if current.sent.caching.partial and past.call.thread != current.call.thread:
                # Where the start is unseen, only a shared answer shows that it is the same start.
                shared_nodes = islice(upwards(tip), tip.depth - items, None)
                if all(node.item.kind in ("user", "system") for node in shared_nodes):
                    return None
            return _SharedPrefix(items, past)
        return None

    def _reusable(self, route: _Route, current: _SentCall, sizes: PromptSizes, shared: Overlap) -> int:
        """Return the tokens that the cache could have served. A call other than the baseline may share more."""
        if shared.tokens > shared.prefix_tokens:
            prefix = self._longest_shared_prefix(route, current)
            if prefix and prefix.items > shared.items and sizes.thinking_dropped_at is None:
                return sizes.tokens_before(prefix.items)
        return shared.prefix_tokens

    def _is_recent(self, past: _SentCall, current: _SentCall) -> bool:
        return (
            current.number - past.number <= MEMORY_CALLS
            and current.call.time_ms - past.call.time_ms <= MEMORY_MS
        )


_COPIED_COLUMNS = (
    "trace_id", "call_id", "allocation_id", "service", "policy_release", "provider", "model", "start_ns",
    "input_tokens", "cache_read_tokens", "simulated", "price_model", "price_factor", "tenant", "task",
)  # fmt: skip


def _miss_columns(miss: Miss) -> Row:
    row = {"cause": miss.cause, "lost_tokens": miss.lost_tokens, "shortfall": miss.shortfall}
    if item := miss.item:
        row |= {"candidate_id": _item_name(item), "candidate_role": miss.role, "item_kind": item.kind}
        row |= {"tool": item.tool, "tool_call_id": item.tool_call_id}
    return row


def _item_name(item: Item) -> str:
    if item.kind == "tool_schema":
        return f"tool:{item.tool}"
    if item.tool:
        return f"{item.kind}:{item.tool}"
    return item.kind


def _cost_columns(call: StoredCall, sent: SentPrompt, shared: Overlap | None, miss: Miss, rule: Cache) -> Row:
    """Return the columns that say what a miss cost."""
    counts = call.counts()
    lost = miss.lost_tokens or 0
    # The lost tokens come right after those that were read, so they are the first to have been written.
    paid = Counts(
        input=lost,
        output=0,
        read=0,
        written=min(lost, counts.written),
        written_1h=min(lost, counts.written_1h),
    )
    row: Row = {"lost_written_tokens": paid.written, "lost_written_1h_tokens": paid.written_1h}
    if rates := call.rates:
        if_read = Counts(input=lost, output=0, read=lost)
        extra = input_cost(paid, rates) - input_cost(if_read, rates)
        row["saving_per_million"] = 1e6 * extra / lost if lost else 0.0
        row["other_lifetime_saving_usd"] = _other_lifetime_saving(counts, rates, sent, shared, miss, rule)
    return row


def _other_lifetime_saving(
    counts: Counts, rates: Rates, sent: SentPrompt, shared: Overlap | None, miss: Miss, rule: Cache
) -> float | None:
    """Return what the route's other lifetime would have saved on this call. A negative saving is a cost."""
    if not rule.long_lifetime_seconds or rule.long_lifetime_seconds <= rule.lifetime_seconds:
        return None
    short_rate, long_rate = write_rates(rates, rule.long_lifetime_seconds)
    gap = (sent.start_ns - shared.baseline.start_ns) / SECOND if shared else float("inf")
    only_long_survives = rule.lifetime_seconds < gap <= rule.long_lifetime_seconds
    extra_read = 0  # These tokens would have been read and not written. Below 0, it is the reverse.
    if sent.lifetime_seconds < rule.long_lifetime_seconds:
        write_rate = long_rate
        if only_long_survives and miss.cause == "expired":
            extra_read = min(counts.written, miss.lost_tokens or 0)
    else:
        write_rate = short_rate
        if only_long_survives:
            extra_read = -counts.read
    other = Counts(
        input=counts.input, output=0, read=counts.read + extra_read, written=counts.written - extra_read
    )
    return float(input_cost(counts, rates) - input_cost(other, rates._replace(cache_write=write_rate)))
