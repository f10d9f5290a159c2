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
from lanescope.prompts.tree import upwards
from lanescope.prompts.window import Window
from lanescope_collector.calls.caches import Caches, SizedPrompt, route_of
from lanescope_collector.calls.record import StoredCall
from lanescope_collector.derived.candidates import StoredSelections

# How far back another conversation's call can be a baseline. A conversation's own previous call always can.
MEMORY_CALLS = 10_000
MEMORY_MS = 24 * 3_600_000
Row = dict[str, Any]


class _Past(Struct):
    call: StoredCall
    sent: SentPrompt
    number: int


class _Route:
    """One service's calls to one model, under one digest key."""

    def __init__(self) -> None:
        self.prefixes = Prefixes[_Past]()
        self.latest: _Past | None = None
        self.by_thread: dict[int | None, _Past] = {}


class MissFinder:
    """Give it calls in the order that they were sent."""

    def __init__(self, models: Models) -> None:
        self._caches = Caches(models)
        self._routes: dict[Hashable, _Route] = {}
        self._previous: dict[tuple[int | None, int | None], _Past] = {}
        self._calls = 0
        self._rows: list[Row] = []
        self._blamed: list[tuple[Row, StoredCall, StoredCall]] = []

    def remember(self, call: StoredCall) -> None:
        """An earlier call, which later ones may be compared with."""
        if call.input_tokens is not None and not call.accumulated:
            route, now, _ = self._send(call, lambda items: 0)
            self._keep(route, now)

    def judge(self, call: StoredCall, window: Window) -> None:
        """`window` holds this call."""
        row = {name: getattr(call, name) for name in _COPIED}
        row |= {"time": call.time_ms * 1000, "conversation": call.known_conversation}
        self._rows.append(row | {"provider_reason": call.provider_miss_reason})
        if call.input_tokens is None or call.accumulated:
            return
        route, now, expected = self._send(call, window.tokens_before)
        rule = self._caches.rule(call)
        baseline, shared = self._baseline(route, now, window)
        other_model = baseline is not None and baseline.call.model != call.model
        miss = diagnose(now.sent, window, shared, expected, rule, other_model=other_model)
        row = self._rows[-1]
        row |= _described(miss) | _money(call, now.sent, shared, miss, rule)
        row |= {
            "expected_read_tokens": expected,
            "lifetime_seconds": now.sent.lifetime_seconds,
            "reusable_tokens": 0,
        }
        row["user_spoke"] = window.user_spoke
        if baseline and shared:
            row |= {
                "baseline_id": baseline.call.call_id,
                "gap_seconds": (call.start_ns - baseline.call.start_ns) / 1e9,
            }
            row["reusable_tokens"] = 0 if other_model else self._reusable(route, now, window, shared)
            if miss.item:
                self._blamed.append((row, call, baseline.call))
        self._keep(route, now)

    def rows(self, selections: StoredSelections) -> list[Row]:
        """Where the allocator chose the prompt, it knows best which item differed, and whether that was its own doing."""
        selections.load(call for _, *pair in self._blamed for call in pair)
        for row, call, baseline in self._blamed:
            if found := selections.culprit(call, baseline):
                row["cause"], row["candidate_id"], row["candidate_role"] = found
            if row["candidate_role"] == "history" and call.thread != baseline.thread:
                row["candidate_role"] = "variable"  # Another conversation's history is bound to differ.
        return self._rows

    def _send(self, call: StoredCall, tokens_before: Callable[[int], int]) -> tuple[_Route, _Past, int]:
        """The last of these is the tokens that the cache model expects it to read."""
        assert call.tip
        assert call.input_tokens is not None
        route = self._routes.get(key := route_of(call)) or self._routes.setdefault(key, _Route())
        prompt = SizedPrompt(call.tip, call.input_tokens, tokens_before)
        sent, expected = self._caches.send(call, prompt, call.caching, self._caches.recorded_lifetime(call))
        self._calls += 1
        return route, _Past(call, sent, self._calls), expected

    def _keep(self, route: _Route, now: _Past) -> None:
        route.prefixes.add(now.sent.tip, now)
        route.latest = route.by_thread[now.call.thread] = now
        self._previous[now.call.thread, now.sent.caching.key] = now

    def _baseline(self, route: _Route, now: _Past, window: Window) -> tuple[_Past | None, Overlap | None]:
        """The earlier call that it shares most with. Of equals, the first that is offered."""
        best: tuple[_Past | None, Overlap | None] = (None, None)
        seen = []
        for past in self._candidates(route, now):
            if past.number not in seen:
                seen.append(past.number)
                shared = overlap(now.sent, window, past.sent)
                related = shared.items or shared.tokens > shared.prefix_tokens
                if (related or now.sent.caching.partial) and (not best[1] or shared.tokens > best[1].tokens):
                    best = (past, shared)
        return best

    def _candidates(self, route: _Route, now: _Past) -> Iterator[_Past]:
        if own := route.by_thread.get(now.call.thread):
            yield own
        if sharer := self._sharer(route, now):
            yield sharer[1]
        if not own and route.latest and not now.sent.caching.partial and self._is_recent(route.latest, now):
            yield route.latest
        previous = self._previous.get((now.call.thread, now.sent.caching.key))
        if previous and bool(previous.call.prompt_node) == bool(now.call.prompt_node):
            yield previous

    def _sharer(self, route: _Route, now: _Past) -> tuple[int, _Past] | None:
        """The last call to begin with the longest prefix of this one, and that prefix's length."""
        for items, past in route.prefixes.users(now.sent.tip):
            if past.call.thread == now.call.thread:
                return items, past
            if self._is_recent(past, now):
                # Where the start is unseen, only a shared answer shows that it is the same start.
                shared = islice(upwards(now.sent.tip), now.sent.tip.depth - items, None)
                alike = not now.sent.caching.partial or any(
                    node.item.kind not in ("user", "system") for node in shared
                )
                return (items, past) if alike else None
        return None

    def _reusable(self, route: _Route, now: _Past, window: Window, shared: Overlap) -> int:
        sharer = self._sharer(route, now) if shared.tokens > shared.prefix_tokens else None
        longer = sharer and sharer[0] > shared.items and window.thinking_dropped_at is None
        return window.tokens_before(sharer[0]) if sharer and longer else shared.prefix_tokens

    def _is_recent(self, past: _Past, now: _Past) -> bool:
        return now.number - past.number <= MEMORY_CALLS and now.call.time_ms - past.call.time_ms <= MEMORY_MS


