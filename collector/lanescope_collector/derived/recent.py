"""What the deriver keeps from one chunk for the next, so that a new call costs little however long its thread is.

All of it is a copy of what the store holds, or follows from that. To forget it changes only the time that a chunk takes.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import takewhile

from msgspec import Struct

from lanescope.prompts.tree import Node, upwards
from lanescope_collector.derived.cache_misses import MissFinder
from lanescope_collector.derived.candidates import StoredSelection
from lanescope_collector.derived.thread_walk import ThreadWalk, WalkedCall
from lanescope_collector.store.datafiles import DataFile

# A new call is compared with the last 10,000. The rest let calls arrive out of order.
MAX_CALLS = 16_000
MAX_THREAD_ITEMS = 200_000
MAX_SELECTIONS = 4_000
MAX_NODES = 200_000
MAX_RESIZED_ITEMS = 300_000  # Of all those calls, the items that each does not share with the call before it.


class RunningFinder(Struct):
    """A MissFinder that has been given every recent call after `from_ns`, and the old baselines of `threads`."""

    finder: MissFinder
    from_ns: int
    threads: set[int | None]

    def knows(self, walk: ThreadWalk) -> bool:
        """Return whether it has all that it needs of a thread's past."""
        return walk.last.thread in self.threads or walk.began_ns > self.from_ns


class RecentWork:
    """The latest calls that have items, the walks of the latest threads, and the nodes of their prompts.

    Invariants: `calls` holds every stored call that has items from `first_ms` to `last_ms`, in the order that they were
    sent. Each walk has been through all the stored calls of its thread, except those that the plan is about to replace.
    """

    def __init__(self, first_ms: int) -> None:
        """Start with nothing known, for a chunk that begins at `first_ms`."""
        self.first_ms = first_ms
        self.last_ms = first_ms - 1
        self.calls: list[WalkedCall] = []
        self.walks: dict[int | None, ThreadWalk] = {}  # By thread. The least recently used comes first.
        self.running_finder: RunningFinder | None = None
        self.nodes: dict[int, Node] = {}
        self.selections: dict[str | None, StoredSelection] = {}  # By allocation, the oldest first.
        self._has_uncounted_nodes = False  # `nodes` has let go of some that `calls` may still hold.

    def reaches_end_of(self, call_files: Iterable[DataFile]) -> bool:
        """Return whether no stored call is later than the time that this covers."""
        return all(file.last_ms <= self.last_ms for file in call_files)

    def leads_up_to(self, first_ms: int, call_files: Iterable[DataFile]) -> bool:
        """Return whether a chunk that begins at this time can go on from here."""
        leaves_no_gap = first_ms <= self.last_ms + 1 or self.reaches_end_of(call_files)
        return self.first_ms <= first_ms and leaves_no_gap

    def index_at(self, time_ms: int) -> int:
        """Return the number of calls before this time."""
        return bisect_left(self.calls, time_ms, key=lambda walked: walked.call.time_ms)

    def trim(self) -> None:
        """Forget what is over the limits, the oldest first."""
        self.trim_prompts()
        self._trim_calls()
        excess = sum(walk.size for walk in self.walks.values()) - MAX_THREAD_ITEMS
        for thread in list(self.walks):
            if excess <= 0:
                break
            excess -= self.walks.pop(thread).size

    def trim_prompts(self) -> None:
        """Forget the selections and nodes that are over their limits. A call that is at hand keeps its own nodes."""
        for allocation_id in list(self.selections)[:-MAX_SELECTIONS]:
            del self.selections[allocation_id]
        if len(self.nodes) > MAX_NODES:
            self.nodes.clear()
            self._has_uncounted_nodes = True

    def _trim_calls(self) -> None:
        kept = self._calls_within_limits()
        holds_too_much = kept < min(len(self.calls), MAX_CALLS)
        if holds_too_much or (self.running_finder and self.running_finder.finder.call_count > MAX_CALLS):
            self.running_finder = None
        if kept == len(self.calls):
            return
        self.first_ms = self.calls[-kept].call.time_ms
        dropped = self.index_at(self.first_ms)
        for walked in self.calls[:dropped]:
            if walk := self.walks.get(walked.call.thread):
                walk.old_baselines.add(walked.call)
        del self.calls[:dropped]

    def _calls_within_limits(self) -> int:
        """Return how many of the latest calls can be kept. Those whose prompts share little hold far more memory."""
        # Their nodes take long to count, so that is done only after `nodes` has been over its limit.
        counts_nodes = self._has_uncounted_nodes
        self._has_uncounted_nodes = False
        nodes: set[Node] = set()
        resized_items = 0
        for count, walked in enumerate(reversed(self.calls)):
            if count == MAX_CALLS or len(nodes) > MAX_NODES or resized_items > MAX_RESIZED_ITEMS:
                return count
            if walked.sizes:
                resized_items += walked.sizes.items - walked.sizes.kept
            if counts_nodes:
                for tip in (walked.call.tip, *(prompt.tip for prompt in walked.call.unsent.values())):
                    nodes.update(takewhile(lambda node: node not in nodes, upwards(tip)))
        return len(self.calls)
