"""Finds content that is offered twice, and chunks that overlap."""

from bisect import bisect_left, bisect_right

from lanescope.selection.policy import Policy
from lanescope.selection.units import Unit
from lanescope.vocabulary import Reason


class Repeats:
    """Remembers what has been admitted, to apply the policy's `deduplicate`.

    For each source, `_covered` holds the admitted ranges as one sorted list: start, end, start, end, and so on.
    The ranges never touch, so an offset lies inside one exactly when an odd number of edges come before it.
    """

    def __init__(self, policy: Policy) -> None:
        self._recent_lanes = {name for name, lane in policy.lanes.items() if lane.order == "recent"}
        self._evicting_lanes = {name for name, lane in policy.lanes.items() if lane.eviction_step}
        self._admitted_digests: set[str] = set()
        self._tried: set[tuple[str, str]] = set()
        self._covered: dict[str, list[int]] = {}

    def check(self, unit: Unit) -> Reason | None:
        """Return the reason to drop the unit as a repeat, if there is one, and remember that it was tried."""
        candidate = unit.members[0]
        if candidate.group is not None or candidate.lane in self._recent_lanes:
            return None
        # A copy of something that found no room is still tried if it is in another lane.
        key = (candidate.lane, candidate.content_sha256)
        if candidate.content_sha256 in self._admitted_digests or key in self._tried:
            return "duplicate"
        self._tried.add(key)
        chunk = candidate.source_range
        if chunk is None or chunk.source not in self._covered:
            return None
        edges = self._covered[chunk.source]
        edges_before_start = bisect_right(edges, chunk.start)
        edges_before_end = bisect_left(edges, chunk.end)
        starts_inside = edges_before_start % 2 == 1
        if starts_inside or edges_before_start != edges_before_end:
            return "overlap"
        return None

    def admit(self, unit: Unit) -> None:
        """Remember the content and the source ranges of a unit that was admitted."""
        for candidate in unit.members:
            if candidate.lane in self._evicting_lanes and not unit.required:
                # It may yet be evicted. If its copy had been dropped as a duplicate, both would be lost.
                continue
            sent = candidate.form(unit.form) if unit.form else candidate
            self._admitted_digests.add(sent.content_sha256)
            chunk = candidate.source_range
            if chunk is None:
                continue
            # Merge the chunk with the ranges that it touches. An end that lies inside one adds no edge.
            edges = self._covered.setdefault(chunk.source, [])
            low = bisect_left(edges, chunk.start)
            high = bisect_right(edges, chunk.end)
            new_edges = []
            if low % 2 == 0:
                new_edges.append(chunk.start)
            if high % 2 == 0:
                new_edges.append(chunk.end)
            edges[low:high] = new_edges
