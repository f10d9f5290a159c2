"""The record of a finding, and the steps that all checks share to detect and report one."""

import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from lanescope_collector.analysis.findings.kinds import Dollars, Kind, Severity, subset_named
from lanescope_collector.analysis.queries import Scope, render
from lanescope_collector.analysis.subsets import Subset
from lanescope_collector.analysis.traffic import DETAIL_REQUESTS, Traffic, from_ns
from lanescope_collector.analysis.trends.episodes import DEFAULT_RATES, RateThresholds, find_episode
from lanescope_collector.store.table import to_ms
from lanescope_collector.wording import usd

_ALLOCATION_VIEWS = ("allocations", "lane_usage", "drop_totals", "drops")
# The requests in these subsets were stopped before the call, so they cost nothing.
_SUBSETS_WITHOUT_CALLS = ("overflowed", "refused")
# A finding that is only about money is no warning under this amount.
MIN_WARNING_USD = 0.01
# A problem has ended with its service, if that has been quiet for longer than a weekend.
MAX_QUIET = timedelta(days=3)
_NS_PER_MS = 10**6
_NS_PER_SECOND = 10**9


class Finding(Struct, kw_only=True):
    """A problem that `doctor` reports, with its cause and a remedy."""

    kind: str
    subject: str
    message: str
    remedy: str
    severity: Severity
    service: str | None
    # The number of requests affected between `since` and `until`.
    requests: int
    # Their share of the service's requests in that time.
    share: float | None
    since: datetime | None
    until: datetime | None
    ongoing: bool
    # The release that was in force when the problem began.
    release: str | None
    cost_usd: float | None
    # Whether those dollars were `lost`, would be `saved` by the remedy, or were only `spent` on the affected calls.
    dollars: Dollars
    # Trace ids of affected requests, the latest first.
    examples: list[str]
    evidence: dict[str, Any]
    # The policy keys to change, if a policy can fix the problem.
    fix: dict[str, Any]
    simulated: bool
    # The name of the subset that lists the affected requests.
    subset: str
    example_id: str | None
    # When the problem began, if that was before the range. `since` and the counts are for the range alone.
    began: datetime | None = None

    @property
    def dollars_in_words(self) -> str | None:
        if self.cost_usd is None:
            return None
        label = {"lost": "lost", "saved": "to be saved", "spent": "spent"}[self.dollars]
        return f"{usd(self.cost_usd)} {label}"


class FaultyPeriod(Struct, frozen=True):
    """A period in which a symptom was too frequent: it showed in `hits` of `total` requests or calls."""

    # The service, and the value of each other column that the series was grouped by.
    key: dict[str, Any]
    scope: Scope
    # The rows of the series that fall in the period.
    rows: pd.DataFrame
    hits: int
    total: int

    @property
    def share(self) -> float:
        return self.hits / self.total


def faulty_periods(
    traffic: Traffic,
    series: pd.DataFrame,
    *,
    hits: str,
    total: str,
    by: Sequence[str] = (),
    rates: RateThresholds = DEFAULT_RATES,
) -> Iterator[FaultyPeriod]:
    """Yield, for each service and combination of `by`, the period in which `hits` / `total` was too high.

    `hits`, `total` and `by` name columns of `series`.
    """
    if not series[hits].any():
        return
    # Releases that share a time bucket are ordered by when they began, so that one is not blamed for another.
    release_order = traffic.inventory.groupby("policy_release")["first_ns"].min().rank(method="first")
    series = series.assign(release_order=series["policy_release"].map(release_order).fillna(0))
    key_columns = ["service", *by]
    time_columns = ["bucket", "release_order"]
    for key_values, rows in series.groupby(key_columns):
        if not rows[hits].any():
            continue
        counts = rows.groupby(time_columns)[[hits, total]].sum()
        totals = counts[[hits, total]].max(axis=1).tolist()
        episode = find_episode(counts[hits].tolist(), totals, rates)
        if episode is None:
            continue
        episode_times = counts.index[episode.first : episode.last + 1]
        episode_rows = rows[rows.set_index(time_columns).index.isin(episode_times)]
        key = dict(zip(key_columns, key_values, strict=True))
        scope = _scope_covering(traffic, str(key["service"]), episode_rows)
        yield FaultyPeriod(key=key, scope=scope, rows=episode_rows, hits=episode.hits, total=episode.total)


def _scope_covering(traffic: Traffic, service: str, rows: pd.DataFrame) -> Scope:
    """Narrow the traffic's scope to one service, and to the time buckets and releases of `rows`."""
    since = from_ns(rows["bucket"].min())
    until = from_ns(rows["bucket"].max() + traffic.width_ns)
    releases = rows["policy_release"]
    return replace(
        traffic.scope,
        services=(service,),
        releases=() if releases.isna().any() else tuple(sorted(set(releases))),
        since=max(since, traffic.scope.since or since),
        until=min(until, traffic.scope.until or until),
    )


def rows_in_scope(series: pd.DataFrame, scope: Scope, traffic: Traffic) -> pd.DataFrame:
    """Return the rows of one of the traffic's series that match the scope's services, releases and time range."""
    rows = series
    if scope.services:
        rows = rows[rows["service"].isin(scope.services)]
    if scope.releases:
        rows = rows[rows["policy_release"].isin(scope.releases)]
    if scope.since:
        rows = rows[rows["time"] + traffic.width > scope.since]
    if scope.until:
        rows = rows[rows["time"] < scope.until]
    return rows


