"""Models one route's prompt cache: its lifetimes, breakpoints, look-back and minimum size.

A route is a provider and a model. Time comes from the calls' own timestamps, never from a clock.
"""

import heapq
from collections.abc import Callable, Iterator
from itertools import count, islice

from msgspec import Struct

from lanescope.models.rules import Cache
from lanescope.prompts.items import STABLE_KINDS, Caching
from lanescope.prompts.prefixes import Prefixes
from lanescope.prompts.tree import Node, upwards

SECOND = 10**9  # In nanoseconds.
_HOUR_SECONDS = 3600
# A read of this share of the input or more is not just a system prompt. It comes from a call that the log omits.
_MAX_UNSEEN_SHARE = 0.9


class SentPrompt(Struct, eq=False):
    """One call, as a cache sees it."""

    start_ns: int
    end_ns: int
    tip: Node  # The prompt's last node.
    caching: Caching
    input_tokens: int
    lifetime_seconds: int  # The lifetime of what it writes, unless a breakpoint asks for another.
    # The recorded usage. If the breakpoints are not known, it shows how far they reached.
    read_tokens: int | None = None
    written_tokens: int | None = None
    grace_seconds: int = 0  # How long past their lifetime it still finds prefixes.


class Hit(Struct, frozen=True):
    """The prefix that a call reads from the cache."""

    items: int  # The length of the prefix.
    tokens: int | None  # The provider's count of it, if that is known.


class _Entry(Struct):
    """A cached prefix, which expires `lifetime_seconds` after it was last used."""

    writer: SentPrompt
    lifetime_seconds: int
    used_ns: int


class _Mark(Struct, gc=False):
    """A breakpoint, resolved to the node that it follows and to its lifetime."""

    node: Node
    lifetime_seconds: int


class _PendingWrite(Struct, order=True):
    """A call that is still running. These sort by their end, and then in the order that they were sent."""

    end_ns: int
    sequence: int
    call: SentPrompt
    marks: list[_Mark]


class _Landmarks(Struct):
    """The nodes of one prompt that can take a breakpoint."""

    by_depth: dict[int, Node] = {}
    system: Node | None = None  # The last of its tools and instructions.


class _LandmarkFinder:
    """Finds a prompt's landmarks without walking back to its start, by taking over those of the prompt it extends.

    Invariant: the landmarks that are stored under a node's id lie on the path from the root to that node.
    """

    def __init__(self) -> None:
        self._by_tip: dict[int, _Landmarks] = {}

    def find(self, tip: Node, depths: set[int]) -> _Landmarks:
        """Return the prompt's nodes at these depths, and the end of its tools and instructions."""
        found = _Landmarks()
        missing = {depth for depth in depths if 0 < depth <= tip.depth}
        knows_system = False
        for node in upwards(tip):
            if node.depth in missing:
                found.by_depth[node.depth] = node
                missing.remove(node.depth)
            if not knows_system and node.item.kind in STABLE_KINDS:
                found.system = node
                knows_system = True
            if earlier := self._by_tip.pop(node.id, None):
                for depth in missing & earlier.by_depth.keys():
                    found.by_depth[depth] = earlier.by_depth[depth]
                    missing.remove(depth)
                found.system = found.system or earlier.system
                knows_system = True
            if knows_system and not missing:
                break
        self._by_tip[tip.id] = found
        return found


