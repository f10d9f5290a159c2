"""Checks for the settings of a coding agent that would have cut its bill."""

from collections.abc import Iterator

from msgspec.structs import asdict, replace

from lanescope_collector.analysis.findings.checks.lifetimes import CACHE_LIFETIME
from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.subsets import SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.setting_advice import advise, agents_in

_RECORDED_PROMPTS = SubsetDefinition(
    "calls", "service = {0} AND item_count IS NOT NULL", "a prompt of {0} was recorded"
)
LATE_COMPACTION = Kind(
    name="late_compaction",
    dollars="saved",
    severity="warning",
    subject="agent",
    when="Compacting sooner saves at least 5% of the input cost in a replay, after the cost of the compactions",
    subset=_RECORDED_PROMPTS,
    chart=Chart("Cost", ("cost",)),
)
LONG_RESULTS = Kind(
    name="long_results",
    dollars="saved",
    severity="info",
    subject="agent",
    when="A cap on each tool result could save at least 5% of the input cost",
    subset=_RECORDED_PROMPTS,
    chart=Chart("Cost", ("cost",)),
)
KINDS = (LATE_COMPACTION, LONG_RESULTS, CACHE_LIFETIME)
_KIND_OF_LEVER = {"compaction": LATE_COMPACTION, "result_cap": LONG_RESULTS, "cache_lifetime": CACHE_LIFETIME}


def check(traffic: Traffic) -> Iterator[Finding]:
    for service in agents_in(traffic):
        for advice in advise(traffic, service):
            yield report(
                traffic,
                replace(traffic.scope, services=(service,)),
                _KIND_OF_LEVER[advice.lever],
                service,
                subset=LATE_COMPACTION.subset_of(service),
                message=advice.in_words(),
                remedy=advice.remedy,
                evidence={**asdict(advice.settings), "replayed": advice.replayed},
                share=advice.saving_share,
                cost_usd=advice.saving_usd,
            )
