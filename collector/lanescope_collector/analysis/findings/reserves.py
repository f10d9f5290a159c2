"""A reserve that runs out, or that sits idle while candidates are dropped."""

from collections.abc import Iterator

import pandas as pd

from lanescope_collector.analysis.findings.finding import Finding, Spell, report, round_up, spells
from lanescope_collector.analysis.tokens.advice import input_advice, needed_calls, output_advice
from lanescope_collector.analysis.traffic import Traffic

RISK = 0.02
HEADROOM = 1.25


def check(traffic: Traffic) -> Iterator[Finding]:
    for spell in spells(traffic, traffic.calls, [], "output_out", "calls"):
        advice = output_advice(_sample(traffic, spell), RISK)
        size = advice.current and round_up(
            max(
                2 * advice.current if advice.lower_bound else 0, HEADROOM * (advice.advised or advice.current)
            )
        )
        yield report(
            traffic, spell.scope, "output_out", "reserve_exhausted", "output",
            message=f"{spell.share:.0%} of answers were cut off at the output cap"
            + (f" of {advice.current:,}." if advice.current else "."),
            remedy=(f"Raise the output reserve to {size:,}" if size else "Raise the output cap")
            + " and look again, since a cut answer only shows a lower bound. Or ask for shorter answers.",
            evidence={"current": advice.current, "at_least": advice.advised, "calls": advice.calls},
            fix={"reserves": {"output": size}} if size and spell.rows["allocated"].any() else {},
            share=spell.share,
        )  # fmt: skip
    for spell in spells(traffic, traffic.calls, [], "safety_out", "allocated"):
        calls = _sample(traffic, spell)
        current, worst = calls["safety_reserve"].max(), calls["token_error"].max()
        size = round_up(HEADROOM * worst) if worst > current else None
        overflows = int(spell.rows["overflows"].sum())
        yield report(
            traffic, spell.scope, "safety_out", "reserve_exhausted", "safety",
            message=f"In {spell.share:.0%} of calls the provider counted more than the prediction and the safety reserve "
            f"together. It refused {overflows:,} as too long.",
            remedy=f"Raise reserves.safety to {size:,}." if size else "Check context_window and the counter against the route.",
            evidence={"overflows": overflows, "largest_error": None if pd.isna(worst) else int(worst)},
            fix={"reserves": {"safety": size}} if size else {},
            share=spell.share,
        )  # fmt: skip
    yield from _oversized(traffic)


def _sample(traffic: Traffic, spell: Spell) -> pd.DataFrame:
    calls, buckets = traffic.sample, spell.rows["bucket"]
    during = calls["start_ns"].between(buckets.min(), buckets.max() + traffic.width_ns)
    return pd.DataFrame(calls[during & (calls["service"] == spell.key["service"])])


def _oversized(traffic: Traffic) -> Iterator[Finding]:
    if not (traffic.drops["reason"] == "total_budget").any():
        return
    keys = ["bucket", "service", "policy_release"]
    full = (
        traffic.drops[traffic.drops["reason"] == "total_budget"]
        .groupby(keys)
        .agg(full=("requests", "max"), lost=("tokens", "sum"))
    )
    series = traffic.requests.join(full, on=keys).fillna({"full": 0, "lost": 0})
    for spell in spells(traffic, series, [], "full", "requests"):
        calls = _sample(traffic, spell)
        calls = calls[calls["policy_release"] == spell.rows.groupby("policy_release")["full"].sum().idxmax()]
        if len(calls) < needed_calls(RISK):
            continue
        capacity = spell.rows["capacity_tokens"].sum() / spell.total
        sizes = {
            advice: round_up(HEADROOM * advice.advised + 1)
            for advice in (
                output_advice(calls, RISK),
                *input_advice(calls[~calls["estimated"].astype(bool)], RISK),
            )
            if advice.advised is not None and advice.current and not advice.lower_bound
        }
        idle = {
            advice: (advice.current or 0) - size
            for advice, size in sizes.items()
            if 2 * size < (advice.current or 0)
        }
        if not idle or max(idle.values()) < 0.1 * capacity:
            continue
        advice = max(idle, key=idle.__getitem__)
        lost = spell.rows["lost"].sum() / spell.hits
        yield report(
            traffic, spell.scope, "window_full", "reserve_oversized", advice.reserve,
            message=f"The {advice.reserve} reserve is {advice.current:,} tokens, but {1 - RISK:.0%} of calls need "
            f"{advice.advised:,} or fewer. Meanwhile {spell.share:.0%} of requests drop candidates because the window is full.",
            remedy=f"Lower reserves.{advice.reserve} to {sizes[advice]:,}, which frees {idle[advice]:,} tokens for input.",
            evidence={"current": advice.current, "needed": advice.advised, "idle": idle[advice], "mean_dropped": round(lost)},
            fix={"reserves": {advice.reserve: sizes[advice]}},
            share=spell.share,
        )  # fmt: skip