class PromptCache:
    """Predicts what each call reads from one route's cache. Give it calls in the order that they were sent.

    Invariant: a call's writes wait in `_pending` until a later call starts at or after its end. They then go to
    `_prefixes` if the route caches every prefix, and to `_entries` if it caches only at breakpoints.
    """

    def __init__(self, rule: Cache) -> None:
        self._rule = rule
        self._prefixes = Prefixes[SentPrompt]()
        self._entries: dict[int, _Entry] = {}  # By the id of the prefix's last node.
        self._pending: list[_PendingWrite] = []  # A heap.
        self._sequence = count()
        self._landmarks = _LandmarkFinder()
        # Agents' logs omit the system prompt and tools, which stay cached between conversations.
        self._unseen_start: _Entry | None = None

    def send(self, call: SentPrompt) -> Hit | None:
        """Return what the call reads, and queue what it writes."""
        while self._pending and self._pending[0].end_ns <= call.start_ns:
            self._write(heapq.heappop(self._pending))
        if call.input_tokens < self._rule.min_tokens:
            return None

        caches_every_prefix = self._rule.writes == "everywhere"
        marks = [] if caches_every_prefix else self._marks(call)
        heapq.heappush(self._pending, _PendingWrite(call.end_ns, next(self._sequence), call, marks))
        if caches_every_prefix:
            return self._read_longest_prefix(call)
        if call.caching.partial:
            return self._read_partial(call, marks)
        return self._read_entries(call, marks)

    def _write(self, finished: _PendingWrite) -> None:
        call = finished.call
        if self._rule.writes == "everywhere":
            self._prefixes.add(call.tip, call)
            return
        for mark in finished.marks:
            self._entries[mark.node.id] = _Entry(call, mark.lifetime_seconds, used_ns=call.start_ns)

    def _read_longest_prefix(self, call: SentPrompt) -> Hit | None:
        for items, writer in self._prefixes.users(call.tip):
            if _can_read(call, writer, writer.start_ns, writer.lifetime_seconds):
                return _hit(items, writer)
        return None

    def _read_entries(self, call: SentPrompt, marks: list[_Mark]) -> Hit | None:
        """Return the first live entry within the look-back of a breakpoint, and renew its lifetime."""
        # If the breakpoints are not known, neither is how far back they reach.
        look_back = None if call.caching.breakpoints is None else self._rule.look_back
        for mark in marks:
            for position in islice(look_back_positions(mark.node), look_back):
                for node in position:
                    entry = self._entries.get(node.id)
                    if entry and _can_read(call, entry.writer, entry.used_ns, entry.lifetime_seconds):
                        entry.used_ns = call.start_ns
                        return _hit(node.depth, entry.writer)
        return None

    def _read_partial(self, call: SentPrompt, marks: list[_Mark]) -> Hit | None:
        """Read for a prompt whose start is unseen. If none of its items is cached, that start still may be."""
        hit = self._read_entries(call, marks)
        start = self._unseen_start
        if hit is not None:
            # Reading any item reads the unseen start too, which renews it.
            if start:
                self._unseen_start = _Entry(start.writer, call.lifetime_seconds, used_ns=call.start_ns)
            return hit

        # The call read no item, so what it did read is the size of the unseen start.
        read_tokens = call.read_tokens or 0
        if 0 < read_tokens < _MAX_UNSEEN_SHARE * call.input_tokens:
            self._unseen_start = _Entry(call, call.lifetime_seconds, used_ns=call.start_ns)
        # Passing the call as its own writer tests only the lifetime, and not the settings.
        if start and _can_read(call, call, start.used_ns, start.lifetime_seconds):
            return Hit(items=0, tokens=start.writer.read_tokens)
        return None

    def _marks(self, call: SentPrompt) -> list[_Mark]:
        """Return the call's breakpoints, the last first.

        If they are not known, assume the usual ones: at the end, and after the tools and instructions.
        """
        caching = call.caching
        tip = call.tip
        are_unknown = caching.breakpoints is None
        default_seconds = caching.seconds or self._rule.lifetime_seconds
        seconds_by_depth = {
            given.items: given.seconds or default_seconds for given in caching.breakpoints or ()
        }
        if are_unknown or self._rule.writes == "end":
            seconds_by_depth.setdefault(tip.depth, call.lifetime_seconds)

        landmarks = self._landmarks.find(tip, set(seconds_by_depth))
        marks = [_Mark(node, seconds_by_depth[depth]) for depth, node in landmarks.by_depth.items()]
        assumes_system_mark = are_unknown and not caching.partial and self._rule.writes == "breakpoints"
        if assumes_system_mark and landmarks.system and landmarks.system is not tip:
            marks.append(_Mark(landmarks.system, call.lifetime_seconds))
        return sorted(marks, key=lambda mark: mark.node.depth, reverse=True)


def expected_read(call: SentPrompt, tokens_before: Callable[[int], int], hit: Hit | None, rule: Cache) -> int:
    """Return the cache-read tokens that the provider should report for this hit."""
    if hit is None:
        return 0
    prefix_tokens = hit.tokens or tokens_before(hit.items)
    tokens = min(call.input_tokens, prefix_tokens)
    if tokens < rule.min_tokens:
        return 0
    if rule.writes == "everywhere":
        return max(0, tokens - (tokens - rule.block_offset) % rule.block_tokens)
    return tokens


def lifetime_of(caching: Caching, written: int, written_1h: int, rule: Cache, earlier: int | None) -> int:
    """Return the seconds for which the end of a prompt stays cached.

    The best evidence is what the request asked for, then how its writes were billed, and then the lifetime that
    its conversation had `earlier`.
    """
    if caching.breakpoints:
        return caching.breakpoints[-1].seconds or caching.seconds or rule.lifetime_seconds
    if caching.seconds:
        return caching.seconds
    if written:
        return _HOUR_SECONDS if written_1h == written else rule.lifetime_seconds
    return earlier or rule.lifetime_seconds


def look_back_positions(start: Node) -> Iterator[list[Node]]:
    """Yield the nodes from `start` backwards, grouped into the positions that a provider's look-back counts.

    A run of tool calls, or of tool results, is one position. Any other item is a position of its own.
    """
    run: list[Node] = []
    for node in upwards(start):
        kind = node.item.kind
        if run:
            continues_run = kind == run[0].item.kind and kind in ("tool_call", "tool_result")
            if not continues_run:
                yield run
                run = []
        run.append(node)
    yield run


def _hit(items: int, writer: SentPrompt) -> Hit:
    """Return a hit on the writer's first `items`. The provider's count is known only if that is all of them."""
    if items < writer.tip.depth:
        return Hit(items, tokens=None)
    if writer.written_tokens and writer.caching.breakpoints is None:
        cached_tokens = (writer.read_tokens or 0) + writer.written_tokens
        return Hit(items, cached_tokens)
    return Hit(items, writer.input_tokens)


def _can_read(call: SentPrompt, writer: SentPrompt, used_ns: int, lifetime_seconds: int) -> bool:
    """Return whether the writer's prefix is still cached, and was written under the same settings as the call."""
    is_unexpired = call.start_ns - used_ns <= (lifetime_seconds + call.grace_seconds) * SECOND
    return is_unexpired and writer.caching.settings == call.caching.settings
