"""The tables that the dashboard draws. Each figure is a ratio of two sums, named once in FIGURES."""

import math
from collections.abc import Sequence

import pandas as pd
from msgspec import Struct

from lanescope.vocabulary import LANES
from lanescope_collector.analysis.queries import Sql
from lanescope_collector.analysis.traffic import Traffic, from_ns


class Figure(Struct, frozen=True):
    label: str
    unit: str  # "share", "tokens", "error" (signed tokens) or "usd".
    table: str
    numerator: str
    denominator: str | None
    basis: str | None  # The column that counts the calls that it rests on.
    better: int  # 1 if higher is better, -1 if lower is, else 0.
    definition: str


def _reserve(name: str, use: str, ran_out: str, basis: str) -> dict[str, Figure]:
    label = f"{name.capitalize()} reserve"
    calls = f"{name}_calls"
    return {
        f"{name}_use": Figure(
            f"{label} use", "share", "calls", f"{name}_use", calls, calls, 0, f"The mean of {use}."
        ),
        f"{name}_out": Figure(
            f"{label} ran out",
            "share",
            "calls",
            f"{name}_out",
            basis,
            basis,
            -1,
            f"Calls in which {ran_out}.",
        ),
    }


FIGURES = {
    "starved": Figure(
        "Starved requests", "share", "requests", "starved", "requests", None, -1,
        "A lane starves when it loses a candidate for want of room and gets less than half of what it was offered.",
    ),
    "failed": Figure(
        "Failed allocations", "share", "requests", "failed", "requests", None, -1,
        "Requests that failed before the call, as when a required item does not fit.",
    ),
    "stranded": Figure(
        "Stranded tokens a request", "tokens", "requests", "stranded_tokens", "requests", None, -1,
        "Tokens that lane limits dropped although the window had room for them.",
    ),
    "lane_starved": Figure("Starved", "share", "lanes", "starved", "requests", None, -1, "Of the requests that used the lane."),
    "token_error": Figure(
        "Mean token error", "error", "exact_calls", "error_tokens", "error_calls", "error_calls", 0,
        "The provider's input count minus the prediction. Above 0 it eats the safety reserve. "
        "Estimates are left out, unless there is nothing else.",
    ),
    "token_hit_rate": Figure(
        "Token hit rate", "share", "calls", "cache_read_tokens", "cacheable_tokens", "cache_calls", 1,
        "Cache reads as a share of input, over the calls that report cache reads.",
    ),
    "prefix_hit_rate": Figure(
        "Prefix hit rate", "share", "calls", "prefix_hit_tokens", "prefix_tokens", "prefix_calls", 1,
        "The share of the stable prefix that the provider read from its cache.",
    ),
    "actual": Figure("Read from the cache", "share", "cache", "cache_read_tokens", "input_tokens", "calls", 1, ""),
    "reusable": Figure(
        "Reusable", "share", "cache", "reusable_tokens", "input_tokens", "calls", 1,
        "The share of input that repeated the start of an earlier call: what a perfect cache would have served.",
    ),
    "lost_usd": Figure(
        "Lost to misses", "usd", "cache", "lost_usd", None, None, -1,
        "What was paid for tokens that an earlier call also had, above their cached price. Priced models only.",
    ),
    "savings": Figure(
        "Saved by the cache", "usd", "calls", "savings_usd", None, "priced_calls", 1,
        "What cache reads saved, less what cache writes added, at list prices.",
    ),
    "cost": Figure("Cost", "usd", "calls", "cost_usd", None, "priced_calls", -1, "At list prices, or those in models.toml."),
    "input": Figure(
        "Mean input", "tokens", "calls", "input_tokens", "counted_calls", "counted_calls", 0,
        "As the provider counted it.",
    ),
    "overflows": Figure("Refused as too long", "share", "calls", "overflows", "calls", None, -1, "The share of calls."),
    "priced": Figure("With a known cost", "share", "calls", "priced_calls", "calls", None, 1, "They have usage and a price."),
    "agreement": Figure(
        "Reads foreseen", "share", "cache", "close_calls", "modelled_calls", None, 0,
        "The calls whose cache read the cache model foresaw to within 2% of their input.",
    ),
    "refused": Figure("Holds refused", "share", "spend", "refused", "holds", None, -1, "The balance was too low."),
    "overshot": Figure("Holds overshot", "share", "spend", "overshoots", "holds", None, -1, "The call cost more than was held."),
    **_reserve("output", "output tokens / the output cap", "the answer stopped for length", "output_calls"),
    **_reserve("protocol", "(provider input − selected tokens) / the reserve", "the token error was above 0", "error_calls"),
    **_reserve("safety", "positive token error / the reserve", "the error passed it, or the prompt overflowed", "allocated"),
}  # fmt: skip


