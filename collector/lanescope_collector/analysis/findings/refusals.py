"""Requests that never reach the provider: a required item does not fit, or a budget has run out."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.explanation import explain
from lanescope_collector.analysis.findings.finding import Finding, report, round_up, spells, within
from lanescope_collector.analysis.traffic import Traffic

MAX_SUBJECTS = 3  # Beyond this, a service's failing ids (such as turn:12, turn:14) are taken to be one cause.


def check(traffic: Traffic) -> Iterator[Finding]:
    yield from _overflows(traffic)
    for spell in spells(traffic, traffic.spend, ["scope"], "refused", "holds", usual=0.002, faulty=0.02):
        scope = spell.key["scope"]
        what = (
            "Raise RunBudget's limit, or shorten the loop"
            if scope == "run"
            else "Raise it with `lanescope budget set`"
        )
        used = spell.rows["used"].sum() / max(spell.rows["held"].sum(), 1e-9)
        smaller = (
            f" Calls use only {used:.0%} of what they hold, so a smaller output reserve would admit more."
        )
        yield report(
            traffic, spell.scope, f"refused:{scope}", "budget_exhaustion", scope,
            message=f"{spell.hits:,} calls ({spell.share:.0%}) were refused because a {scope}'s budget had run out.",
            remedy=f"{what}." + smaller * bool(0 < used < 0.7),
            evidence={"refused": spell.hits, "holds": spell.total, "used_of_held": round(float(used), 3)},
            share=spell.share,
        )  # fmt: skip


def _overflows(traffic: Traffic) -> Iterator[Finding]:
    if not traffic.requests["failed"].any():
        return
    for service, failures in traffic.frame("failures").groupby("service"):
        subjects = list(dict.fromkeys(failures["subject"]))
        pooled = len(subjects) > MAX_SUBJECTS
        for subject in subjects[:1] if pooled else subjects:
            rows = failures if pooled else failures[failures["subject"] == subject]
            count, shortfall = int(rows["requests"].sum()), int(rows["shortfall"].fillna(0).max())
            scope = replace(traffic.scope, services=(str(service),))
            over = (
                f" does not fit, by up to {shortfall:,} tokens" if shortfall else " is over the route's limit"
            )
            what = f"required candidate {subject!r}" if shortfall else "the compiled request"
            finding = report(
                traffic, scope, "overflowed_any" if pooled else f"overflowed:{subject}", "required_overflow", subject,
                message=f"{count:,} requests failed before the call: {what}{' (among others)' * pooled}{over}.",
                remedy="Shorten it or give it a fallback. Otherwise lower the reserves, or use a larger window.",
                evidence={"error": rows["error"].iloc[0], "largest_shortfall": shortfall},
            )  # fmt: skip
            during = within(traffic.requests, replace(scope, since=finding.since), traffic)
            finding.share = round(count / max(count, int(during["requests"].sum())), 4)
            if finding.evidence["error"] == "required_lane_budget_exceeded":
                _advise_lane(traffic, finding, shortfall)
            yield finding


def _advise_lane(traffic: Traffic, finding: Finding, shortfall: int) -> None:
    try:
        example = explain(traffic.reader, finding.example_id or "", near=finding.until)
    except LanescopeError:
        return
    culprit = next(
        (each for each in example.candidates if each.id == example.request["error_candidate"]), None
    )
    if example.policy and culprit:
        size = round_up(example.policy.lanes[culprit.lane].max_tokens + shortfall)
        fix: dict[str, Any] = {"lanes": {culprit.lane: {"max_tokens": size}}}
        finding.remedy, finding.fix = (
            f"Raise lanes.{culprit.lane}.max_tokens to {size:,}, or shorten the item.",
            fix,
        )
