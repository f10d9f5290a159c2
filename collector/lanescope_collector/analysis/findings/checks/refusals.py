"""Requests that never reach the provider: a required item does not fit, or a budget has run out."""

from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.allocation import allocate
from lanescope_collector.analysis.findings.finding import (
    FaultyPeriod,
    Finding,
    faulty_periods,
    report,
    round_up,
    within,
)
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.inspection.explanation import explain
from lanescope_collector.analysis.subsets import CONDITIONS
from lanescope_collector.analysis.traffic import Traffic

REQUIRED_OVERFLOW = Kind(
    name="required_overflow",
    severity="critical",
    subject="candidate",
    when="Any request fails because it does not fit",
    subset="overflowed:{}",
    chart=Chart("Failed allocations", ("failed",)),
)
BUDGET_EXHAUSTION = Kind(
    name="budget_exhaustion",
    severity="warning",
    subject="`run` or `tenant`",
    when="Holds are refused",
    subset="refused:{}",
    chart=Chart("Holds refused", ("refused",)),
)
KINDS = (
    REQUIRED_OVERFLOW,
    BUDGET_EXHAUSTION,
)
MAX_SUBJECTS = 3  # Beyond this, a service's failing ids (such as turn:12, turn:14) are taken to be one cause.
_LANE_ERROR = "required_lane_budget_exceeded"


def check(traffic: Traffic) -> Iterator[Finding]:
    yield from _overflows(traffic)
    for period in faulty_periods(
        traffic, traffic.spend, ["scope"], "refused", "holds", usual=0.002, faulty=0.02
    ):
        yield _exhaustion(traffic, period)


def _exhaustion(traffic: Traffic, period: FaultyPeriod) -> Finding:
    payer = period.key["scope"]
    remedy = "Raise it with `lanescope budget set`."
    if payer == "run":
        remedy = "Raise RunBudget's limit, or shorten the loop."
    used = period.rows["used"].sum() / max(period.rows["held"].sum(), 1e-9)
    if 0 < used < 0.7:
        remedy += (
            f" Calls use only {used:.0%} of what they hold, so a smaller output reserve would admit more."
        )
    return report(
        traffic,
        period.scope,
        BUDGET_EXHAUSTION,
        payer,
        message=f"{period.hits:,} calls ({period.share:.0%}) were refused because a {payer}'s budget had run out.",
        remedy=remedy,
        evidence={"refused": period.hits, "holds": period.total, "used_of_held": round(float(used), 3)},
        share=period.share,
    )


def _overflows(traffic: Traffic) -> Iterator[Finding]:
    if not traffic.requests["failed"].any():
        return
    failures = traffic.frame("failures", unfitted=CONDITIONS["unfitted"])
    # A failed preflight blames no candidate, so it is never pooled with those that do.
    for _, rows in failures.groupby(["service", failures["error"] == "preflight_failed"]):
        if rows["subject"].nunique() > MAX_SUBJECTS:
            yield _overflow(traffic, rows)
        else:
            yield from (_overflow(traffic, own) for _, own in rows.groupby("subject", sort=False))


def _overflow(traffic: Traffic, failures: pd.DataFrame) -> Finding:
    """`failures` are rows of failures.sql for one service, the commonest first."""
    commonest = failures.iloc[0]
    pooled = failures["subject"].nunique() > 1
    subject = commonest["subject"]
    error = commonest["error"]
    count = int(failures["requests"].sum())
    shortfall = int(failures["shortfall"].fillna(0).max())
    if error == "preflight_failed":
        problem = "the compiled request is over the route's limit"
    else:
        culprit = f"{subject!r} (among others)" if pooled else repr(subject)
        problem = f"required candidate {culprit} does not fit, by up to {shortfall:,} tokens"
    outcome = "failed before the call"
    if unfitted := int(failures["unfitted"].sum()):
        outcome = (
            "went out unfitted"
            if unfitted == count
            else f"could not be fitted, and {unfitted:,} went out unfitted"
        )
    scope = replace(traffic.scope, services=(commonest["service"],))
    finding = report(
        traffic,
        scope,
        REQUIRED_OVERFLOW,
        subject,
        subset="overflowed_any" if pooled else f"overflowed:{subject}",
        message=f"{count:,} requests {outcome}: {problem}.",
        remedy="Shorten it or give it a fallback. Otherwise lower the reserves, or use a larger window.",
        evidence={"error": error, "largest_shortfall": shortfall},
    )
    during = within(traffic.requests, replace(scope, since=finding.since), traffic)
    finding.share = round(count / max(count, int(during["requests"].sum())), 4)
    if error == _LANE_ERROR:
        _advise_lane(traffic, finding, shortfall)
    return finding


def _advise_lane(traffic: Traffic, finding: Finding, shortfall: int) -> None:
    """Advise a bigger lane, if that lets the latest failed request through."""
    try:
        example = explain(traffic.reader, finding.example_id or "", near=finding.until)
    except LanescopeError:
        return
    blamed = example.request["error_candidate"]
    culprit = next((each for each in example.candidates if each.id == blamed), None)
    if example.policy is None or culprit is None:
        return
    # Selection stopped at the culprit, so its shortfall leaves out the required items behind it.
    behind = sum(
        each.token_count.tokens
        for each in example.candidates
        if each.required and each.lane == culprit.lane and each.original_position > culprit.original_position
    )
    size = round_up(example.policy.lanes[culprit.lane].max_tokens + shortfall + behind)
    fix = {"lanes": {culprit.lane: {"max_tokens": size}}}
    try:
        allocate(example.policy.override(fix), example.candidates)
    except LanescopeError as error:
        if error.code == _LANE_ERROR:  # Another of the lanes' limits is in the way, and the error names it.
            finding.remedy = f"In the latest, {error}"
        return
    finding.remedy = f"Raise lanes.{culprit.lane}.max_tokens to {size:,}, or shorten the item."
    finding.fix = fix
