"""The quick replays that a page shows. Where there is much traffic, they take a sample."""

from datetime import timedelta

from msgspec.structs import replace

from lanescope.selection.policy import Policy
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.observed_policy import current_policy
from lanescope_collector.analysis.whatif.policy_text import suffixed_release
from lanescope_collector.analysis.whatif.replay import replay
from lanescope_collector.analysis.whatif.results import Replay

SAMPLE_REQUESTS = 5000
FIX_ALLOCATIONS = 1000


def trial(
    traffic: Traffic, policy: Policy, conversation: str | None = None, sample: int = SAMPLE_REQUESTS
) -> Replay:
    """Replay a sample of the traffic, or of one conversation, under `policy`."""
    return replay(traffic.reader, policy, traffic.scope, sample=sample, conversation=conversation)


def affected(traffic: Traffic, finding: Finding) -> Traffic:
    """Return the traffic of the finding's service, for as long as the finding lasted."""
    services = (finding.service,) if finding.service else traffic.scope.services
    starts = [start for start in (finding.since, traffic.scope.since) if start]
    # A scope excludes its end, and the finding's last call must be inside it.
    until = finding.until + timedelta(milliseconds=1) if finding.until else None
    scope = replace(traffic.scope, services=services, since=max(starts, default=None), until=until)
    return traffic.within(scope)


def tested_fix(during: Traffic, finding: Finding) -> tuple[Policy, Replay]:
    """Return the current policy with the finding's fix applied, and a replay of it."""
    current, is_recorded = current_policy(during)
    fixed = current.override(finding.fix | {"release": suffixed_release(current, "fix")})
    sample = FIX_ALLOCATIONS if is_recorded else SAMPLE_REQUESTS
    return fixed, trial(during, fixed, sample=sample)


def services_by_cost(traffic: Traffic) -> list[str]:
    """Return the names of the services, with the most expensive first."""
    bills = traffic.calls.groupby("service")["cost_usd"].sum()
    services = {*traffic.calls["service"], *traffic.requests["service"], *traffic.spend["service"]}
    return sorted(services, key=lambda name: (-bills.get(name, 0), name))