# For each figure, the subset behind one of its marks and the column that counts it. `{}` is the mark's lane.
BEHIND = {
    "starved": ("any_starved", "starved"),
    "failed": ("failed", "failed"),
    "stranded": ("all", "requests"),
    "lane_starved": ("starved:{}", "starved"),
    "token_error": ("measured", "error_calls"),
    "token_hit_rate": ("cache_known", "cache_calls"),
    "prefix_hit_rate": ("prefix_known", "prefix_calls"),
    **dict.fromkeys(("actual", "reusable", "lost_usd", "agreement"), ("compared", "calls")),
    **dict.fromkeys(("savings", "cost", "priced"), ("calls", "calls")),
    "input": ("counted", "counted_calls"),
    "overflows": ("too_long", "overflows"),
    "refused": ("any_refused", "refused"),
    "overshot": ("overshot", "overshoots"),
    **{f"{name}_use": (f"{name}_known", f"{name}_calls") for name in ("output", "protocol", "safety")},
    **{f"{name}_out": (f"{name}_out", f"{name}_out") for name in ("output", "protocol", "safety")},
}


def subsets_behind(traffic: Traffic, name: str, lane: str = "") -> list[str]:
    exact = FIGURES[name].table == "exact_calls" and not only_estimates(traffic)
    return [BEHIND[name][0].replace("{}", lane), *["exact"] * exact]


class FigureValue(Struct, frozen=True):
    figure: Figure
    value: float | None
    change: float | None  # Against the previous period.
    coverage: float | None


def only_estimates(traffic: Traffic) -> bool:
    measured = traffic.calls[traffic.calls["error_calls"] > 0]
    return len(measured) > 0 and bool(measured["estimated"].all())


def _table(traffic: Traffic, figure: Figure) -> pd.DataFrame:
    if figure.table == "exact_calls":
        return (
            traffic.calls
            if only_estimates(traffic)
            else traffic.calls[~traffic.calls["estimated"].astype(bool)]
        )
    table: pd.DataFrame = getattr(traffic, figure.table)
    return table


def _value(rows: pd.DataFrame, figure: Figure) -> float | None:
    top = rows[figure.numerator].sum(min_count=1)
    bottom = rows[figure.denominator].sum() if figure.denominator else 1
    return None if pd.isna(top) or not bottom else float(top / bottom)


def reading(traffic: Traffic, name: str, previous: Traffic | None = None) -> FigureValue:
    """With no previous period, the change is from the earlier half of the range to the later."""
    figure = FIGURES[name]
    rows = _table(traffic, figure)
    value = after = _value(rows, figure)
    if previous:
        before = _value(_table(previous, figure), figure)
    else:
        later = rows["bucket"] >= sum(traffic.extent) // 2
        before = _value(rows[~later], figure)
        after = _value(rows[later], figure)
    calls = traffic.calls["calls"].sum() if figure.basis else 0
    coverage = float(rows[figure.basis].sum() / calls) if calls and figure.basis else None
    if name == "lost_usd" and rows["lost_tokens"].sum():
        coverage = float(1 - rows["unpriced_tokens"].sum() / rows["lost_tokens"].sum())
    return FigureValue(figure, value, None if before is None or after is None else after - before, coverage)


def previous_period(traffic: Traffic) -> Traffic | None:
    if (since := traffic.scope.since) is None:
        return None
    until = traffic.scope.until or from_ns(traffic.extent[1])
    return traffic.narrowed(since=since - (until - since), until=since)


def breakdown(traffic: Traffic, name: str, by: Sequence[str]) -> pd.DataFrame:
    """The figure as `value`, and the number of `rows` behind it, for each combination of `by` in which it is known."""
    figure = FIGURES[name]
    counted = BEHIND[name][1]
    columns = list({figure.numerator, figure.denominator or counted, counted})
    sums = _table(traffic, figure).groupby(list(by), dropna=False)[columns].sum(min_count=1)
    value = sums[figure.numerator] / (sums[figure.denominator] if figure.denominator else 1)
    return pd.DataFrame({"value": value, "rows": sums[counted]})[value.abs() < math.inf].reset_index()


