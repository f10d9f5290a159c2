"""Works out the figures in definitions.py, and builds the tables that the dashboard draws."""

import math
from collections.abc import Sequence

import pandas as pd
from msgspec import Struct

from lanescope.vocabulary import LANES
from lanescope_collector.analysis.queries import Sql
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.analysis.trends.definitions import FIGURES, Figure

MAX_RELEASE_MARKS = 8


def subsets_behind(traffic: Traffic, name: str, lane: str = "") -> list[str]:
    """Return the names of the subsets that, combined, list the requests behind a point of the figure's chart."""
    figure = FIGURES[name]
    subsets = [figure.subset.replace("{}", lane)]
    if figure.table == "exact_calls" and not only_estimates(traffic):
        subsets.append("exact")
    return subsets


class FigureValue(Struct, frozen=True):
    """The value of a figure for some traffic."""

    figure: Figure
    value: float | None
    # The difference from the previous period.
    change: float | None
    # The share of calls that the value is based on.
    coverage: float | None


def only_estimates(traffic: Traffic) -> bool:
    """Return whether some calls have a known token error, and all of them were predicted by an estimate."""
    measured = traffic.calls[traffic.calls["error_calls"] > 0]
    return len(measured) > 0 and bool(measured["estimated"].all())


def _table(traffic: Traffic, figure: Figure) -> pd.DataFrame:
    if figure.table != "exact_calls":
        table: pd.DataFrame = getattr(traffic, figure.table)
        return table
    if only_estimates(traffic):
        return traffic.calls
    return traffic.calls[~traffic.calls["estimated"].astype(bool)]


def _value(rows: pd.DataFrame, figure: Figure) -> float | None:
    numerator = rows[figure.numerator].sum(min_count=1)
    denominator = rows[figure.denominator].sum() if figure.denominator else 1
    if pd.isna(numerator) or not denominator:
        return None
    return float(numerator / denominator)


def reading(traffic: Traffic, name: str, previous: Traffic | None = None) -> FigureValue:
    """Return a figure's value, and its change since `previous`.

    Without `previous`, the change is from the first half of the range to the second.
    """
    figure = FIGURES[name]
    rows = _table(traffic, figure)
    value = _value(rows, figure)
    if previous:
        before = _value(_table(previous, figure), figure)
        after = value
    else:
        first_ns, last_ns = traffic.extent
        in_second_half = rows["bucket"] >= (first_ns + last_ns) // 2
        before = _value(rows[~in_second_half], figure)
        after = _value(rows[in_second_half], figure)
    change = None if before is None or after is None else after - before
    return FigureValue(figure=figure, value=value, change=change, coverage=_coverage(traffic, name, rows))


def _coverage(traffic: Traffic, name: str, rows: pd.DataFrame) -> float | None:
    if name == "lost_usd" and rows["lost_tokens"].sum():
        # This figure's coverage is the share of the lost tokens that have a price.
        return float(1 - rows["unpriced_tokens"].sum() / rows["lost_tokens"].sum())
    column = FIGURES[name].coverage_column
    if column is None:
        return None
    calls = traffic.calls["calls"].sum()
    return float(rows[column].sum() / calls) if calls else None


def previous_period(traffic: Traffic) -> Traffic | None:
    """Return the traffic of the equally long period just before this one, or None if the range has no start."""
    since = traffic.scope.since
    if since is None:
        return None
    until = traffic.scope.until or from_ns(traffic.extent[1])
    length = until - since
    return traffic.narrowed(since=since - length, until=since)


def breakdown(traffic: Traffic, name: str, by: Sequence[str]) -> pd.DataFrame:
    """Return a row for each combination of `by` for which the figure is known.

    `value` is the figure, and `rows` is the number of requests behind it.
    """
    figure = FIGURES[name]
    columns = {figure.numerator, figure.subset_size_column}
    if figure.denominator:
        columns.add(figure.denominator)
    groups = _table(traffic, figure).groupby(list(by), dropna=False)
    sums = groups[list(columns)].sum(min_count=1)
    denominator = sums[figure.denominator] if figure.denominator else 1
    value = sums[figure.numerator] / denominator
    is_finite = value.abs() < math.inf
    table = pd.DataFrame({"value": value, "rows": sums[figure.subset_size_column]})
    return table[is_finite].reset_index()


