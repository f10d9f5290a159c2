"""Checks for a reserve that runs out, or that stays unused while candidates are dropped."""

from collections.abc import Iterator

import pandas as pd

from lanescope_collector.analysis.findings.finding import (
    FaultyPeriod,
    Finding,
    faulty_periods,
    report,
    round_up,
)
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.tokens.advice import Advice, input_advice, needed_calls, output_advice
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count

RESERVE_EXHAUSTED = Kind(
    name="reserve_exhausted",
    severity="warning",
    subject="reserve",
    when="Answers are cut off at the output cap, or the token error exceeds the safety reserve",
    subset="{}_out",
    chart=Chart("How often the reserve ran out", ("{}_out",)),
)
RESERVE_OVERSIZED = Kind(
    name="reserve_oversized",
    severity="info",
    subject="reserve",
    when="A full window drops candidates while over half of the reserve, and 10% of the input capacity, is unused",
    subset="window_full",
    chart=Chart("Lane starvation", ("lane_starved",), by="lane"),
)
KINDS = (
    RESERVE_EXHAUSTED,
    RESERVE_OVERSIZED,
)
# An advised reserve covers all but this share of the calls, and is then multiplied by HEADROOM.
RISK = 0.02
HEADROOM = 1.25
# An output cap counts as raised once this many calls in a row have had a higher one.
RECENT_CALLS = 10


def check(traffic: Traffic) -> Iterator[Finding]:
    for period in faulty_periods(traffic, traffic.calls, hits="output_out", total="calls"):
        yield _output_exhausted(traffic, period)
    for period in faulty_periods(traffic, traffic.calls, hits="safety_out", total="allocated"):
        yield _safety_exhausted(traffic, period)
    for period in _full_window_periods(traffic):
        if finding := _oversized(traffic, period):
            yield finding


def _output_exhausted(traffic: Traffic, period: FaultyPeriod) -> Finding:
    calls = _sampled_calls(traffic, period)
    cut_calls = calls[calls["output_truncated"].eq(True) & calls["output_cap"].notna()]
    was_raised = False
    if len(cut_calls):
        # The cap can change within one release, and only the one at which answers were last cut is at fault.
        last_cut = cut_calls.iloc[-1]
        calls = calls[calls["output_cap"] == last_cut["output_cap"]]
        sample = traffic.sample
        is_same_route = (sample["service"] == last_cut["service"]) & (sample["model"] == last_cut["model"])
        later_caps = sample.loc[is_same_route & (sample["start_ns"] > last_cut["start_ns"]), "output_cap"]
        was_raised = bool((later_caps.tail(RECENT_CALLS) > last_cut["output_cap"]).sum() == RECENT_CALLS)
    advice = output_advice(calls, RISK)
    cap = "the output cap"
    action = "Raise the output cap"
    fix = {}
    if advice.current:
        wanted = HEADROOM * (advice.advised or advice.current)
        if advice.lower_bound:
            wanted = max(wanted, 2 * advice.current)
        size = round_up(wanted - _reasoning_reserve(traffic, period))
        cap = f"the output cap of {advice.current:,}"
        action = f"Raise the output reserve to {size:,}"
        if period.rows["allocated"].any():
            fix = {"reserves": {"output": size}}
    remedy = f"{action} and check again, since a truncated answer does not show its full length. Or ask for shorter answers."
    if was_raised:
        remedy = (
            "None is needed: the cap has been raised since, and no answer has been cut off at the new one."
        )
        fix = {}
    return report(
        traffic,
        period.scope,
        RESERVE_EXHAUSTED,
        "output",
        message=f"{period.share:.0%} of answers were cut off at {cap}.",
        remedy=remedy,
        evidence={"current": advice.current, "at_least": advice.advised, "calls": advice.calls},
        fix=fix,
        share=period.share,
    )