def release_marks(traffic: Traffic) -> pd.DataFrame:
    """When each release began, unless it was there from the start."""
    rows = traffic.inventory[traffic.inventory["kind"] == "allocation"]
    first = rows.groupby(["service", "policy_release"])["first_ns"].min().sort_values().reset_index()
    first = first[first.duplicated("service") & (first["first_ns"] > traffic.extent[0])]
    return first.assign(time=pd.to_datetime(first["first_ns"] // 10**6, unit="ms", utc=True)).tail(8)


def token_flow(traffic: Traffic) -> pd.DataFrame:
    """Where each lane's tokens went: `selected`, or a drop reason."""
    kept = (
        traffic.lanes.groupby("lane")["selected_tokens"]
        .sum()
        .rename("tokens")
        .reset_index()
        .assign(outcome="selected")
    )
    dropped = (
        traffic.drops.groupby(["lane", "reason"])["tokens"]
        .sum()
        .reset_index()
        .rename(columns={"reason": "outcome"})
    )
    flow = pd.concat([kept, dropped])
    return flow[flow["tokens"] > 0].sort_values(
        "lane", key=lambda lanes: lanes.map(LANES.index), kind="stable"
    )


def drops_by_reason(traffic: Traffic) -> pd.DataFrame:
    drops = traffic.drops.groupby(["lane", "reason"])[["requests", "candidates", "tokens"]].sum()
    return drops.sort_values("candidates", ascending=False).reset_index()


def starved_by_service(traffic: Traffic) -> pd.DataFrame:
    rows = breakdown(traffic, "lane_starved", ["service", "lane"]).rename(
        columns={"rows": "requests", "value": "share"}
    )
    return rows[rows["requests"] > 0].sort_values("requests", ascending=False, ignore_index=True)


def stranded_by_lane(traffic: Traffic) -> pd.DataFrame:
    sums = traffic.lanes.groupby("lane")[["stranded_tokens", "stranded"]].sum()
    tokens = sums["stranded_tokens"] / max(1, traffic.requests["requests"].sum())
    return pd.DataFrame({"value": tokens, "rows": sums["stranded"]}).reset_index()


def lost_by_cause(traffic: Traffic) -> pd.DataFrame:
    """Dearest first. `unpriced_tokens` are lost tokens that `lost_usd` leaves out."""
    lost = traffic.cache.groupby("cause")[["calls", "lost_tokens", "lost_usd", "unpriced_tokens"]].sum(
        min_count=1
    )
    return (
        lost[lost["lost_tokens"] > 0].sort_values(["lost_usd", "lost_tokens"], ascending=False).reset_index()
    )


def most_dropped(traffic: Traffic) -> pd.DataFrame:
    return traffic.frame("most_dropped", traffic.recent, condition=Sql("TRUE"))


def prefixes(traffic: Traffic) -> pd.DataFrame:
    return traffic.frame("prefixes", traffic.recent)


def prefix_breakers(traffic: Traffic) -> pd.DataFrame:
    return traffic.frame("prefix_breakers", traffic.recent, condition=Sql("candidate_id IS NOT NULL"))


def held_and_used(traffic: Traffic) -> pd.DataFrame:
    return traffic.spend.groupby(["unit", "scope", "time"])[["held", "used", "settled"]].sum().reset_index()


def accounts(traffic: Traffic, scope: str, search: str = "") -> pd.DataFrame:
    """Those that are blocked come first. Every row has `found`, which counts past the limit."""
    rows = traffic.frame("accounts", scope=scope, search=search.strip().lower())
    return rows.assign(
        left=rows["budget"] - rows["spent"], use=rows["spent"] / rows["budget"].where(rows["budget"] > 0)
    )


def run_steps(traffic: Traffic, run: str) -> pd.DataFrame:
    steps = traffic.frame("run_steps", run=run)
    spent = steps["spent"].fillna(steps["used"].fillna(0).cumsum())
    return steps.assign(step=range(1, len(steps) + 1), left=steps["budget"] - spent)


def refusals(traffic: Traffic) -> pd.DataFrame:
    return traffic.frame("refusals")
