"""The traffic in one scope, as a few small tables over time. Each is read once, and every figure and finding
is worked out from them."""

import math
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import pandas as pd
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector.analysis import rollups
from lanescope_collector.analysis.queries import Scope, render
from lanescope_collector.store import freshness
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms, to_ms

BUCKETS = 48
SAMPLE_CALLS = 30_000
DETAIL_REQUESTS = 20_000  # Questions about single candidates read about this many of the latest requests.
_WIDTHS = (0.001, 0.01, 0.1, 1, 5, 15, 30, 60, 300, 900, 1800, 3600, 10_800, 21_600, 43_200, 86_400)


def from_ns(nanoseconds: int) -> datetime:
    return from_ms(int(nanoseconds) // 10**6)


def read_inventory(reader: Reader, until: datetime | None = None) -> pd.DataFrame:
    return rollups.read(reader, "inventory", Scope(until=until)).to_pandas()  # type: ignore[no-any-return]


class Traffic:
    def __init__(
        self,
        reader: Reader,
        scope: Scope | None = None,
        inventory: pd.DataFrame | None = None,
    ) -> None:
        self.reader = reader
        self.scope = scope or Scope()
        self._inventory = read_inventory(reader) if inventory is None else inventory

    def narrowed(self, **changes: object) -> "Traffic":
        return self.within(replace(self.scope, **changes))

    def within(self, scope: Scope) -> "Traffic":
        return Traffic(self.reader, scope, self._inventory)

    @cached_property
    def from_the_start(self) -> "Traffic":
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
            known = sorted(set(self._inventory[column].dropna()))
            if unknown := [value for value in values if value not in known]:
                message = f"the store has no {column.removeprefix('policy_')} {unknown[0]!r}."
                raise LanescopeError("not_found", f"{message} It has: {', '.join(known[:30]) or 'none'}.")

    def holds(self, kind: str) -> bool:
        """Whether the store has any span of that kind."""
        return bool((self._inventory["kind"] == kind).any())

    @property
    def hides_shadow(self) -> bool:
        """Whether the same filters with `shadow` would show something."""
        return not self.scope.shadow and not self.narrowed(shadow=True).inventory.empty

    def widening(self, *, from_start: bool = False) -> Iterator[Scope]:
        """Ever longer stretches at the scope's end, and lastly all of it. On a small store, only that."""
        rows = self.inventory
        (first, last) = self.extent
        if (spans := rows["spans"].sum()) > freshness.LARGE_SPANS:
            length = (
                int((rows["last_ns"].max() - rows["first_ns"].min()) * (2 * DETAIL_REQUESTS / spans)) + 10**6
            )
            while 2 * length < last - first:
                edge = {"until": from_ns(first + length)} if from_start else {"since": from_ns(last - length)}
                yield replace(self.scope, **edge)
                length *= 16
        yield self.scope

    def latest(self, query: Callable[[Scope], str], enough: int = 1) -> list[dict[str, Any]]:
        """The rows of `query`, on the shortest stretch at the scope's end that gives enough of them."""
        for scope in self.widening():
            if len(rows := self.reader.rows(query(scope))) >= enough:
                break
        return rows

    def frame(self, name: str, scope: Scope | None = None, /, **values: object) -> pd.DataFrame:
        frame: pd.DataFrame = self.reader.table(render(name, scope or self.scope, **values)).to_pandas()
        return frame

    @cached_property
    def inventory(self) -> pd.DataFrame:
        """What the scope may hold. Its counts ignore the time range."""
        rows = self._inventory[self._inventory["kind"] != "other"]
        scope = self.scope
        rows = rows[rows["shadow"] if scope.shadow else ~(rows["shadow"] & (rows["kind"] == "allocation"))]
        for column, values in (("service", scope.services), ("policy_release", scope.releases)):
            rows = rows[rows[column].isin(values)] if values else rows
        if scope.models:
            rows = rows[rows["service"].isin(rows.loc[rows["model"].isin(scope.models), "service"])]
        rows = rows[rows["last_ns"] >= to_ms(scope.since) * 10**6] if scope.since else rows
        return rows[rows["first_ns"] < to_ms(scope.until) * 10**6] if scope.until else rows

    @cached_property
    def extent(self) -> tuple[int, int]:
        if self.inventory.empty:
            return 0, 0
        first = int(self.inventory["first_ns"].min())
        last = int(self.inventory["last_ns"].max())
        since = self.scope.since
        until = self.scope.until
        return max(first, to_ms(since) * 10**6) if since else first, min(
            last, to_ms(until) * 10**6
        ) if until else last

    @cached_property
    def width_ns(self) -> int:
        seconds = (self.extent[1] - self.extent[0]) / 1e9 / BUCKETS
        return round(
            1e9 * next((width for width in _WIDTHS if width >= seconds), 86_400 * math.ceil(seconds / 86_400))
        )

    @property
    def width(self) -> timedelta:
        return timedelta(microseconds=self.width_ns // 1000)

    def _series(self, name: str) -> pd.DataFrame:
        frame: pd.DataFrame = rollups.read(
            self.reader, f"series_{name}", self.scope, self.width_ns
        ).to_pandas()
        return frame.assign(time=pd.to_datetime(frame["bucket"], utc=True)).sort_values("bucket")

    @cached_property
    def requests(self) -> pd.DataFrame:
        return self._series("requests")

    @cached_property
    def lanes(self) -> pd.DataFrame:
        return self._series("lanes")

    @cached_property
    def drops(self) -> pd.DataFrame:
        return self._series("drops")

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
        """Tokens and dollars by service, kind and tool."""
        rows: pd.DataFrame = rollups.read(self.reader, "series_parts", self.scope).to_pandas()
        groups = rows.groupby(["service", "kind", "tool"], dropna=False)[["calls", "tokens", "cost_usd"]]
        return groups.sum(min_count=1).reset_index()

    @cached_property
    def sample(self) -> pd.DataFrame:
        """Single calls, oldest first: all of them, or a uniform sample of about SAMPLE_CALLS."""
        bound = rollups.id_bound(SAMPLE_CALLS / max(1, self.calls["calls"].sum()))
        frame: pd.DataFrame = rollups.read(self.reader, rollups.SAMPLE, self.scope, bound=bound).to_pandas()
        return frame

    @cached_property
    def recent(self) -> Scope:
        """The scope, cut to its latest DETAIL_REQUESTS or so."""
        counts = self.requests.groupby("bucket")["requests"].sum()
        needed = DETAIL_REQUESTS
        end = self.extent[1]
        for start, count in zip(counts.index[::-1], counts.to_numpy()[::-1], strict=True):
            if count > needed:
                end = min(end, start + self.width_ns)
                return replace(
                    self.scope, since=from_ns(end - (end - max(start, self.extent[0])) * needed / count)
                )
            needed -= count
        return self.scope
