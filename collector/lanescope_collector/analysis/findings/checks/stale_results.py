"""Old tool results that are carried on every call, where clearing them would pay."""

from collections.abc import Iterator

from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Clear
from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.subsets import Rows
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.observed_policy import current_policy
from lanescope_collector.analysis.whatif.replay import replay
from lanescope_collector.wording import count, usd

STALE_RESULTS = Kind(
    name="stale_results",
    severity="warning",
    subject="service",
    when="In a replay of its calls, or of about 5,000 drawn at random, clearing old tool results saves a tenth of the input bill",
    subset=Rows("calls", "service = {0} AND item_count IS NOT NULL", "a prompt of {0} was recorded"),
    chart=Chart("Cost", ("cost",)),
)
KINDS = (STALE_RESULTS,)
WORTH_SHARE = 0.1
WORTH_USD = 0.05
OBSERVED_CALLS = 5000
ALLOCATIONS = 500
FIX = {"clear": {"when": "pays", "keep_steps": Clear().keep_steps}}


def check(traffic: Traffic) -> Iterator[Finding]:
    for service, parts in traffic.parts.groupby("service"):
        results = parts.loc[parts["kind"] == "tool_result", "cost_usd"].sum()
        if results >= max(WORTH_USD, WORTH_SHARE * parts["cost_usd"].sum()):
            yield from _replayed(
                traffic.within(replace(traffic.scope, services=(str(service),))), str(service)
            )


def _replayed(traffic: Traffic, service: str) -> Iterator[Finding]:
    try:
        policy, recorded = current_policy(traffic)
        if policy.clear and policy.clear.when == "pays":
            return
        # Against the same policy without it, so that no other change takes the credit.
        sample = ALLOCATIONS if recorded else OBSERVED_CALLS
        result = replay(traffic.reader, policy.override(FIX), traffic.scope, baseline=policy, sample=sample)
    except LanescopeError:
        return
    share = result.share(result.saving_usd) or 0
    with_rereads = result.share(result.saving_with_rereads_usd) or 0
    if share < WORTH_SHARE or with_rereads <= 0 or (result.saving_usd or 0) < WORTH_USD:
        return
    revisits = result.after["revisits"] or 0
    basis = f"in a replay of {count(result.replayed, 'call')}"
    if result.scaled:
        basis = f"as estimated by replaying a random {result.replayed:,} of {result.requests:,} calls"
    yield report(
        traffic,
        traffic.scope,
        STALE_RESULTS,
        service,
        message=f"Clearing old tool results would have saved {usd(result.saving_usd)}, {share:.0%} of the input bill, "
        f"{basis}. The agent went back to a cleared one {count(revisits, 'time')}"
        + f"; with rereads the saving is {with_rereads:.0%}" * bool(revisits)
        + ". A replay says nothing of the answers' quality.",
        remedy='Add [clear] with when = "pays" to the policy.'
        if recorded
        else "Clear old results many at a time, never on every call. `lanescope tune` gives a policy for the proxy or "
        "`fit`, and the nearest settings for Anthropic's context editing.",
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
