"""A finding, and the steps that every check shares."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from lanescope_collector.analysis.findings.kinds import Kind, Severity, subset_named
from lanescope_collector.analysis.queries import Scope, render
from lanescope_collector.analysis.subsets import Subset
from lanescope_collector.analysis.traffic import DETAIL_REQUESTS, Traffic, from_ns
from lanescope_collector.analysis.trends.episodes import find_episode
from lanescope_collector.store.table import to_ms

_OF_ALLOCATIONS = ("allocations", "lane_usage", "drop_totals", "drops")


class Finding(Struct, kw_only=True):
    kind: str
    subject: str
    message: str
    remedy: str
    severity: Severity
    service: str | None
    requests: int  # Affected, between `since` and `until`.
    share: float | None  # Of the service's requests in that time.
    since: datetime | None
    until: datetime | None
    ongoing: bool
    release: str | None  # In force when it began.
    cost_usd: (
        float | None
    )  # What was lost or could be saved; failing that, about what the affected calls cost.
    examples: list[str]  # Trace ids, the latest first.
    evidence: dict[str, Any]
    fix: dict[str, Any]  # Policy keys to change, where a policy can mend it.
    simulated: bool
    subset: str  # Names the requests behind it.
    example_id: str | None


class FaultyPeriod(Struct, frozen=True):
    """A stretch of time in which something went wrong too often."""

    key: dict[str, Any]
    scope: Scope
    rows: pd.DataFrame  # The series within it.
    hits: int
    total: int

    @property
    def share(self) -> float:
        return self.hits / self.total


def faulty_periods(
    traffic: Traffic, series: pd.DataFrame, by: Sequence[str], hits: str, total: str, **rates: float
) -> Iterator[FaultyPeriod]:
    """For each service and combination of `by`, the stretch in which `hits` / `total` was too high."""
    keys = ["service", *by]
    if not series[hits].any():
        return
    # Releases that share a bucket are taken in the order that they began, so that one is not blamed for another.
    began = traffic.inventory.groupby("policy_release")["first_ns"].min().rank(method="first")
    series = series.assign(era=series["policy_release"].map(began).fillna(0))
    for values, rows in series.groupby(keys):
        if not rows[hits].any():
            continue
        counts = rows.groupby(["bucket", "era"])[[hits, total]].sum()
        totals = counts[[hits, total]].max(axis=1).tolist()
        if episode := find_episode(counts[hits].tolist(), totals, **rates):
            stretch = counts.index[episode.first : episode.last + 1]
            during = rows[rows.set_index(["bucket", "era"]).index.isin(stretch)]
            first = stretch[0][0]
            last = stretch[-1][0]
            releases = during["policy_release"]
            key = dict(zip(keys, values, strict=True))
            since = from_ns(first)
            until = from_ns(last + traffic.width_ns)
            scope = replace(
                traffic.scope,
                services=(key["service"],),
                releases=() if releases.isna().any() else tuple(sorted(set(releases))),
                since=max(since, traffic.scope.since or since),
                until=min(until, traffic.scope.until or until),
            )
            yield FaultyPeriod(key, scope, during, episode.hits, episode.total)


def within(series: pd.DataFrame, scope: Scope, traffic: Traffic) -> pd.DataFrame:
    rows = series[series["service"].isin(scope.services)] if scope.services else series
    rows = rows[rows["policy_release"].isin(scope.releases)] if scope.releases else rows
    rows = rows[rows["time"] + traffic.width > scope.since] if scope.since else rows
    return rows[rows["time"] < scope.until] if scope.until else rows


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
    """Look up the requests behind a finding. `hits` is their number, if the check has counted them.

    `subset` narrows the kind's own. With no `cost_usd`, the affected calls are taken to cost the service's mean.
    """
    subset = subset or kind.subset_of(subject)
    found = _summary(traffic.within(scope), subset_named(subset), hits)
    calls = within(traffic.calls, scope, traffic)
    cost = cost_usd
    made_calls = not subset.startswith(("overflowed", "refused"))
    if cost is None and made_calls and calls["priced_calls"].sum():
        cost = found["requests"] * calls["cost_usd"].sum() / calls["priced_calls"].sum()
    traces = (found[key] for key in ("last_trace", "first_trace", "any_trace"))
    if subset_named(subset).view in _OF_ALLOCATIONS and scope.shadow:
        message += " This was in shadow: the requests went out as they were given."
    return Finding(
        kind=kind.name,
        subject=subject,
        message=message,
        remedy=remedy,
        severity=kind.severity,
        service=scope.services[0] if len(scope.services) == 1 else None,
        requests=found["requests"],
        share=None if share is None else round(float(share), 4),
        since=found["first_ns"] and from_ns(found["first_ns"]),
        until=found["last_ns"] and from_ns(found["last_ns"]),
        ongoing=_is_ongoing(traffic, scope, found),
        release=found["first_release"],
        cost_usd=None if cost is None or pd.isna(cost) else round(float(cost), 6),
        examples=[trace for trace in dict.fromkeys(traces) if trace],
        evidence=evidence,
        fix=fix or {},
        simulated=bool(found["simulated"]),
        subset=subset,
        example_id=found["last_allocation"],
    )


def _summary(traffic: Traffic, subset: Subset, hits: int) -> dict[str, Any]:
    if hits <= DETAIL_REQUESTS:
        return subset.summary(traffic.reader, traffic.scope)

    def at_one_end(from_start: bool) -> dict[str, Any]:
        summaries = (subset.summary(traffic.reader, each) for each in traffic.widening(from_start=from_start))
        return next((summary for summary in summaries if summary["requests"]), {})

    beginning = {key: value for key, value in at_one_end(True).items() if key.startswith("first_")}
    return at_one_end(False) | beginning | {"requests": hits}


def _is_ongoing(traffic: Traffic, scope: Scope, found: dict[str, Any]) -> bool:
    """It has ended once the service has run on without it for far longer than its usual gap."""
    if not found["requests"]:
        return False
    last = traffic.inventory.loc[traffic.inventory["service"].isin(scope.services), "last_ns"].max()
    if (until := traffic.scope.until) and last >= to_ms(until) * 10**6:  # The range may end in a pause.
        after = replace(traffic.scope, since=from_ns(found["last_ns"]), services=scope.services)
        last = traffic.reader.rows(render("last_active", after))[0]["last_ns"] or found["last_ns"]
    quiet = last - found["last_ns"]
    return bool(quiet <= 10**9 + (found["last_ns"] - found["first_ns"]) * (0.05 + 10 / found["requests"]))


def round_up(tokens: float) -> int:
    step = 10 if tokens < 500 else 50 if tokens < 5000 else 500
    return int(-(-tokens // step) * step)