def _safety_exhausted(traffic: Traffic, period: FaultyPeriod) -> Finding:
    calls = _sampled_calls(traffic, period)
    largest_error = calls["token_error"].max()
    overflows = int(period.rows["overflows"].sum())
    remedy = "Check context_window and the counter against the route."
    fix = {}
    if largest_error > calls["safety_reserve"].max():
        size = round_up(HEADROOM * largest_error)
        remedy = f"Raise reserves.safety to {size:,}."
        fix = {"reserves": {"safety": size}}
    return report(
        traffic,
        period.scope,
        RESERVE_EXHAUSTED,
        "safety",
        message=f"In {period.share:.0%} of calls, the provider counted more than the prediction plus the "
        f"safety reserve. It refused {count(overflows, 'prompt')} as too long.",
        remedy=remedy,
        evidence={
            "overflows": overflows,
            "largest_error": None if pd.isna(largest_error) else int(largest_error),
        },
        fix=fix,
        share=period.share,
    )


def _full_window_periods(traffic: Traffic) -> Iterator[FaultyPeriod]:
    """Yield the periods in which many requests dropped candidates because the window was full."""
    drops = traffic.drops[traffic.drops["reason"] == "total_budget"]
    if drops.empty:
        return
    keys = ["bucket", "service", "policy_release"]
    full = drops.groupby(keys).agg(full=("requests", "max"), dropped_tokens=("tokens", "sum"))
    series = traffic.requests.join(full, on=keys).fillna({"full": 0, "dropped_tokens": 0})
    yield from faulty_periods(traffic, series, hits="full", total="requests")


def _oversized(traffic: Traffic, period: FaultyPeriod) -> Finding | None:
    """Report the reserve with the most unused tokens, if they are at least 10% of the input capacity."""
    calls = _sampled_calls(traffic, period)
    worst_release = period.rows.groupby("policy_release")["full"].sum().idxmax()
    calls = calls[calls["policy_release"] == worst_release]
    if len(calls) < needed_calls(RISK):
        return None
    exactly_counted = calls[~calls["estimated"].astype(bool)]
    all_advice = [output_advice(calls, RISK), *input_advice(exactly_counted, RISK)]
    advice = max(all_advice, key=_idle_tokens)
    idle = _idle_tokens(advice)
    capacity = period.rows["capacity_tokens"].sum() / period.total
    if not advice.current or idle < 0.1 * capacity:
        return None
    size = advice.current - idle
    sizes = {advice.reserve: size}
    reasoning = _reasoning_reserve(traffic, period) if advice.reserve == "output" else 0
    if reasoning:
        # The output cap is the sum of two reserves, so both shrink in proportion.
        new_reasoning = reasoning * size // advice.current
        sizes = {"output": size - new_reasoning, "reasoning": new_reasoning}
    lowered = " and ".join(f"reserves.{name} to {tokens:,}" for name, tokens in sizes.items())
    return report(
        traffic,
        period.scope,
        RESERVE_OVERSIZED,
        advice.reserve,
        message=f"The {advice.reserve} reserve is {advice.current:,} tokens, "
        f"but {1 - RISK:.0%} of calls need {advice.advised:,} or fewer. "
        f"Meanwhile {period.share:.0%} of requests drop candidates because the window is full.",
        remedy=f"Lower {lowered}, which frees {count(idle, 'token')} for input.",
        evidence={
            "current": advice.current,
            "needed": advice.advised,
            "idle": idle,
            "mean_dropped": round(period.rows["dropped_tokens"].sum() / period.hits),
        },
        fix={"reserves": sizes},
        share=period.share,
    )


def _idle_tokens(advice: Advice) -> int:
    """Return how many tokens the reserve could give up, or 0 if that is no more than half of it."""
    if advice.advised is None or not advice.current or advice.lower_bound:
        return 0
    size = round_up(HEADROOM * advice.advised + 1)
    return advice.current - size if 2 * size < advice.current else 0


def _reasoning_reserve(traffic: Traffic, period: FaultyPeriod) -> int:
    """Return the policy's reasoning reserve. Calls record only the output cap, which includes it."""
    policy = latest_policy(traffic.within(period.scope))
    return policy.reserves.reasoning if policy else 0


def _sampled_calls(traffic: Traffic, period: FaultyPeriod) -> pd.DataFrame:
    """Return the calls of `traffic.sample` that belong to the period."""
    calls = traffic.sample
    buckets = period.rows["bucket"]
    in_period = calls["start_ns"].between(buckets.min(), buckets.max() + traffic.width_ns)
    if period.scope.releases:
        # The release that fixed the problem may begin in the period's last bucket.
        in_period &= calls["policy_release"].isin(period.scope.releases)
    return pd.DataFrame(calls[in_period & (calls["service"] == period.key["service"])])
