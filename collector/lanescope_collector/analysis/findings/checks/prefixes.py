"""Checks for content early in the prompt that keeps changing, so that nothing after it is read from the cache."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from lanescope_collector.analysis.findings.finding import FaultyPeriod, Finding, round_up, rows_in_scope
from lanescope_collector.analysis.findings.kinds import Kind
from lanescope_collector.analysis.findings.misses import (
    CACHE_CHART,
    miss_periods,
    report_misses,
    share_of_calls,
)
from lanescope_collector.analysis.queries import render
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.subsets import Subset
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.episodes import RateThresholds
from lanescope_collector.analysis.whatif.source import Source, last_active
from lanescope_collector.analysis.whatif.tally import ReplaySettings

PREFIX_BREAK = Kind(
    name="prefix_break",
    dollars="lost",
    severity="warning",
    subject="item",
    when="A system prompt, tool schema or earlier part of the history changes, moves or is dropped",
    subset="blamed:{}",
    chart=CACHE_CHART,
)
KINDS = (PREFIX_BREAK,)
# Only this many items of the stable prefix are checked: those blamed for the most misses.
MAX_BLAMED_ITEMS = 10
# An eviction step is tested by replaying about this many requests.
REPLAYED_REQUESTS = 300
# A full history has to be cut now and then. That is a fault only if it happens in many calls.
HISTORY_CUT_RATES = RateThresholds(usual=0.2, faulty=0.4)
_REMEDIES = {
    "item_changed": "Remove the part that varies, such as a timestamp, a name or the key order, or move it after the history.",
    "reordered": "Offer the prefix in a fixed order, such as tools sorted by name.",
    "dropped_by_allocator": "Set protect_prefix = true, or mark the item required.",
}
_VERBS = {
    "item_changed": "changes",
    "reordered": "moves",
    "dropped_by_allocator": "is dropped and later restored",
}


def check(traffic: Traffic) -> Iterator[Finding]:
    yield from _stable_prefix(traffic)
    yield from _history(traffic)


def _stable_prefix(traffic: Traffic) -> Iterator[Finding]:
    """Report the items of the stable prefix, such as the system prompt and tool schemas, that break the cache."""
    cache = traffic.cache
    most_blamed = cache.groupby("stable_id")["calls"].sum().nlargest(MAX_BLAMED_ITEMS)
    reported = set()
    for item_id in map(str, most_blamed.index):
        for period in miss_periods(traffic, cache["stable_id"] == item_id):
            service = period.key["service"]
            cause = str(period.rows.groupby("cause")["misses"].sum().idxmax())
            # Shuffled tools, or a prefix that lacks room, put the blame on many items. Report that fault only once.
            if cause != "item_changed" and (service, cause) in reported:
                continue
            reported.add((service, cause))
            yield report_misses(
                traffic,
                period,
                PREFIX_BREAK,
                item_id,
                message=f"{_describe_item(item_id)} is in the stable prefix, "
                f"but it {_VERBS[cause]} in {share_of_calls(period)}.",
                remedy=_REMEDIES[cause],
                fix={"protect_prefix": True} if cause == "dropped_by_allocator" else {},
            )

    # Reordering can be frequent even if no single item is blamed often.
    reordered = (cache["candidate_role"] == "stable") & (cache["cause"] == "reordered")
    for period in miss_periods(traffic, reordered):
        if (period.key["service"], "reordered") in reported:
            continue
        yield report_misses(
            traffic,
            period,
            PREFIX_BREAK,
            _most_blamed(traffic, period, "miss:reordered"),
            subset="miss:reordered",
            message=f"The items of the stable prefix change order in {share_of_calls(period)}.",
            remedy=_REMEDIES["reordered"],
        )


def _history(traffic: Traffic) -> Iterator[Finding]:
    """Report a history that the allocator cuts too often, or that the application edits."""
    in_history = traffic.cache["candidate_role"] == "history"
    cut_by_allocator = traffic.cache["cause"] == "dropped_by_allocator"
    for period in miss_periods(traffic, in_history & cut_by_allocator, rates=HISTORY_CUT_RATES):
        if period.share < HISTORY_CUT_RATES.usual:
            continue
        remedy = "Give the history more room, or make each step smaller."
        fix = {}
        if step := _better_eviction_step(traffic, period):
            remedy = f"Set lanes.conversation.eviction_step = {step}, so that the history is cut less often."
            fix = _eviction_step_fix(step)
        yield report_misses(
            traffic,
            period,
            PREFIX_BREAK,
            _most_blamed(traffic, period, "history_cut"),
            subset="history_cut",
            message=f"The history is cut at a new turn in {share_of_calls(period)}, "
            "and each cut invalidates the cache from that point on.",
            remedy=remedy,
            fix=fix,
        )
    for period in miss_periods(traffic, in_history & ~cut_by_allocator):
        item_id = _most_blamed(traffic, period, "history_changed")
        yield report_misses(
            traffic,
            period,
            PREFIX_BREAK,
            item_id,
            subset="history_changed",
            message=f"An earlier part of the history changes or is dropped in {share_of_calls(period)}. "
            f"{_describe_item(item_id)} is most often the first item affected.",
            remedy="Do not edit history that has already been sent. When the history must shrink, "
            "cut a lot at once, rather than a little on every call.",
        )


def _describe_item(item_id: str) -> str:
    """Return the subject of a sentence about an item, whose id is such as `system` or `tool_result:read`."""
    if item_id in ("system", "system:"):
        return "The system prompt"
    kind, _, tool = item_id.partition(":")
    descriptions = {
        "tool": f"The schema of the tool {tool!r}",
        "tool_result": f"A result of {tool or 'a tool'}",
        "tool_call": f"A call to {tool or 'a tool'}",
        "user": "A user message",
        "assistant": "An assistant message",
        "thinking": "A thinking block",
    }
    return descriptions.get(kind, repr(item_id))


def _better_eviction_step(traffic: Traffic, period: FaultyPeriod) -> int | None:
    """Return an eviction step that lowers the cost by more than 5% in a replay, or None if there is none.

    A formula would not do: a step close to the room that the history has empties the history on every cut.
    """
    period_traffic = traffic.within(period.scope)
    policy = latest_policy(period_traffic)
    if policy is None:
        return None
    source = Source(period_traffic)
    allocated_units = [unit for unit in source.units if unit.allocations]
    latest_units = last_active(allocated_units, REPLAYED_REQUESTS)
    sample = source.held(latest_units, ReplaySettings(traffic.reader.store.models()), REPLAYED_REQUESTS)

    history_lane = rows_in_scope(traffic.lanes, period.scope, traffic).query("lane == 'conversation'")
    mean_history_tokens = history_lane["selected_tokens"].sum() / max(1, history_lane["requests"].sum())
    max_tokens = policy.lanes["conversation"].max_tokens
    steps = {min(round_up(mean_history_tokens * share), max_tokens) for share in (0.25, 0.5)}

    cost_by_step = {}
    for step in sorted(steps):
        changed_policy = policy.override(_eviction_step_fix(step))
        cost_by_step[step] = sample.survey(changed_policy)[0].cost
    best_step = min(cost_by_step, key=lambda step: cost_by_step[step])
    current_cost = sample.survey(policy)[0].cost
    return best_step if cost_by_step[best_step] < 0.95 * current_cost else None


def _eviction_step_fix(step: int) -> dict[str, Any]:
    return {"lanes": {"conversation": {"order": "recent", "eviction_step": step}}}


def _most_blamed(traffic: Traffic, period: FaultyPeriod, subset: str) -> str:
    """Return the id of the item that is blamed for most of the subset's misses."""
    condition = Subset.named(subset).condition
    rows = traffic.within(period.scope).latest(partial(render, "prefix_breakers", condition=condition))
    return str(rows[0]["candidate_id"]) if rows else "conversation"