def report(
    traffic: Traffic,
    scope: Scope,
    kind: Kind,
    subject: str,
    *,
    subset: str | None = None,
    message: str,
    remedy: str,
    evidence: dict[str, Any],
    fix: dict[str, Any] | None = None,
    share: float | None = None,
    hits: int = 0,
    cost_usd: float | None = None,
) -> Finding:
    """Build a finding, and look up the requests that it affects.

    `subset` replaces the kind's default subset. `hits` is the number of affected requests, if the check has counted them.
    With no `cost_usd`, each affected call is assumed to cost the service's mean. Pass NaN to report no cost.
    """
    subset = subset or kind.subset_of(subject)
    affected = subset_named(subset)
    summary = _summarize(traffic.within(scope), affected, hits)
    if cost_usd is None and not subset.startswith(_SUBSETS_WITHOUT_CALLS):
        cost_usd = _estimate_cost(traffic, scope, summary["requests"])
    if scope.shadow and affected.view in _ALLOCATION_VIEWS:
        message += " This was in shadow, so every request was sent unchanged."
    is_only_money = kind.dollars != "spent"
    traces = [summary["last_trace"], summary["first_trace"], summary["any_trace"]]
    return Finding(
        kind=kind.name,
        subject=subject,
        message=message,
        remedy=remedy,
        severity="info"
        if is_only_money and cost_usd is not None and cost_usd < MIN_WARNING_USD
        else kind.severity,
        dollars=kind.dollars,
        service=scope.services[0] if len(scope.services) == 1 else None,
        requests=summary["requests"],
        share=None if share is None else round(float(share), 4),
        since=summary["first_ns"] and from_ns(summary["first_ns"]),
        until=summary["last_ns"] and from_ns(summary["last_ns"]),
        ongoing=_is_ongoing(traffic, scope, summary),
        release=summary["first_release"],
        cost_usd=None if cost_usd is None or pd.isna(cost_usd) else round(float(cost_usd), 6),
        examples=[trace for trace in dict.fromkeys(traces) if trace],
        evidence=evidence,
        fix=fix or {},
        simulated=bool(summary["simulated"]),
        subset=subset,
        example_id=summary["last_allocation"],
    )


def _estimate_cost(traffic: Traffic, scope: Scope, requests: int) -> float | None:
    """Return the cost of that many requests at the scope's mean cost per call, or None if no call has a price."""
    calls = rows_in_scope(traffic.calls, scope, traffic)
    priced_calls = calls["priced_calls"].sum()
    if not priced_calls:
        return None
    return float(requests * calls["cost_usd"].sum() / priced_calls)


def _summarize(traffic: Traffic, subset: Subset, hits: int) -> dict[str, Any]:
    """Return the subset's number of requests, and details of its first and last."""
    if hits <= DETAIL_REQUESTS:
        return subset.summary(traffic.reader, traffic.scope)
    # The subset is large and its size is already known, so only the two ends of the range are read.
    start = _summarize_one_end(traffic, subset, from_start=True)
    end = _summarize_one_end(traffic, subset, from_start=False)
    first_request = {name: value for name, value in start.items() if name.startswith("first_")}
    return end | first_request | {"requests": hits}


def _summarize_one_end(traffic: Traffic, subset: Subset, *, from_start: bool) -> dict[str, Any]:
    for scope in traffic.widening_scopes(from_start=from_start):
        summary = subset.summary(traffic.reader, scope)
        if summary["requests"]:
            return summary
    return {}


def _is_ongoing(traffic: Traffic, scope: Scope, summary: dict[str, Any]) -> bool:
    """Return whether the problem continues. It has ended once the service has run long enough without it."""
    if not summary["requests"]:
        return False
    last_affected_ns = summary["last_ns"]
    inventory = traffic.within(replace(traffic.scope, services=scope.services)).inventory
    last_active_ns = max([last_affected_ns, *inventory["last_ns"]])
    until = traffic.scope.until
    now = datetime.now(UTC)
    if until and last_active_ns >= to_ms(until) * _NS_PER_MS:
        # The range may end while the service is idle, so look up its last activity within the range.
        afterwards = replace(traffic.scope, since=from_ns(last_affected_ns), services=scope.services)
        activity = traffic.reader.rows(render("last_active", afterwards))[0]
        last_active_ns = activity["last_ns"] or last_affected_ns
    if min(until or now, now) - from_ns(last_active_ns) > MAX_QUIET:
        return False
    # "Long enough" is one second, plus 5% of the problem's duration, plus ten mean gaps between affected requests.
    duration_ns = last_affected_ns - summary["first_ns"]
    allowed_gap_ns = _NS_PER_SECOND + duration_ns * (0.05 + 10 / summary["requests"])
    return bool(last_active_ns - last_affected_ns <= allowed_gap_ns)


def round_up(tokens: float) -> int:
    """Round a token count up to a number that a person would write in a policy."""
    if tokens < 500:
        step = 10
    elif tokens < 5000:
        step = 50
    else:
        step = 500
    return math.ceil(tokens / step) * step
