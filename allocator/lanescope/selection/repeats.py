"""Finds content that is offered twice, and chunks that overlap."""

from bisect import bisect_left, bisect_right

from lanescope.selection.policy import Policy
from lanescope.selection.units import Unit
from lanescope.vocabulary import Reason


class Repeats:
    def __init__(self, policy: Policy) -> None:
        self._recent = {name for name, lane in policy.lanes.items() if lane.order == "recent"}
        self._evicting = {name for name, lane in policy.lanes.items() if lane.eviction_step}
        self._admitted: set[str] = set()
        self._tried: set[tuple[str, str]] = set()
        self._covered: dict[str, list[int]] = {}  # For each source: start, end, start, end, ...

    def check(self, unit: Unit) -> Reason | None:
        candidate = unit.members[0]
        if candidate.group is not None or candidate.lane in self._recent:
            return None
        # A copy of something that found no room is still tried if it is in another lane.
        key = (candidate.lane, candidate.content_sha256)
        if candidate.content_sha256 in self._admitted or key in self._tried:
            return "duplicate"
        self._tried.add(key)
        if (span := candidate.source_range) and (edges := self._covered.get(span.source)):
            first = bisect_right(edges, span.start)
            if first % 2 or first != bisect_left(edges, span.end):
                return "overlap"
        return None

    def admit(self, unit: Unit) -> None:
        for candidate in unit.members:
            if candidate.lane in self._evicting and not unit.required:
                continue  # It may yet be evicted, and its copy would be lost with it.
            self._admitted.add((candidate.form(unit.form) if unit.form else candidate).content_sha256)
            if span := candidate.source_range:
                edges = self._covered.setdefault(span.source, [])
                low = bisect_left(edges, span.start)
                high = bisect_right(edges, span.end)
                edges[low:high] = [span.start] * (1 - low % 2) + [span.end] * (1 - high % 2)