def release_marks(traffic: Traffic) -> pd.DataFrame:
    """Return the latest times in the range at which a service changed to a new release."""
    allocations = traffic.inventory[traffic.inventory["kind"] == "allocation"]
    starts = allocations.groupby(["service", "policy_release"])["first_ns"].min().sort_values().reset_index()
    follows_another = starts.duplicated("service")
    changes = starts[follows_another & (starts["first_ns"] > traffic.extent[0])]
    times = pd.to_datetime(changes["first_ns"] // 10**6, unit="ms", utc=True)
    return changes.assign(time=times).tail(MAX_RELEASE_MARKS)


def token_flow(traffic: Traffic) -> pd.DataFrame:
    """Return each lane's tokens by `outcome`, which is `selected` or a drop reason."""
    selected = traffic.lanes.groupby("lane")["selected_tokens"].sum().rename("tokens").reset_index()
    selected["outcome"] = "selected"
    dropped = traffic.drops.groupby(["lane", "reason"])["tokens"].sum().reset_index()
    dropped = dropped.rename(columns={"reason": "outcome"})
    flow = pd.concat([selected, dropped])
    flow = flow[flow["tokens"] > 0]
    return flow.sort_values("lane", key=lambda lanes: lanes.map(LANES.index), kind="stable")


def drops_by_reason(traffic: Traffic) -> pd.DataFrame:
    """Return the drops of each lane and reason, with the most dropped candidates first."""
    drops = traffic.drops.groupby(["lane", "reason"])[["requests", "candidates", "tokens"]].sum()
    return drops.sort_values("candidates", ascending=False).reset_index()


def starved_by_service(traffic: Traffic) -> pd.DataFrame:
    """Return the number and share of starved requests for each service and lane that has any."""
    rows = breakdown(traffic, "lane_starved", ["service", "lane"])
    rows = rows.rename(columns={"rows": "requests", "value": "share"})
    return rows[rows["requests"] > 0].sort_values("requests", ascending=False, ignore_index=True)


def stranded_by_lane(traffic: Traffic) -> pd.DataFrame:
    """Return each lane's stranded tokens per request as `value`, and the requests that had any as `rows`."""
    sums = traffic.lanes.groupby("lane")[["stranded_tokens", "stranded"]].sum()
    tokens = sums["stranded_tokens"] / max(1, traffic.requests["requests"].sum())
    return pd.DataFrame({"value": tokens, "rows": sums["stranded"]}).reset_index()


def lost_by_cause(traffic: Traffic) -> pd.DataFrame:
    """Return what each cause of cache misses lost, the most expensive first.

    `unpriced_tokens` are the lost tokens that `lost_usd` leaves out.
    """
    columns = ["calls", "lost_tokens", "lost_usd", "unpriced_tokens"]
    lost = traffic.cache.groupby("cause")[columns].sum(min_count=1)
    lost = lost[lost["lost_tokens"] > 0]
    return lost.sort_values(["lost_usd", "lost_tokens"], ascending=False).reset_index()


def most_dropped(traffic: Traffic) -> pd.DataFrame:
    """Return the candidates that the latest requests dropped most often."""
    return traffic.frame("most_dropped", traffic.recent, condition=Sql("TRUE"))


def prefixes(traffic: Traffic) -> pd.DataFrame:
    """Return the stable prefixes of the latest calls."""
    return traffic.frame("prefixes", traffic.recent)


def prefix_breakers(traffic: Traffic) -> pd.DataFrame:
    """Return the items that are blamed for the latest cache misses."""
    return traffic.frame("prefix_breakers", traffic.recent, condition=Sql("candidate_id IS NOT NULL"))
