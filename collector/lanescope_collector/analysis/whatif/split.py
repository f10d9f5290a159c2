"""Splits traffic into the earlier part that `tune` searches on, and the later part that it is checked on."""

from datetime import datetime

import numpy as np
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.traffic import from_ns
from lanescope_collector.analysis.whatif.engine import Engine
from lanescope_collector.analysis.whatif.source import ReplayUnit, Source, last_active
from lanescope_collector.analysis.whatif.tally import ReplaySettings

MIN_REQUESTS = 30
SEARCH_SHARE = 0.7
LEAST_CHECKED_SHARE = 0.1


class TrafficPart(Struct, frozen=True):
    source: Source
    units: list[ReplayUnit]

    @property
    def requests(self) -> int:
        return sum(unit.replayable for unit in self.units)

    def held(self, terms: ReplaySettings, requests: int, allocations: int) -> Engine:
        is_all_allocated = all(unit.allocations == unit.replayable for unit in self.units)
        units = last_active(self.units, allocations if is_all_allocated else requests)
        return self.source.held(units, terms, allocations)


def split(source: Source) -> tuple[TrafficPart, TrafficPart, datetime]:
    """Between conversations or, where that would leave too little to check on, by time. Also gives the moment."""
    requests = sum(unit.replayable for unit in source.units)
    if requests >= MIN_REQUESTS:
        first_later = _first_later(source.units)
        later = TrafficPart(source, source.units[first_later:])
        if first_later and later.requests >= LEAST_CHECKED_SHARE * requests:
            return TrafficPart(source, source.units[:first_later]), later, from_ns(later.units[0].first_ns)
        stretches = Source(source.traffic, by_time=True).units
        if first_later := _first_later(stretches):
            moment = from_ns(stretches[first_later].first_ns)
            before = Source(source.traffic.narrowed(until=moment))
            after = Source(source.traffic.narrowed(since=moment))
            return TrafficPart(before, before.units), TrafficPart(after, after.units), moment
    message = f"tuning needs {MIN_REQUESTS} replayable requests, spread over time; this scope has {requests}."
    raise LanescopeError("too_little_data", message)


def _first_later(units: list[ReplayUnit]) -> int:
    """At least one unit is left to check on."""
    ends = np.cumsum([unit.replayable for unit in units])
    return min(1 + int(np.searchsorted(ends, SEARCH_SHARE * ends[-1])), len(units) - 1)
