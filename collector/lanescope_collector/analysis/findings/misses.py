"""The steps that the checks on cache misses share."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from msgspec.structs import replace

from lanescope_collector.analysis.agents import AGENT_TITLES
from lanescope_collector.analysis.findings.finding import FaultyPeriod, Finding, faulty_periods, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.episodes import DEFAULT_RATES, RateThresholds
from lanescope_collector.wording import count, usd

CACHE_CHART = Chart("Cache hits", ("actual", "reusable"))
# One miss in a long conversation can cost as much as ten hits. So rare misses are a finding too, if there are
# this many, and they cost both this many dollars and this share of the input cost.
MIN_RARE_MISSES = 3
MIN_LOST_USD = 1.0
MIN_LOST_SHARE = 0.05


def miss_periods(
    traffic: Traffic,
    matches: "pd.Series[bool]",
    *,
    by: Sequence[str] = (),
    rates: RateThresholds = DEFAULT_RATES,
) -> Iterator[FaultyPeriod]:
    """Yield, for each service and combination of `by`, the period in which some misses were frequent or expensive.

    `matches` selects those misses among the rows of `traffic.cache`. In a period's rows, the column `misses` counts them.
    """
    series = traffic.cache.assign(misses=traffic.cache["calls"].where(matches, 0))
    frequent = list(faulty_periods(traffic, series, hits="misses", total="calls", by=by, rates=rates))
    yield from frequent

    frequent_keys = [period.key for period in frequent]
    key_columns = ["service", *by]
    for key_values, rows in series.groupby(key_columns):
        key = dict(zip(key_columns, key_values, strict=True))
        missed = rows[rows["misses"] > 0]
        misses = int(missed["misses"].sum())
        if key in frequent_keys or misses < MIN_RARE_MISSES:
            continue
        if missed["lost_usd"].sum() >= max(MIN_LOST_USD, MIN_LOST_SHARE * input_cost(traffic, key)):
            scope = replace(traffic.scope, services=(key["service"],))
            yield FaultyPeriod(key=key, scope=scope, rows=rows, hits=misses, total=int(rows["calls"].sum()))


def cause_periods(traffic: Traffic, cause: str) -> Iterator[FaultyPeriod]:
    """Yield the periods of misses with one cause: for each model of an application, and for an agent as a whole."""
    has_cause = traffic.cache["cause"] == cause
    is_agent = traffic.cache["service"].isin(list(AGENT_TITLES))
    yield from miss_periods(traffic, has_cause & ~is_agent, by=["model"])
    yield from miss_periods(traffic, has_cause & is_agent)


def subject_of(period: FaultyPeriod) -> str:
    """Return the model of a period from `cause_periods`, or else its agent."""
    return str(period.key.get("model", period.key["service"]))


def input_cost(traffic: Traffic, key: dict[str, Any]) -> float:
    """Return the input cost of the calls whose columns have the values in `key`."""
    calls = traffic.calls
    matches = (calls[list(key)] == list(key.values())).all(axis=1)
    return float(calls.loc[matches, "input_cost_usd"].sum())


def share_of_calls(period: FaultyPeriod) -> str:
    """Return a phrase such as `12% of calls`, or `9 of 1,400 calls` if the share would look negligible."""
    if period.share >= 0.1:
        return f"{period.share:.0%} of calls"
    return f"{period.hits:,} of {count(period.total, 'call')}"


def affected_calls(period: FaultyPeriod) -> str:
    """Return a phrase such as `12% of calls to gpt-5`, for a period from `cause_periods`."""
    if model := period.key.get("model"):
        return f"{share_of_calls(period)} to {model}"
    return share_of_calls(period)


def report_misses(
    traffic: Traffic,
    period: FaultyPeriod,
    kind: Kind,
    subject: str,
    *,
    message: str,
    remedy: str,
    subset: str | None = None,
    fix: dict[str, Any] | None = None,
) -> Finding:
    """Build a finding for a period from `miss_periods`, and add what the misses cost to its message."""
    missed = period.rows[period.rows["misses"] > 0]
    lost_tokens = int(missed["lost_tokens"].sum())
    lost_usd = missed["lost_usd"].sum(min_count=1)
    misses_by_cause = missed.groupby("cause")["misses"].sum()
    causes = {str(cause): int(misses) for cause, misses in misses_by_cause.items()}

    loss = f"As a result, the cache did not serve {count(lost_tokens, 'reusable token')}"
    if pd.notna(lost_usd):
        some_are_unpriced = missed["lost_usd"].isna().any()
        amount = f"at least {usd(lost_usd)}" if some_are_unpriced else usd(lost_usd)
        loss += f", which cost {amount} extra"
    return report(
        traffic,
        period.scope,
        kind,
        subject,
        subset=subset,
        message=f"{message} {loss}.",
        remedy=remedy,
        evidence={"lost_tokens": lost_tokens, "causes": causes},
        fix=fix,
        share=period.share,
        hits=period.hits,
        cost_usd=lost_usd,
    )
