"""Checks for lanes that drop content. A bigger lane is advised only once cheaper remedies are ruled out."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import (
    FaultyPeriod,
    Finding,
    faulty_periods,
    report,
    round_up,
    rows_in_scope,
)
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.queries import Sql, render
from lanescope_collector.analysis.subsets import Subset
from lanescope_collector.analysis.traffic import DETAIL_REQUESTS, Traffic, from_ns
from lanescope_collector.store.views import literal
from lanescope_collector.wording import count, share

_STARVATION_CHART = Chart("Lane starvation", ("lane_starved",), by="lane")
LANE_STARVATION = Kind(
    name="lane_starvation",
    severity="warning",
    subject="lane",
    when="The lane is starved, and neither duplicates nor oversized items explain it",
    subset="starved:{}",
    chart=_STARVATION_CHART,
)
OVERSIZED_ITEM = Kind(
    name="oversized_item",
    severity="warning",
    subject="lane",
    when="At least half of the tokens that the lane drops are in items that could never fit",
    subset="oversized:{}",
    chart=_STARVATION_CHART,
)
DUPLICATE_CONTENT = Kind(
    name="duplicate_content",
    severity="warning",
    subject="lane",
    when="Duplicates take at least an eighth of the lane's tokens while it drops other candidates",
    subset="repeating:{}",
    chart=_STARVATION_CHART,
)
STRANDED_CAPACITY = Kind(
    name="stranded_capacity",
    severity="info",
    subject="lane",
    when="The lane's limits drop at least 20% of its offered tokens while 25% of the input capacity is free",
    subset="stranded:{}",
    chart=Chart("Stranded tokens per request", ("stranded",)),
)
KINDS = (
    LANE_STARVATION,
    OVERSIZED_ITEM,
    DUPLICATE_CONTENT,
    STRANDED_CAPACITY,
)
# For each symptom, the column of `traffic.lanes` that counts it and the name of its subset.
# They are ordered from the most specific cause to the least.
SYMPTOM_SUBSETS = {
    "repeating": "repeating",
    "oversized": "oversized",
    "starved": "starved",
    "stranding": "stranded",
}
# The drop reasons that mean a lack of room, each with its wording in a message.
_LIMITS = {
    "lane_budget": "the lane is full",
    "total_budget": "the window is full",
    "optional_item_limit": "there are too many optional items",
}


class _Diagnosis(Struct, frozen=True, kw_only=True):
    """What is wrong with a lane, and what to do about it."""

    kind: Kind
    message: str
    remedy: str
    fix: dict[str, Any]


def check(traffic: Traffic) -> Iterator[Finding]:
    periods_by_lane: dict[tuple[str, str], dict[str, FaultyPeriod]] = {}
    for symptom in SYMPTOM_SUBSETS:
        for period in faulty_periods(traffic, traffic.lanes, hits=symptom, total="requests", by=["lane"]):
            periods = periods_by_lane.setdefault((period.key["service"], period.key["lane"]), {})
            periods[symptom] = period
    for periods in periods_by_lane.values():
        # Report the most specific symptom that is at least a third as frequent as the most frequent one.
        most_hits = max(period.hits for period in periods.values())
        for symptom, period in periods.items():
            if 3 * period.hits >= most_hits:
                yield _report_symptom(traffic, period, symptom)
                break


def _report_symptom(traffic: Traffic, period: FaultyPeriod, symptom: str) -> Finding:
    lane = period.key["lane"]
    subset = Subset.named(f"{SYMPTOM_SUBSETS[symptom]}:{lane}")
    # `usage` holds the lane's token statistics over the affected requests.
    (usage,) = traffic.within(period.scope).latest(partial(render, "lane_need", condition=subset.condition))
    if symptom == "repeating":
        diagnosis = _duplicates(period, usage)
    elif symptom == "oversized":
        diagnosis = _oversized(traffic, period, usage)
    elif symptom == "starved":
        diagnosis = _starved(traffic, period, usage)
    else:
        diagnosis = _stranded(traffic, period, usage)
    return report(
        traffic,
        period.scope,
        diagnosis.kind,
        lane,
        message=diagnosis.message,
        remedy=diagnosis.remedy,
        evidence={name: round(value) for name, value in usage.items() if not name.endswith("_spread")},
        fix=diagnosis.fix,
        share=period.share,
        hits=period.hits,
    )


def _duplicates(period: FaultyPeriod, usage: dict[str, Any]) -> _Diagnosis:
    lane = period.key["lane"]
    return _Diagnosis(
        kind=DUPLICATE_CONTENT,
        message=f"In {period.share:.0%} of requests, duplicates take {usage['mean_repeated']:,.0f} of the {lane} lane's "
        f"{count(usage['max_tokens'], 'token')} while other candidates are dropped.",
        remedy="Set deduplicate = true, and find out why the same content is offered twice.",
        fix={"deduplicate": True},
    )


def _oversized(traffic: Traffic, period: FaultyPeriod, usage: dict[str, Any]) -> _Diagnosis:
    lane = period.key["lane"]
    limit = min(usage["max_tokens"], usage["input_capacity"])
    message = f"In {period.share:.0%} of requests, the {lane} lane is offered an item that is too big for it even when empty"
    too_big = Sql(f"lane = {literal(lane)} AND (tokens > {limit} OR reason = 'item_too_large')")
    if example := _most_dropped(traffic, period, too_big):
        message += f", such as {example['candidate_id']!r} at {count(round(example['mean_tokens']), 'token')}"
    message += f". The lane holds at most {count(limit, 'token')}."

    remedy = "Split such items into smaller chunks, or give them a fallback such as a summary."
    fix = {}
    needed = round_up(usage["most_offered"])
    if needed <= usage["input_capacity"]:
        remedy += f" If they must be sent whole, the lane needs {needed:,} tokens."
        if needed > limit:
            fix = {"lanes": {lane: {"max_tokens": needed}}}
    return _Diagnosis(kind=OVERSIZED_ITEM, message=message, remedy=remedy, fix=fix)


def _starved(traffic: Traffic, period: FaultyPeriod, usage: dict[str, Any]) -> _Diagnosis:
    lane = period.key["lane"]
    reason = _main_drop_reason(traffic, period)
    message = (
        f"The {lane} lane is starved in {share(period.share)} of requests: it keeps {usage['mean_selected']:,.0f} of the "
        f"{count(round(usage['mean_offered']), 'token')} offered, mostly because {_LIMITS[reason]} ({reason}). "
        "Duplicates and oversized items are not the cause."
    )
    remedy, fix = _advise_more_room(traffic, period, usage, reason)

    candidate = _most_dropped(traffic, period, Sql(f"lane = {literal(lane)}"))
    if candidate and lane != "conversation":
        examined_requests = _examined_share(period) * period.total
        if candidate["drops"] >= 0.8 * period.share * examined_requests:
            remedy = f"{candidate['candidate_id']!r} is dropped repeatedly: if the task needs it, mark it required. {remedy}"
    return _Diagnosis(kind=LANE_STARVATION, message=message, remedy=remedy, fix=fix)


def _stranded(traffic: Traffic, period: FaultyPeriod, usage: dict[str, Any]) -> _Diagnosis:
    lane = period.key["lane"]
    message = (
        f"In {period.share:.0%} of requests, the {lane} lane drops {count(round(usage['mean_stranded']), 'token')} "
        f"while the window has {usage['mean_remaining']:,.0f} free."
    )
    remedy, fix = _advise_more_room(traffic, period, usage, _main_drop_reason(traffic, period))
    return _Diagnosis(kind=STRANDED_CAPACITY, message=message, remedy=remedy, fix=fix)


def _main_drop_reason(traffic: Traffic, period: FaultyPeriod) -> str:
    """Return the reason in `_LIMITS` for which the lane dropped the most tokens."""
    drops = rows_in_scope(traffic.drops, period.scope, traffic)
    tokens_by_reason = drops[drops["lane"] == period.key["lane"]].groupby("reason")["tokens"].sum()
    return max(_LIMITS, key=lambda reason: tokens_by_reason.get(reason, 0))


def _advise_more_room(
    traffic: Traffic, period: FaultyPeriod, usage: dict[str, Any], reason: str
) -> tuple[str, dict[str, Any]]:
    """Return the remedy and the policy fix for a lane that drops content mostly for `reason`."""
    lane = period.key["lane"]
    fix = {}
    if reason == "lane_budget":
        max_tokens = _advised_max_tokens(usage)
        if max_tokens > usage["max_tokens"]:
            remedy = f"Raise lanes.{lane}.max_tokens from {usage['max_tokens']:,} to {max_tokens:,}; the window has the room."
            fix = {"lanes": {lane: {"max_tokens": max_tokens}}}
        else:
            remedy = (
                "The window is full too. Offer less, or set overflow_expected if this is a long ranked list."
            )
    elif reason == "optional_item_limit":
        remedy = "Raise max_optional_items, or offer fewer and larger items in the lanes that rank higher."
    else:
        min_tokens = min(
            round_up(0.6 * usage["mean_offered"]), usage["max_tokens"], usage["input_capacity"] // 3
        )
        remedy = f"Other lanes fill the window first. Set lanes.{lane}.min_tokens = {min_tokens}, or raise its priority."
        fix = {"lanes": {lane: {"min_tokens": min_tokens}}}
    remedy += _overestimate_note(rows_in_scope(traffic.calls, period.scope, traffic))
    return remedy, fix


def _advised_max_tokens(usage: dict[str, Any]) -> int:
    """Return a lane size that holds most offers, without taking room from other lanes."""
    large_offer = min(usage["most_offered"], usage["mean_offered"] + 2 * usage["offered_spread"])
    usually_free = max(0, usage["mean_remaining"] - usage["remaining_spread"])
    available = usage["mean_selected"] + usually_free
    size = round_up(min(large_offer, available))
    return int(min(size, usage["input_capacity"]))


def _overestimate_note(calls: pd.DataFrame) -> str:
    """Return a sentence to add to a remedy if estimated counts are at least 10% too high, or else an empty string."""
    estimated = calls[calls["estimated"].astype(bool)]
    excess = -estimated["error_tokens"].sum()
    counted = estimated["input_tokens"].sum()
    if not counted or excess < 0.1 * counted:
        return ""
    return f" The estimator counts {excess / counted:.0%} more than the provider: a real tokenizer would free that room."


def _most_dropped(traffic: Traffic, period: FaultyPeriod, condition: Sql) -> dict[str, Any] | None:
    """Return the candidate that was dropped most often in the latest part of the period."""
    first_ns, last_ns = traffic.within(period.scope).extent
    examined_ns = round((last_ns - first_ns) * _examined_share(period))
    scope = replace(period.scope, since=from_ns(last_ns - examined_ns))
    candidates = traffic.reader.rows(render("most_dropped", scope, condition=condition))
    return candidates[0] if candidates else None


def _examined_share(period: FaultyPeriod) -> float:
    """Return the share of the period that `_most_dropped` reads. It is limited because reading candidates is slow."""
    return min(1.0, DETAIL_REQUESTS / period.total)
