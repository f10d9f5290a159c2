"""A lane that loses content. A bigger lane is advised only once the cheaper explanations are ruled out."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import (
    FaultyPeriod,
    Finding,
    faulty_periods,
    report,
    round_up,
    within,
)
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.queries import Sql, render
from lanescope_collector.analysis.subsets import Subset
from lanescope_collector.analysis.traffic import DETAIL_REQUESTS, Traffic, from_ns
from lanescope_collector.store.views import literal

_STARVATION = Chart("Lane starvation", ("lane_starved",), "lane")
LANE_STARVATION = Kind(
    name="lane_starvation",
    severity="warning",
    subject="lane",
    when="It starves, and neither repeats nor oversized items explain it",
    subset="starved:{}",
    chart=_STARVATION,
)
OVERSIZED_ITEM = Kind(
    name="oversized_item",
    severity="warning",
    subject="lane",
    when="Half of its loss is items that could never fit",
    subset="oversized:{}",
    chart=_STARVATION,
)
DUPLICATE_CONTENT = Kind(
    name="duplicate_content",
    severity="warning",
    subject="lane",
    when="Repeats are an eighth of what it holds while it drops",
    subset="repeating:{}",
    chart=_STARVATION,
)
STRANDED_CAPACITY = Kind(
    name="stranded_capacity",
    severity="info",
    subject="lane",
    when="It strands a fifth of its offer while a quarter of the capacity is free",
    subset="stranded:{}",
    chart=Chart("Stranded tokens a request", ("stranded",)),
)
KINDS = (
    LANE_STARVATION,
    OVERSIZED_ITEM,
    DUPLICATE_CONTENT,
    STRANDED_CAPACITY,
)
# The column that counts each symptom, and its subset, from the most specific cause to the least.
SYMPTOMS = {"repeating": "repeating", "oversized": "oversized", "starved": "starved", "stranding": "stranded"}


def check(traffic: Traffic) -> Iterator[Finding]:
    found: dict[tuple[str, str], dict[str, FaultyPeriod]] = {}
    for symptom in SYMPTOMS:
        for period in faulty_periods(traffic, traffic.lanes, ["lane"], symptom, "requests"):
            found.setdefault((period.key["service"], period.key["lane"]), {})[symptom] = period
    for (_, lane), symptoms in found.items():
        # A specific cause stands for the general symptoms, if it accounts for a fair part of them.
        most = max(period.hits for period in symptoms.values())
        symptom, period = next(pair for pair in symptoms.items() if 3 * pair[1].hits >= most)
        subset = f"{SYMPTOMS[symptom]}:{lane}"
        (need,) = traffic.within(period.scope).latest(
            partial(render, "lane_need", condition=Subset.named(subset).condition)
        )
        evidence = {key: round(value) for key, value in need.items() if not key.endswith("_spread")}
        describe = {"repeating": _duplicates, "oversized": _oversized}.get(symptom, _short_of_room)
        kind, words = describe(traffic, period, lane, need, symptom)
        yield report(
            traffic,
            period.scope,
            kind,
            lane,
            evidence=evidence,
            share=period.share,
            hits=period.hits,
            **words,
        )


def _duplicates(
    traffic: Traffic, period: FaultyPeriod, lane: str, need: dict[str, Any], _: str
) -> tuple[Kind, dict[str, Any]]:
    return DUPLICATE_CONTENT, {
        "message": f"Repeats take {need['mean_repeated']:,.0f} of the {lane} lane's {need['max_tokens']:,} tokens while "
        f"other candidates are dropped, in {period.share:.0%} of requests.",
        "remedy": "Set deduplicate = true, and find out why the same content is offered twice.",
        "fix": {"deduplicate": True},
    }


def _most_dropped(
    traffic: Traffic, period: FaultyPeriod, condition: str
) -> tuple[list[dict[str, Any]], float]:
    """The top drops in the period's latest part, and about how many requests that part has."""
    first, last = traffic.within(period.scope).extent
    part = min(1.0, DETAIL_REQUESTS / period.total)
    scope = replace(period.scope, since=from_ns(last - round((last - first) * part)))
    return traffic.reader.rows(render("most_dropped", scope, condition=Sql(condition))), part * period.total