_COPIED = (
    "trace_id", "call_id", "allocation_id", "service", "policy_release", "provider", "model", "start_ns",
    "input_tokens", "cache_read_tokens", "simulated", "price_model", "price_factor",
)  # fmt: skip


def _described(miss: Miss) -> Row:
    row = {"cause": miss.cause, "lost_tokens": miss.lost_tokens, "shortfall": miss.shortfall}
    if item := miss.item:
        row |= {"candidate_id": _name(item), "candidate_role": miss.role, "item_kind": item.kind}
        row |= {"tool": item.tool, "tool_call_id": item.tool_call_id}
    return row


def _name(item: Item) -> str:
    return (
        f"tool:{item.tool}" if item.kind == "tool_schema" else ":".join(filter(None, (item.kind, item.tool)))
    )


def _money(call: StoredCall, sent: SentPrompt, shared: Overlap | None, miss: Miss, rule: Cache) -> Row:
    """The lost tokens come right after those that were read, so they are the first to have been written."""
    counts = call.counts()
    lost = miss.lost_tokens or 0
    paid = Counts(lost, 0, 0, min(lost, counts.written), min(lost, counts.written_1h))
    row: Row = {"lost_written_tokens": paid.written, "lost_written_1h_tokens": paid.written_1h}
    if rates := call.rates:
        extra = input_cost(paid, rates) - input_cost(Counts(lost, 0, lost), rates)
        row["saving_per_million"] = 1e6 * extra / lost if lost else 0.0
        row["other_lifetime_saving_usd"] = _other_lifetime(counts, rates, sent, shared, miss, rule)
    return row


def _other_lifetime(
    counts: Counts, rates: Rates, sent: SentPrompt, shared: Overlap | None, miss: Miss, rule: Cache
) -> float | None:
    """What the route's other lifetime would have saved on this call, or cost if below 0."""
    if not rule.long_lifetime_seconds or rule.long_lifetime_seconds <= rule.lifetime_seconds:
        return None
    short, long = write_rates(rates, rule.long_lifetime_seconds)
    gap = (sent.start_ns - shared.baseline.start_ns) / SECOND if shared else float("inf")
    between = rule.lifetime_seconds < gap <= rule.long_lifetime_seconds
    if sent.lifetime_seconds < rule.long_lifetime_seconds:
        moved = min(counts.written, miss.lost_tokens or 0) if between and miss.cause == "expired" else 0
        other = Counts(counts.input, 0, counts.read + moved, counts.written - moved)
        rate = long
    else:
        moved = counts.read if between else 0
        other = Counts(counts.input, 0, counts.read - moved, counts.written + moved)
        rate = short
    return float(input_cost(counts, rates) - input_cost(other, rates._replace(cache_write=rate)))
