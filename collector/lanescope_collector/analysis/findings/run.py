"""Runs every check, leaves out the findings that another one explains, and puts the worst first."""

from collections.abc import Collection
from datetime import datetime
from types import ModuleType

import pandas as pd

from lanescope_collector.analysis.agents import AGENT_TITLES
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.kinds import SEVERITIES, check_modules, kinds
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.store.reader import Reader


def doctor(reader: Reader, scope: Scope | None = None) -> list[Finding]:
    """Return what is wrong with the traffic, ordered by severity and then by cost."""
    return examine(Traffic(reader, scope))


def examine(traffic: Traffic, wanted: Collection[str] = ()) -> list[Finding]:
    """Do the work of `doctor` for a caller that already has the traffic. It may name the kinds that it wants."""
    findings = []
    for module in check_modules():
        if not wanted or any(kind.name in wanted for kind in module.KINDS):
            findings += _run_check(traffic, module)

    root_causes = []
    for finding in findings:
        if any(_explains(other, finding) for other in findings):
            continue
        if finding.severity == "info" and any(_explains(finding, other) for other in findings):
            # It is shown in place of a more severe symptom.
            finding.severity = "warning"
        root_causes.append(finding)
    return sorted(
        (finding for finding in root_causes if not wanted or finding.kind in wanted),
        key=lambda finding: (
            SEVERITIES.index(finding.severity),
            # An agent's user can change a setting at once, where a policy needs the proxy.
            bool(finding.fix) and finding.service in AGENT_TITLES,
            -(finding.cost_usd or 0),
            not finding.ongoing,
            -finding.requests,
        ),
    )


def _run_check(traffic: Traffic, module: ModuleType) -> list[Finding]:
    """Run one check. A problem that was already under way when the range began is told when it began."""
    findings = list(module.check(traffic))
    range_start = traffic.scope.since
    if range_start is None:
        return findings
    early_findings = [finding for finding in findings if _may_predate_range(traffic, finding)]
    if not early_findings:
        return findings

    over_all_time = {_identity(finding): finding for finding in module.check(traffic.from_the_start)}
    for finding in early_findings:
        whole = over_all_time.get(_identity(finding))
        if not (whole and whole.since and whole.until):
            continue
        if whole.since < range_start <= whole.until:
            finding.began = whole.since
            finding.release = whole.release
    return findings


def _identity(finding: Finding) -> tuple[str, str, str | None]:
    return finding.kind, finding.subject, finding.service


def _may_predate_range(traffic: Traffic, finding: Finding) -> bool:
    # Only the kinds that use a shared subset are incidents with a start. The others sum up the whole range.
    is_incident = isinstance(kinds()[finding.kind].subset, str)
    if not is_incident or not finding.since:
        return False
    return finding.since < _shortly_after_first_traffic(traffic, finding.service)


def _shortly_after_first_traffic(traffic: Traffic, service: str | None) -> datetime:
    """Return the time two buckets after the service's first traffic in the range."""
    first_buckets = []
    for series in (traffic.requests, traffic.calls):
        first_bucket = series.loc[series["service"] == service, "bucket"].min()
        if pd.notna(first_bucket):
            first_buckets.append(first_bucket)
    start_ns = min(first_buckets, default=traffic.extent[0])
    return from_ns(start_ns + 2 * traffic.width_ns)


def _explains(cause: Finding, effect: Finding) -> bool:
    """Return whether `effect` is only a symptom of `cause`."""
    if cause.service not in (None, effect.service):
        return False
    if _ends_before(cause, effect) or _ends_before(effect, cause):
        return False
    if effect.kind == "reserve_exhausted" and effect.subject == "safety":
        return cause.kind in ("counter_drift", "framing_offset")
    if cause.kind == "reserve_oversized" and effect.kind in ("lane_starvation", "oversized_item"):
        lane = effect.evidence
        window_is_the_limit = lane["mean_stranded"] == 0 or lane["mean_offered"] <= lane["max_tokens"]
        idle_covers_half_the_drops = 2 * cause.evidence["idle"] >= cause.evidence["mean_dropped"]
        return bool(window_is_the_limit and idle_covers_half_the_drops)
    return False


def _ends_before(first: Finding, second: Finding) -> bool:
    return first.until is not None and second.since is not None and first.until < second.since
