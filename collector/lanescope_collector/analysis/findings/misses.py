"""The steps that the checks on cache misses share."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import FaultyPeriod, Finding, faulty_periods, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import usd

CHART = Chart("Cache hits", ("actual", "reusable"))
# One miss of a long agent's can cost as much as ten hits, so a rare miss is a finding too, if it is this dear.
DEAR_SHARE = 0.05
DEAR_USD = 1.0
DEAR_CALLS = 3


def miss_periods(
    traffic: Traffic, matches: "pd.Series[bool]", *by: str, **rates: float
) -> Iterator[FaultyPeriod]:
    """For each service and combination of `by`, where these misses were common or, failing that, dear."""
    series = traffic.cache.assign(hits=traffic.cache["calls"].where(matches, 0))
    common = list(faulty_periods(traffic, series, by, "hits", "calls", **rates))
    yield from common
    keys = ["service", *by]
    for values, rows in series.groupby(keys):
        key = dict(zip(keys, values, strict=True))
        missed = rows[rows["hits"] > 0]
        lost = missed["lost_usd"].sum()
        dear = (
            lost >= max(DEAR_USD, DEAR_SHARE * input_cost(traffic, key))
            and missed["hits"].sum() >= DEAR_CALLS
        )
        if dear and all(period.key != key for period in common):
            scope = replace(traffic.scope, services=(key["service"],))
            yield FaultyPeriod(key, scope, rows, int(missed["hits"].sum()), int(rows["calls"].sum()))


def input_cost(traffic: Traffic, key: dict[str, Any]) -> float:
    calls = traffic.calls
    return float(calls.loc[(calls[list(key)] == list(key.values())).all(axis=1), "input_cost_usd"].sum())


def some_calls(period: FaultyPeriod) -> str:
    """Such as `12% of calls`, or `9 of 1,400 calls` for a share that would sound like nothing."""
    return (
        f"{period.share:.0%} of calls"
        if period.share >= 0.1
        else f"{period.hits:,} of {period.total:,} calls"
    )


def report_misses(
    traffic: Traffic, period: FaultyPeriod, kind: Kind, subject: str, *, message: str, **more: Any
) -> Finding:
    missed = period.rows[period.rows["hits"] > 0]
    lost = int(missed["lost_tokens"].sum())
    lost_usd = missed["lost_usd"].sum(min_count=1)
    causes = {str(cause): int(calls) for cause, calls in missed.groupby("cause")["hits"].sum().items()}
    money = ""
    if pd.notna(lost_usd):
        money = f", or {'at least ' * bool(missed['lost_usd'].isna().any())}{usd(lost_usd)}"
    return report(
        traffic,
        period.scope,
        kind,
        subject,
        message=f"{message} That lost {lost:,} cached tokens{money}.",
        evidence={"lost_tokens": lost, "causes": causes},
        share=period.share,
        hits=period.hits,
        cost_usd=lost_usd,
        **more,
    )
