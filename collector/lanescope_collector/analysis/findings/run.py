"""Runs every check, leaves out what another finding explains, and puts the worst first."""

from datetime import datetime
from types import ModuleType

import pandas as pd

from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.kinds import SEVERITIES, check_modules, kinds
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.store.reader import Reader


def doctor(reader: Reader, scope: Scope | None = None) -> list[Finding]:
    """What is wrong with the traffic: the most severe first, and of those the dearest."""
    return examine(Traffic(reader, scope))


def examine(traffic: Traffic) -> list[Finding]:
    found = [finding for module in check_modules() for finding in _dated(traffic, module)]
    causes = [effect for effect in found if not any(_explains(cause, effect) for cause in found)]
    for cause in causes:
        if any(_explains(cause, effect) for effect in found) and cause.severity == "info":
            cause.severity = "warning"  # It stands for a worse symptom.
    return sorted(
        causes,
        key=lambda finding: (
            SEVERITIES.index(finding.severity),
            -(finding.cost_usd or 0),
            not finding.ongoing,
            -finding.requests,
        ),
    )


def _dated(traffic: Traffic, module: ModuleType) -> list[Finding]:
    """An incident that was under way when the range began is given the time at which it really did."""
    found = list(module.check(traffic))
    since = traffic.scope.since
    if since is None or not (
        incidents := [each for each in found if isinstance(kinds()[each.kind].subset, str)]
    ):
        return found
    if not (
        early := [
            each for each in incidents if each.since and each.since < _settled_in(traffic, each.service)
        ]
    ):
        return found
    longer = {(each.kind, each.subject, each.service): each for each in module.check(traffic.from_the_start)}
    for each in early:
        whole = longer.get((each.kind, each.subject, each.service))
        if whole and whole.since and whole.until and whole.since < since <= whole.until:
            each.since = whole.since
            each.release = whole.release
    return found


def _settled_in(traffic: Traffic, service: str | None) -> datetime:
    """A little after the service's first traffic in the range."""
    starts = [
        rows.loc[rows["service"] == service, "bucket"].min() for rows in (traffic.requests, traffic.calls)
    ]
    return from_ns(
        min((each for each in starts if pd.notna(each)), default=traffic.extent[0]) + 2 * traffic.width_ns
    )


def _explains(cause: Finding, effect: Finding) -> bool:
    if cause.service not in (None, effect.service):
        return False
    if _ends_before(cause, effect) or _ends_before(effect, cause):
        return False
    if (effect.kind, effect.subject) == ("reserve_exhausted", "safety"):
        return cause.kind in ("counter_drift", "framing_offset")
    if cause.kind == "reserve_oversized" and effect.kind in ("lane_starvation", "oversized_item"):
        lane = effect.evidence
        window_is_the_limit = lane["mean_stranded"] == 0 or lane["mean_offered"] <= lane["max_tokens"]
        return bool(window_is_the_limit and 2 * cause.evidence["idle"] >= cause.evidence["mean_dropped"])
    return False


def _ends_before(first: Finding, second: Finding) -> bool:
    return first.until is not None and second.since is not None and first.until < second.since
