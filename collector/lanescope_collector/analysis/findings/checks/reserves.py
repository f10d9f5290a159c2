"""A reserve that runs out, or that sits idle while candidates are dropped."""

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

RESERVE_EXHAUSTED = Kind(
    name="reserve_exhausted",
    severity="warning",
    subject="reserve",
    when="Answers are cut, or errors pass the safety reserve",
    subset="{}_out",
    chart=Chart("How often it ran out", ("{}_out",)),
)
RESERVE_OVERSIZED = Kind(
    name="reserve_oversized",
    severity="info",
    subject="reserve",
    when="Over half of it, and a tenth of the capacity, is idle while the window drops",
    subset="window_full",
    chart=Chart("Lane starvation", ("lane_starved",), "lane"),
)
KINDS = (
    RESERVE_EXHAUSTED,
    RESERVE_OVERSIZED,
)
RISK = 0.02
HEADROOM = 1.25


def check(traffic: Traffic) -> Iterator[Finding]:
    for period in faulty_periods(traffic, traffic.calls, [], "output_out", "calls"):
        yield _output_exhausted(traffic, period)
    for period in faulty_periods(traffic, traffic.calls, [], "safety_out", "allocated"):
        yield _safety_exhausted(traffic, period)
    for period in _full_window_periods(traffic):
        if finding := _oversized(traffic, period):
            yield finding


def _output_exhausted(traffic: Traffic, period: FaultyPeriod) -> Finding:
    advice = output_advice(_sample(traffic, period), RISK)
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
    return report(
        traffic,
        period.scope,
        RESERVE_EXHAUSTED,
        "output",
        message=f"{period.share:.0%} of answers were cut off at {cap}.",
        remedy=f"{action} and look again, since a cut answer only shows a lower bound. "
        "Or ask for shorter answers.",
        evidence={"current": advice.current, "at_least": advice.advised, "calls": advice.calls},
        fix=fix,
        share=period.share,
    )


def _safety_exhausted(traffic: Traffic, period: FaultyPeriod) -> Finding:
    calls = _sample(traffic, period)
    worst = calls["token_error"].max()
    overflows = int(period.rows["overflows"].sum())
    remedy = "Check context_window and the counter against the route."
    fix = {}
    if worst > calls["safety_reserve"].max():
        size = round_up(HEADROOM * worst)
        remedy = f"Raise reserves.safety to {size:,}."
        fix = {"reserves": {"safety": size}}
    return report(
        traffic,
        period.scope,
        RESERVE_EXHAUSTED,
        "safety",
        message=f"In {period.share:.0%} of calls the provider counted more than the prediction and the "
        f"safety reserve together. It refused {overflows:,} as too long.",
        remedy=remedy,
        evidence={"overflows": overflows, "largest_error": None if pd.isna(worst) else int(worst)},
        fix=fix,
        share=period.share,
    )


def _full_window_periods(traffic: Traffic) -> Iterator[FaultyPeriod]:
    drops = traffic.drops[traffic.drops["reason"] == "total_budget"]
    if drops.empty:
        return
    keys = ["bucket", "service", "policy_release"]
    full = drops.groupby(keys).agg(full=("requests", "max"), lost=("tokens", "sum"))
    series = traffic.requests.join(full, on=keys).fillna({"full": 0, "lost": 0})
    yield from faulty_periods(traffic, series, [], "full", "requests")


def _oversized(traffic: Traffic, period: FaultyPeriod) -> Finding | None:
    calls = _sample(traffic, period)
    fullest_release = period.rows.groupby("policy_release")["full"].sum().idxmax()
    calls = calls[calls["policy_release"] == fullest_release]
    if len(calls) < needed_calls(RISK):
        return None
    counted = calls[~calls["estimated"].astype(bool)]
    advice = max([output_advice(calls, RISK), *input_advice(counted, RISK)], key=_idle_tokens)
    idle = _idle_tokens(advice)
    capacity = period.rows["capacity_tokens"].sum() / period.total
    if not advice.current or idle < 0.1 * capacity:
        return None
    size = advice.current - idle
    sizes = {advice.reserve: size}
    if advice.reserve == "output" and (reasoning := _reasoning_reserve(traffic, period)):
        smaller = reasoning * size // advice.current
        sizes = {"output": size - smaller, "reasoning": smaller}
    lowered = " and ".join(f"reserves.{name} to {tokens:,}" for name, tokens in sizes.items())
    return report(
        traffic,
        period.scope,
        RESERVE_OVERSIZED,
        advice.reserve,
        message=f"The {advice.reserve} reserve is {advice.current:,} tokens, "
        f"but {1 - RISK:.0%} of calls need {advice.advised:,} or fewer. "
        f"Meanwhile {period.share:.0%} of requests drop candidates because the window is full.",
        remedy=f"Lower {lowered}, which frees {idle:,} tokens for input.",
        evidence={
            "current": advice.current,
            "needed": advice.advised,
            "idle": idle,
            "mean_dropped": round(period.rows["lost"].sum() / period.hits),
        },
        fix={"reserves": sizes},
        share=period.share,
    )


def _idle_tokens(advice: Advice) -> int:
    """What the reserve could give up, or 0 unless that is over half of it."""
    if advice.advised is None or not advice.current or advice.lower_bound:
        return 0
    size = round_up(HEADROOM * advice.advised + 1)
    return advice.current - size if 2 * size < advice.current else 0


def _reasoning_reserve(traffic: Traffic, period: FaultyPeriod) -> int:
    """Calls record only the output cap, which is this and the output reserve together."""
    policy = latest_policy(traffic.within(period.scope))
    return policy.reserves.reasoning if policy else 0


def _sample(traffic: Traffic, period: FaultyPeriod) -> pd.DataFrame:
    calls = traffic.sample
    buckets = period.rows["bucket"]
    during = calls["start_ns"].between(buckets.min(), buckets.max() + traffic.width_ns)
    if period.scope.releases:  # The release that mended it may begin in the period's last bucket.
        during &= calls["policy_release"].isin(period.scope.releases)
    return pd.DataFrame(calls[during & (calls["service"] == period.key["service"])])
