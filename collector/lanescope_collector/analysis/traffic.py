"""This module reads the traffic in one scope as a few small tables over time."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal

import pandas as pd
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector.analysis import rollups
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.rollups import NS_PER_MS
from lanescope_collector.local_time import local
from lanescope_collector.store import freshness
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms, to_ms
from lanescope_collector.store.views import literal

BUCKETS = 48  # A chart divides its range into at most about this many buckets.
_DAY_SECONDS = 86_400
_WIDENING_FACTOR = 16
_MAX_NAMES_SHOWN = 30
SAMPLE_CALLS = 30_000
DETAIL_REQUESTS = 20_000  # Questions about single candidates read about this many of the latest requests.
_BUCKET_WIDTHS_SECONDS = (
    1,
    5,
    15,
    30,
    60,
    300,
    900,
    1800,
    3600,
    10_800,
    21_600,
    43_200,
    86_400,
)


def from_ns(nanoseconds: int) -> datetime:
    return from_ms(int(nanoseconds) // NS_PER_MS)


def read_inventory(reader: Reader, until: datetime | None = None) -> pd.DataFrame:
    """Return a summary of the spans in the store: their kinds, labels, counts and times."""
    inventory: pd.DataFrame = rollups.read(reader, "inventory", Scope(until=until)).to_pandas()
    return inventory


def label_values(reader: Reader, label: Literal["tenant", "task"], among: Sequence[str] = ()) -> list[str]:
    """Return the store's most frequent tenants or tasks, or those of `among` that it has.

    There can be very many of them, so they are not in the inventory.
    """
    condition = f"{label} IN ({literal(tuple(among))})" if among else "TRUE"
    rows = reader.rows(render("label_values", label=Sql(label), condition=Sql(condition)))
    return [row["name"] for row in rows]


def _not_found(noun: str, value: str, known: Sequence[str]) -> LanescopeError:
    choices = ", ".join(known[:_MAX_NAMES_SHOWN]) or "none"
    return LanescopeError("not_found", f"the store has no {noun} {value!r}. It has: {choices}.")


class Traffic:
    """Traffic holds the tables from which the figures and findings of one scope are worked out.

    Its scope never changes, so each table is read once, on first use, and then kept.
    """

    def __init__(
        self,
        reader: Reader,
        scope: Scope | None = None,
        inventory: pd.DataFrame | None = None,
    ) -> None:
        self.reader = reader
        self.scope = scope or Scope()
        self._store_inventory = read_inventory(reader) if inventory is None else inventory

    def narrowed(self, **changes: object) -> "Traffic":
        """Return the traffic with some fields of the scope changed."""
        return self.within(replace(self.scope, **changes))

    def within(self, scope: Scope) -> "Traffic":
        """Return the traffic of another scope, without reading the inventory again."""
        if scope == self.scope:
            return self
        return Traffic(self.reader, scope, self._store_inventory)

    @cached_property
    def from_the_start(self) -> "Traffic":
        """Return the same traffic with no lower limit on time."""
        return self.narrowed(since=None)

    def check_filters(self) -> None:
        """Refuse a filter that can match nothing, since a typing error would pass for healthy traffic."""
        scope = self.scope
        if scope.since and scope.until and scope.since >= scope.until:
            raise LanescopeError(
                "invalid_query", "the range ends before it starts. Swap --since and --until."
            )
        for column, values in (
            ("service", scope.services),
            ("policy_release", scope.releases),
            ("model", scope.models),
        ):
            known = sorted(set(self._store_inventory[column].dropna()))
            unknown = [value for value in values if value not in known]
            if unknown:
                raise _not_found(column.removeprefix("policy_"), unknown[0], known)
        self._check_label("tenant", scope.tenants)
        self._check_label("task", scope.tasks)

    def _check_label(self, label: Literal["tenant", "task"], values: Sequence[str]) -> None:
        if not values:
            return
        if unknown := set(values).difference(label_values(self.reader, label, among=values)):
            raise _not_found(label, min(unknown), label_values(self.reader, label))

    def holds(self, kind: str) -> bool:
        """Return whether the store has any span of that kind."""
        return bool((self._store_inventory["kind"] == kind).any())

    @property
    def hides_shadow(self) -> bool:
        """Return whether the same filters would match traffic in shadow, which this scope leaves out."""
        return not self.scope.shadow and not self.narrowed(shadow=True).inventory.empty

    def widening_scopes(self, *, from_start: bool = False) -> Iterator[Scope]:
        """Yield ever longer ranges at the scope's end (or its start), and finally the whole scope.

        This lets a caller stop before it has read all of a large store. A small store yields only the scope.
        """
        inventory = self.inventory
        first_ns, last_ns = self.extent
        spans = inventory["spans"].sum()
        if spans > freshness.LARGE_SPANS:
            # Begin with a range that should hold DETAIL_REQUESTS requests, at two spans for each.
            duration_ns = inventory["last_ns"].max() - inventory["first_ns"].min()
            share = 2 * DETAIL_REQUESTS / spans
            length_ns = int(duration_ns * share) + NS_PER_MS
            while 2 * length_ns < last_ns - first_ns:
                if from_start:
                    yield replace(self.scope, until=from_ns(first_ns + length_ns))
                else:
                    yield replace(self.scope, since=from_ns(last_ns - length_ns))
                length_ns *= _WIDENING_FACTOR
        yield self.scope

    def latest(self, query: Callable[[Scope], str], enough: int = 1) -> list[dict[str, Any]]:
        """Return the rows of `query` for the shortest recent range that gives `enough` of them."""
        for scope in self.widening_scopes():
            rows = self.reader.rows(query(scope))
            if len(rows) >= enough:
                break
        return rows

    def frame(self, name: str, scope: Scope | None = None, /, **values: object) -> pd.DataFrame:
        """Run sql/NAME.sql, and return its rows."""
        frame: pd.DataFrame = self.reader.table(render(name, scope or self.scope, **values)).to_pandas()
        return frame

    @cached_property
    def inventory(self) -> pd.DataFrame:
        """Return the inventory's rows that may fall in the scope. Their counts ignore the time range."""
        rows = self._store_inventory[self._store_inventory["kind"] != "other"]
        scope = self.scope
        if scope.shadow:
            rows = rows[rows["shadow"]]
        else:
            is_shadow_allocation = rows["shadow"] & (rows["kind"] == "allocation")
            rows = rows[~is_shadow_allocation]
        if scope.services:
            rows = rows[rows["service"].isin(scope.services)]
        if scope.releases:
            rows = rows[rows["policy_release"].isin(scope.releases)]
        if scope.models:
            # Allocations have no model, so keep every row of the services that call these models.
            services = rows.loc[rows["model"].isin(scope.models), "service"]
            rows = rows[rows["service"].isin(services)]
        if scope.since:
            rows = rows[rows["last_ns"] >= to_ms(scope.since) * NS_PER_MS]
        if scope.until:
            rows = rows[rows["first_ns"] < to_ms(scope.until) * NS_PER_MS]
        return rows

    @cached_property
    def extent(self) -> tuple[int, int]:
        """Return times, in nanoseconds, between which the scope's traffic lies. `dates` has the exact ones."""
        if self.inventory.empty:
            return 0, 0
        first = int(self.inventory["first_ns"].min())
        last = int(self.inventory["last_ns"].max())
        if self.scope.since:
            first = max(first, to_ms(self.scope.since) * NS_PER_MS)
        if self.scope.until:
            last = min(last, to_ms(self.scope.until) * NS_PER_MS)
        return first, last

    @cached_property
    def dates(self) -> tuple[datetime, datetime] | None:
        """Return the times of the first and last request or call that the filters match, or None if none does."""
        series = [rows for rows in (self.requests, self.calls) if not rows.empty]
        if not series and self.holds("spend") and not self.spend.empty:
            # A budget can refuse every call before anything else is recorded.
            series = [self.spend]
        if not series:
            return None
        first_ns = min(rows["first_ns"].min() for rows in series)
        last_ns = max(rows["last_ns"].max() for rows in series)
        return from_ns(first_ns), from_ns(last_ns)

    @cached_property
    def width_ns(self) -> int:
        """Return the narrowest round bucket width that covers the extent in BUCKETS buckets."""
        first_ns, last_ns = self.extent
        min_seconds = (last_ns - first_ns) / 1e9 / BUCKETS
        for seconds in _BUCKET_WIDTHS_SECONDS:
            if seconds >= min_seconds:
                return round(1e9 * seconds)
        days = math.ceil(min_seconds / _DAY_SECONDS)
        return round(1e9 * (days * _DAY_SECONDS))

    @property
    def width(self) -> timedelta:
        return timedelta(microseconds=self.width_ns // 1000)

    @cached_property
    def _request_scope(self) -> Scope:
        """Return a scope with the same requests that, where it can, names services in place of models.

        Rollups can answer for that, and it is the same where those services call no other model.
        """
        models = self.scope.models
        # The inventory cannot say which models a service called within a range.
        if not models or "" in models or self.scope.since or self.scope.until:
            return self.scope
        rows = self._store_inventory
        calls = rows[rows["kind"].isin(["call", "spend"]) & rows["model"].notna()]
        is_chosen = calls["model"].isin(models)
        services = set(calls.loc[is_chosen, "service"])
        if self.scope.services:
            services &= set(self.scope.services)
        if not services or not services.isdisjoint(calls.loc[~is_chosen, "service"]):
            return self.scope
        return replace(self.scope, models=(), services=tuple(sorted(services)))

    def _series(self, name: str, scope: Scope | None = None) -> pd.DataFrame:
        # Buckets follow the local clock as it stood at the end of the range.
        offset = local(from_ns(self.extent[1])).utcoffset() or timedelta()
        shift_ns = round(1e9 * offset.total_seconds()) % self.width_ns
        table = rollups.read(
            self.reader, f"series_{name}", scope or self.scope, self.width_ns, shift_ns=shift_ns
        )
        frame: pd.DataFrame = table.to_pandas()
        return frame.assign(time=pd.to_datetime(frame["bucket"], utc=True)).sort_values("bucket")

    @cached_property
    def requests(self) -> pd.DataFrame:
        return self._series("requests", self._request_scope)

    @cached_property
    def lanes(self) -> pd.DataFrame:
        return self._series("lanes", self._request_scope)

    @cached_property
    def drops(self) -> pd.DataFrame:
        return self._series("drops", self._request_scope)

    @cached_property
    def calls(self) -> pd.DataFrame:
        return self._series("calls")

    @cached_property
    def cache(self) -> pd.DataFrame:
        return self._series("cache")

    @cached_property
    def spend(self) -> pd.DataFrame:
        return self._series("spend")

    @cached_property
    def parts(self) -> pd.DataFrame:
        """Return the tokens and dollars by service, kind and tool."""
        rows: pd.DataFrame = rollups.read(self.reader, "series_parts", self.scope).to_pandas()
        groups = rows.groupby(["service", "kind", "tool"], dropna=False)[["calls", "tokens", "cost_usd"]]
        return groups.sum(min_count=1).reset_index()

    @cached_property
    def sample(self) -> pd.DataFrame:
        """Return single calls, oldest first: all of them, or a uniform sample of about SAMPLE_CALLS."""
        total_calls = max(1, self.calls["calls"].sum())
        bound = rollups.id_bound(SAMPLE_CALLS / total_calls)
        frame: pd.DataFrame = rollups.read(self.reader, rollups.SAMPLE, self.scope, bound=bound).to_pandas()
        return frame

    @cached_property
    def recent(self) -> Scope:
        """Return the scope, shortened to about its latest DETAIL_REQUESTS requests."""
        counts = self.requests.groupby("bucket")["requests"].sum()
        needed = DETAIL_REQUESTS
        first_ns, last_ns = self.extent
        for bucket_ns, count in zip(counts.index[::-1], counts.to_numpy()[::-1], strict=True):
            if count > needed:
                # Take only the end of this bucket, assuming that its requests are evenly spread.
                start_ns = max(bucket_ns, first_ns)
                end_ns = min(last_ns, bucket_ns + self.width_ns)
                length_ns = (end_ns - start_ns) * needed / count
                return replace(self.scope, since=from_ns(end_ns - length_ns))
            needed -= count
        return self.scope
