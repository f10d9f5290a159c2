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
MIN_CHECKED_SHARE = 0.1


class TrafficPart(Struct, frozen=True):
    """The earlier or the later part of the traffic."""

    source: Source
    units: list[ReplayUnit]

    @property
    def requests(self) -> int:
        return sum(unit.replayable for unit in self.units)

    def load(self, settings: ReplaySettings, *, max_requests: int, max_allocations: int) -> Engine:
        """Return an engine that holds the part's latest traffic in memory."""
        is_all_allocated = all(unit.allocations == unit.replayable for unit in self.units)
        units = last_active(self.units, max_allocations if is_all_allocated else max_requests)
        return self.source.held(units, settings, max_allocations)


class TrafficSplit(Struct, frozen=True):
    earlier: TrafficPart
    later: TrafficPart
    moment: datetime  # When the later part begins.


def split(source: Source) -> TrafficSplit:
    """Split between conversations or, where that would leave too little to check on, by time."""
    requests = sum(unit.replayable for unit in source.units)
    if requests >= MIN_REQUESTS:
        parts = _split_by_conversation(source, requests) or _split_by_time(source)
        if parts:
            return parts
    message = f"tuning needs {MIN_REQUESTS} replayable requests, spread over time; this scope has {requests}."
    raise LanescopeError("too_little_data", message)


def _split_by_conversation(source: Source, requests: int) -> TrafficSplit | None:
    index = _first_later_index(source.units)
    earlier = TrafficPart(source, source.units[:index])
    later = TrafficPart(source, source.units[index:])
    if not earlier.units or later.requests < MIN_CHECKED_SHARE * requests:
        return None
    return TrafficSplit(earlier, later, moment=from_ns(later.units[0].first_ns))


def _split_by_time(source: Source) -> TrafficSplit | None:
    stretches = Source(source.traffic, by_time=True).units
    index = _first_later_index(stretches)
    if index == 0:
        return None
    moment = from_ns(stretches[index].first_ns)
    earlier = Source(source.traffic.narrowed(until=moment))
    later = Source(source.traffic.narrowed(since=moment))
    return TrafficSplit(TrafficPart(earlier, earlier.units), TrafficPart(later, later.units), moment)


def _first_later_index(units: list[ReplayUnit]) -> int:
    """Return the index at which the later part begins. At least one unit is left in that part."""
    running_totals = np.cumsum([unit.replayable for unit in units])
    last_earlier = int(np.searchsorted(running_totals, SEARCH_SHARE * running_totals[-1]))
    return min(last_earlier + 1, len(units) - 1)
