"""Something early in the prompt keeps changing, and the cache loses all that follows it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from lanescope_collector.analysis.findings.finding import FaultyPeriod, Finding, round_up, within
from lanescope_collector.analysis.findings.kinds import Kind
from lanescope_collector.analysis.findings.misses import CHART, miss_periods, report_misses, some_calls
from lanescope_collector.analysis.queries import render
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.subsets import Subset
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.source import Source, last_active
from lanescope_collector.analysis.whatif.tally import ReplaySettings

PREFIX_BREAK = Kind(
    name="prefix_break",
    severity="warning",
    subject="item",
    when="A system prompt, tool schema or earlier part of the history changes, moves or is dropped",
    subset="blamed:{}",
    chart=CHART,
)
KINDS = (PREFIX_BREAK,)
MAX_STABLE_IDS = 10
TRIED_REQUESTS = 300
_REMEDIES = {
    "item_changed": "Take what varies (a time, a name, a key order) out of it, or move it behind the history.",
    "reordered": "Offer the prefix in a fixed order, such as tools sorted by name.",
    "dropped_by_allocator": "Set protect_prefix = true, or mark it required.",
}
_VERBS = {
    "item_changed": "changes",
    "reordered": "moves",
    "dropped_by_allocator": "is dropped and let back in",
}


def check(traffic: Traffic) -> Iterator[Finding]:
    yield from _stable_prefix(traffic)
    yield from _history(traffic)


def _stable_prefix(traffic: Traffic) -> Iterator[Finding]:
    cache = traffic.cache
    blamed = cache.groupby("stable_id")["calls"].sum().nlargest(MAX_STABLE_IDS)
    reported = set()
    for name in map(str, blamed.index):
        for period in miss_periods(traffic, cache["stable_id"] == name):
            cause = str(period.rows.groupby("cause")["hits"].sum().idxmax())
            # Shuffled tools, or a prefix that is squeezed, blame one item after another for a single fault.
            if cause != "item_changed" and (period.key["service"], cause) in reported:
                continue
            reported.add((period.key["service"], cause))
            yield report_misses(
                traffic,
                period,
                PREFIX_BREAK,
                name,
                message=f"{_in_words(name)} is in the stable prefix, but it {_VERBS[cause]} in {some_calls(period)}.",
                remedy=_REMEDIES[cause],
                fix={"protect_prefix": True} if cause == "dropped_by_allocator" else {},
            )
    reordered = (cache["candidate_role"] == "stable") & (cache["cause"] == "reordered")
    for period in miss_periods(traffic, reordered):
        if (period.key["service"], "reordered") not in reported:
            yield report_misses(
                traffic,
                period,
                PREFIX_BREAK,
                _most_blamed(traffic, period, "miss:reordered"),
                subset="miss:reordered",
                message=f"The stable prefix comes in a different order in {some_calls(period)}.",
                remedy=_REMEDIES["reordered"],
            )


def _history(traffic: Traffic) -> Iterator[Finding]:
    history = traffic.cache["candidate_role"] == "history"
    cut = traffic.cache["cause"] == "dropped_by_allocator"
    # A full history has to be cut now and then, and that has its price. Only cutting it in many calls is a fault.
    for period in miss_periods(traffic, history & cut, usual=0.2, faulty=0.4):
        if period.share < 0.2:
            continue
        remedy = "Give the history more room, or make each step smaller."
        fix = {}
        if step := _better_eviction_step(traffic, period):
            remedy = f"Set lanes.conversation.eviction_step = {step}, so that it is cut rarely."
            fix = _stepping(step)
        yield report_misses(
            traffic,
            period,
            PREFIX_BREAK,
            _most_blamed(traffic, period, "history_cut"),
            subset="history_cut",
            message=f"The history is cut at a new turn in {some_calls(period)}, and each cut voids the cache behind it.",
            remedy=remedy,
            fix=fix,
        )
    for period in miss_periods(traffic, history & ~cut):
        subject = _most_blamed(traffic, period, "history_changed")
        yield report_misses(
            traffic,
            period,
            PREFIX_BREAK,
            subject,
            subset="history_changed",
            message=f"An earlier part of the history changes or is dropped in {some_calls(period)}. "
            f"{_in_words(subject)} is most often the first to go.",
            remedy="Leave what has been sent as it is. When the history must shrink, cut much at once and seldom, "
            "not a little on every call.",
        )


def _in_words(name: str) -> str:
    kind, _, tool = name.partition(":")
    known = {
        "system": "The system prompt" * (not tool),
        "tool": f"The schema of the tool {tool!r}",
        "tool_result": f"A result of {tool or 'a tool'}",
        "tool_call": f"A call to {tool or 'a tool'}",
        "user": "A user message",
        "assistant": "An answer",
        "thinking": "A thinking block",
    }
    return known.get(kind) or repr(name)


def _better_eviction_step(traffic: Traffic, period: FaultyPeriod) -> int | None:
    """By replay, since a step near the room that the history has empties it on every cut."""
    during = traffic.within(period.scope)
    if (policy := latest_policy(during)) is None:
        return None
    source = Source(during)
    units = last_active([unit for unit in source.units if unit.allocations], TRIED_REQUESTS)
    sample = source.held(units, ReplaySettings(traffic.reader.store.models()), TRIED_REQUESTS)
    lanes = within(traffic.lanes, period.scope, traffic).query("lane == 'conversation'")
    held = lanes["selected_tokens"].sum() / max(1, lanes["requests"].sum())
    steps = {min(round_up(held * share), policy.lanes["conversation"].max_tokens) for share in (0.25, 0.5)}
    costs = {step: sample.survey(policy.override(_stepping(step)))[0].cost for step in sorted(steps)}
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] < 0.95 * sample.survey(policy)[0].cost else None


def _stepping(step: int) -> dict[str, Any]:
    return {"lanes": {"conversation": {"order": "recent", "eviction_step": step}}}


def _most_blamed(traffic: Traffic, period: FaultyPeriod, subset: str) -> str:
    condition = Subset.named(subset).condition
    rows = traffic.within(period.scope).latest(partial(render, "prefix_breakers", condition=condition))
    return str(rows[0]["candidate_id"]) if rows else "conversation"
