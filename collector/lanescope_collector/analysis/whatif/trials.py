"""The quick replays that a page shows. Of much traffic, they take a sample."""

from datetime import timedelta

from msgspec.structs import replace

from lanescope.selection.policy import Policy
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.observed_policy import current_policy
from lanescope_collector.analysis.whatif.replay import replay
from lanescope_collector.analysis.whatif.results import Replay

SAMPLE_REQUESTS = 5000
FIX_ALLOCATIONS = 1000


def trial(
    traffic: Traffic, policy: Policy, conversation: str | None = None, sample: int = SAMPLE_REQUESTS
) -> Replay:
    return replay(traffic.reader, policy, traffic.scope, sample=sample, conversation=conversation)


def affected(traffic: Traffic, finding: Finding) -> Traffic:
    """The finding's service, for as long as it lasted."""
    scope = replace(
        traffic.scope,
        services=(finding.service,) if finding.service else traffic.scope.services,
        since=max(filter(None, (finding.since, traffic.scope.since)), default=None),
        until=finding.until and finding.until + timedelta(milliseconds=1),
    )
    return traffic.within(scope)


def tested_fix(during: Traffic, finding: Finding) -> tuple[Policy, Replay]:
    current, recorded = current_policy(during)
    fixed = current.override(finding.fix | {"release": f"{current.release[:190]}-fix"})
    return fixed, trial(during, fixed, sample=FIX_ALLOCATIONS if recorded else SAMPLE_REQUESTS)


def services_by_cost(traffic: Traffic) -> list[str]:
    """The services."""
    bills = traffic.calls.groupby("service")["cost_usd"].sum()
    return sorted(set(traffic.inventory["service"]), key=lambda name: (-bills.get(name, 0), name))
