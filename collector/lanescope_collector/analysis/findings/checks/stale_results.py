"""Checks for old tool results that are resent on every call, where clearing them would save money."""

from collections.abc import Iterator

from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Clear
from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.subsets import SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.observed_policy import current_policy
from lanescope_collector.analysis.whatif.replay import replay
from lanescope_collector.wording import count, usd

STALE_RESULTS = Kind(
    name="stale_results",
    dollars="saved",
    severity="warning",
    subject="service",
    when="Clearing old tool results saves at least 10% of the input cost in a replay of the service's calls, "
    "or of a random sample of about 5,000",
    subset=SubsetDefinition(
        "calls", "service = {0} AND item_count IS NOT NULL", "a prompt of {0} was recorded"
    ),
    chart=Chart("Cost", ("cost",)),
)
KINDS = (STALE_RESULTS,)
# Clearing is advised if it saves this share of the input cost and this many dollars.
MIN_SAVING_SHARE = 0.1
MIN_SAVING_USD = 0.05
# How many requests to replay. An allocation is much slower to replay than a call that was only observed.
SAMPLED_CALLS = 5000
SAMPLED_ALLOCATIONS = 500
FIX = {"clear": {"when": "pays", "keep_steps": Clear().keep_steps}}


def check(traffic: Traffic) -> Iterator[Finding]:
    for service, parts in traffic.parts.groupby("service"):
        # Clearing cannot save more than the results cost, so skip the replay if they cost little.
        results_usd = parts.loc[parts["kind"] == "tool_result", "cost_usd"].sum()
        if results_usd >= max(MIN_SAVING_USD, MIN_SAVING_SHARE * parts["cost_usd"].sum()):
            scope = replace(traffic.scope, services=(str(service),))
            yield from _replay_with_clearing(traffic.within(scope), str(service))


def _replay_with_clearing(traffic: Traffic, service: str) -> Iterator[Finding]:
    """Replay one service's traffic with old tool results cleared, and report the saving if it is large enough."""
    try:
        policy, has_recorded_policy = current_policy(traffic)
        if policy.clear and policy.clear.when == "pays":
            return
        sample = SAMPLED_ALLOCATIONS if has_recorded_policy else SAMPLED_CALLS
        # The baseline is the same policy without the fix, so that the saving is due to clearing alone.
        result = replay(traffic.reader, policy.override(FIX), traffic.scope, baseline=policy, sample=sample)
    except LanescopeError:
        return
    share = result.share(result.saving_usd) or 0
    share_with_rereads = result.share(result.saving_with_rereads_usd) or 0
    if share < MIN_SAVING_SHARE or share_with_rereads <= 0 or (result.saving_usd or 0) < MIN_SAVING_USD:
        return

    if result.scaled:
        basis = f"as estimated by replaying a random {result.replayed:,} of {count(result.requests, 'call')}"
    else:
        basis = f"in a replay of {count(result.replayed, 'call')}"
    revisits = result.after["revisits"] or 0
    message = (
        f"Clearing old tool results would have saved {usd(result.saving_usd)}, {share:.0%} of the input cost, {basis}. "
        f"The agent asked again for a cleared result {count(revisits, 'time')}."
    )
    if revisits:
        message += f" With the cost of rereading, the saving is {share_with_rereads:.0%}."
    message += " A replay does not measure the quality of the answers."

    if has_recorded_policy:
        remedy = 'Add [clear] with when = "pays" to the policy.'
    else:
        remedy = (
            "Clear old results in batches, not on every call. `lanescope tune` suggests a policy for the proxy or "
            "`fit`, and the closest settings for Anthropic's context editing."
        )
    yield report(
        traffic,
        traffic.scope,
        STALE_RESULTS,
        service,
        message=message,
        remedy=remedy,
        evidence={
            "replayed": result.replayed,
            "cleared": result.after["cleared"],
            "revisits": revisits,
            "saving_with_rereads_usd": result.saving_with_rereads_usd,
        },
        fix=FIX,
        share=share,
        cost_usd=result.saving_usd,
    )