def _oversized(
    traffic: Traffic, period: FaultyPeriod, lane: str, need: dict[str, Any], _: str
) -> tuple[Kind, dict[str, Any]]:
    limit = min(need["max_tokens"], need["input_capacity"])
    top, _requests = _most_dropped(
        traffic, period, f"lane = {literal(lane)} AND (tokens > {limit} OR reason = 'item_too_large')"
    )
    example = f", such as {top[0]['candidate_id']!r} at {top[0]['mean_tokens']:,.0f} tokens" if top else ""
    bigger = round_up(need["most_offered"])
    return OVERSIZED_ITEM, {
        "message": f"In {period.share:.0%} of requests the {lane} lane is offered an item that is too big for it even "
        f"when empty{example}. The lane takes {limit:,}.",
        "remedy": "Split such items into smaller chunks, or give them a fallback such as a summary."
        + f" If they must go whole, the lane needs {bigger:,} tokens." * (bigger <= need["input_capacity"]),
        "fix": {"lanes": {lane: {"max_tokens": bigger}}} if limit < bigger <= need["input_capacity"] else {},
    }


def _estimate_note(calls: pd.DataFrame) -> str:
    estimated = calls[calls["estimated"].astype(bool)]
    over = -estimated["error_tokens"].sum()
    counted = estimated["input_tokens"].sum()
    if not counted or over < 0.1 * counted:
        return ""
    return f" The estimator counts {over / counted:.0%} more than the provider: a real tokenizer would free that room."


def _short_of_room(
    traffic: Traffic, period: FaultyPeriod, lane: str, need: dict[str, Any], symptom: str
) -> tuple[Kind, dict[str, Any]]:
    drops = within(traffic.drops, period.scope, traffic)
    by_reason = drops[drops["lane"] == lane].groupby("reason")["tokens"].sum()
    limit = max(
        ("lane_budget", "total_budget", "optional_item_limit"), key=lambda reason: by_reason.get(reason, 0)
    )
    usual_most = min(need["most_offered"], need["mean_offered"] + 2 * need["offered_spread"])
    usual_room = max(
        0, need["mean_remaining"] - need["remaining_spread"]
    )  # More would come out of other lanes.
    wanted = min(round_up(min(usual_most, need["mean_selected"] + usual_room)), need["input_capacity"])
    fix: dict[str, Any] = {}
    if limit == "lane_budget" and wanted > need["max_tokens"]:
        remedy = f"Raise lanes.{lane}.max_tokens from {need['max_tokens']:,} to {wanted:,}; the window has the room."
        fix = {"lanes": {lane: {"max_tokens": wanted}}}
    elif limit == "optional_item_limit":
        remedy = "Raise max_optional_items, or offer fewer and larger items in the lanes that rank higher."
    elif limit == "lane_budget":
        remedy = "The window is full too. Offer less, or set overflow_expected if this is a long ranked list."
    else:
        floor = min(round_up(0.6 * need["mean_offered"]), need["max_tokens"], need["input_capacity"] // 3)
        remedy = f"Other lanes fill the window first. Set lanes.{lane}.min_tokens = {floor}, or raise its priority."
        fix = {"lanes": {lane: {"min_tokens": floor}}}
    remedy += _estimate_note(within(traffic.calls, period.scope, traffic))
    if symptom == "stranding":
        message = (
            f"The {lane} lane drops {need['mean_stranded']:,.0f} tokens while the window has "
            f"{need['mean_remaining']:,.0f} free, in {period.share:.0%} of requests."
        )
        return STRANDED_CAPACITY, {"message": message, "remedy": remedy, "fix": fix}
    top, requests = _most_dropped(traffic, period, f"lane = {literal(lane)}")
    if top and lane != "conversation" and top[0]["drops"] >= 0.8 * period.share * requests:
        remedy = (
            f"{top[0]['candidate_id']!r} is dropped again and again: if the task needs it, mark it required. "
            + remedy
        )
    message = (
        f"The {lane} lane starves in {period.share:.0%} of requests: it gets {need['mean_selected']:,.0f} of the "
        f"{need['mean_offered']:,.0f} tokens offered, mostly for {limit}. Duplicates and oversized items are not the cause."
    )
    return LANE_STARVATION, {"message": message, "remedy": remedy, "fix": fix}
