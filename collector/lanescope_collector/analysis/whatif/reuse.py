"""Reusable tokens: the longest run of items that begins a call and also began an earlier one."""

from collections.abc import Hashable, Sequence

MEMORY_CALLS = 10_000  # How far back "an earlier one" reaches.


class Prefixes:
    def __init__(self) -> None:
        self._last_seen: dict[int, int] = {}
        self._calls = 0

    def observe(self, route: Hashable, items: Sequence[Hashable], tokens: Sequence[int]) -> int:
        """Note one call's rendered items, and return its reusable tokens."""
        self._calls += 1
        seen, now, oldest = self._last_seen, self._calls, self._calls - MEMORY_CALLS
        prefix, reusable = hash(route), 0
        for item, size in zip(items, tokens, strict=True):
            prefix = hash((prefix, item))
            if seen.get(prefix, oldest - 1) >= oldest:  # A prefix is never seen later than its own beginning.
                reusable += size
            seen[prefix] = now
        if now % MEMORY_CALLS == 0:
            self._last_seen = {prefix: call for prefix, call in seen.items() if call >= oldest}
        return reusable
