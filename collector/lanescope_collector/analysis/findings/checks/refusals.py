"""Checks for requests that are refused before the call: a required item does not fit, or a budget has run out."""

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
    rows_in_scope,
)
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.inspection.explanation import explain
from lanescope_collector.analysis.subsets import CONDITIONS
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.episodes import RateThresholds
from lanescope_collector.wording import count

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
    when="Calls are refused because a budget has run out",
    subset="refused:{}",
    chart=Chart("Holds refused", ("refused",)),
)
KINDS = (
    REQUIRED_OVERFLOW,
    BUDGET_EXHAUSTION,
)
# If more of a service's candidates fail than this (turn:12, turn:14 and so on), they are reported as one finding.
MAX_SUBJECTS = 3
REFUSAL_RATES = RateThresholds(usual=0.002, faulty=0.02)
_RAISE_RUN_BUDGET = "Raise RunBudget's limit, or shorten the loop."
_RAISE_TENANT_BUDGET = "Raise the limit with `lanescope budget set`."
_LANE_ERROR = "required_lane_budget_exceeded"


def check(traffic: Traffic) -> Iterator[Finding]:
    yield from _overflows(traffic)
    periods = faulty_periods(
        traffic, traffic.spend, hits="refused", total="holds", by=["scope"], rates=REFUSAL_RATES
    )
    for period in periods:
        yield _exhaustion(traffic, period)


def _exhaustion(traffic: Traffic, period: FaultyPeriod) -> Finding:
    payer = period.key["scope"]
    remedy = _RAISE_RUN_BUDGET if payer == "run" else _RAISE_TENANT_BUDGET
    used_share = period.rows["used"].sum() / max(period.rows["held"].sum(), 1e-9)
    if 0 < used_share < 0.7:
        remedy += (
            f" Calls use only {used_share:.0%} of the budget that is held for them, "
            "so a smaller output reserve would admit more calls."
        )
    return report(
        traffic,
        period.scope,
        BUDGET_EXHAUSTION,
        payer,
        message=f"A {payer}'s budget had run out, so it refused {count(period.hits, 'call')} ({period.share:.0%}).",
        remedy=remedy,
        evidence={"refused": period.hits, "holds": period.total, "used_of_held": round(float(used_share), 3)},
        share=period.share,
    )


def _overflows(traffic: Traffic) -> Iterator[Finding]:
    if not traffic.requests["failed"].any():
        return
    failures = traffic.frame("failures", unfitted=CONDITIONS["unfitted"])
    # A failed preflight blames no candidate, so it never shares a finding with the failures that do.
    is_preflight = failures["error"] == "preflight_failed"
    for _, service_failures in failures.groupby(["service", is_preflight]):
        if service_failures["subject"].nunique() > MAX_SUBJECTS:
            yield _overflow(traffic, service_failures)
        else:
            # A message's id is only its place in a history, so all messages that do not fit are one problem.
            subjects = service_failures["subject"].str.replace(r"^turn:\d+$", "turn", regex=True)
            for _, subject_failures in service_failures.groupby(subjects, sort=False):
                yield _overflow(traffic, subject_failures)


def _overflow(traffic: Traffic, failures: pd.DataFrame) -> Finding:
    """Build one finding from rows of failures.sql. They belong to one service, and the most frequent comes first."""
    most_frequent = failures.iloc[0]
    subject = most_frequent["subject"]
    error = most_frequent["error"]
    several_subjects = failures["subject"].nunique() > 1
    failed = int(failures["requests"].sum())
    shortfall = int(failures["shortfall"].fillna(0).max())
    scope = replace(traffic.scope, services=(most_frequent["service"],))

    if error == "preflight_failed":
        problem = "the rendered request is over the route's limit"
    else:
        candidate = f"{subject!r} (among others)" if several_subjects else repr(subject)
        problem = f"required candidate {candidate} does not fit, by up to {count(shortfall, 'token')}"
    outcome = _describe_outcome(failed=failed, unfitted=int(failures["unfitted"].sum()), shadow=scope.shadow)
    finding = report(
        traffic,
        scope,
        REQUIRED_OVERFLOW,
        subject,
        subset="overflowed_any" if several_subjects else f"overflowed:{subject}",
        message=f"{count(failed, 'request')} {outcome}: {problem}.",
        remedy="Shorten the content or give it a fallback. Otherwise lower the reserves, or use a larger window.",
        evidence={"error": error, "largest_shortfall": shortfall},
    )
    since_first_failure = rows_in_scope(traffic.requests, replace(scope, since=finding.since), traffic)
    requests = max(failed, int(since_first_failure["requests"].sum()))
    finding.share = round(failed / requests, 4)
    if error == _LANE_ERROR:
        _advise_lane(traffic, finding, shortfall)
    return finding


def _describe_outcome(*, failed: int, unfitted: int, shadow: bool) -> str:
    """Say what happened to the requests that did not fit. `unfitted` of them were sent unchanged."""
    if shadow:
        # A failure in shadow does not stop the call.
        return "would have failed"
    if not unfitted:
        return "failed before the call"
    if unfitted == failed:
        return "went out unfitted"
    return f"could not be fitted, and {unfitted:,} went out unfitted"


def _advise_lane(traffic: Traffic, finding: Finding, shortfall: int) -> None:
    """Change the finding's remedy to a bigger lane, if the latest failed request would then fit."""
    try:
        example = explain(traffic.reader, finding.example_id or "", near=finding.until)
    except LanescopeError:
        return
    blamed_id = example.request["error_candidate"]
    blamed = next((candidate for candidate in example.candidates if candidate.id == blamed_id), None)
    if example.policy is None or blamed is None:
        return
    # Selection stopped at the blamed candidate, so the shortfall leaves out the lane's later required candidates.
    later_tokens = 0
    for candidate in example.candidates:
        is_later = candidate.original_position > blamed.original_position
        if candidate.required and candidate.lane == blamed.lane and is_later:
            later_tokens += candidate.token_count.tokens
    size = round_up(example.policy.lanes[blamed.lane].max_tokens + shortfall + later_tokens)
    fix = {"lanes": {blamed.lane: {"max_tokens": size}}}
    try:
        allocate(example.policy.override(fix), example.candidates)
    except LanescopeError as error:
        if error.code == _LANE_ERROR:
            # The request exceeds another lane limit too, and the error names that limit.
            finding.remedy = f"In the latest request, {error}"
        return
    finding.remedy = f"Raise lanes.{blamed.lane}.max_tokens to {size:,}, or shorten the item."
    finding.fix = fix
