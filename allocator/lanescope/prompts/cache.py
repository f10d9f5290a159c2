"""A model of one route's prompt cache: lifetimes, breakpoints, look-back and minimums. Its clock is the calls' own."""

import heapq
from collections.abc import Callable, Iterator
from itertools import count, islice

from msgspec import Struct

from lanescope.models.rules import Cache
from lanescope.prompts.items import STABLE_KINDS, Caching
from lanescope.prompts.prefixes import Prefixes
from lanescope.prompts.tree import Node, upwards

SECOND = 10**9


class SentPrompt(Struct, eq=False):
    """One call, as a cache sees it."""

    start_ns: int
    end_ns: int
    tip: Node
    caching: Caching
    input_tokens: int
    lifetime_seconds: int  # Of what it writes, unless a breakpoint says otherwise.
    # As recorded. Where breakpoints are not known, these show later calls where they were.
    read_tokens: int | None = None
    written_tokens: int | None = None
    grace_seconds: int = 0  # How long past their lifetime it still finds prefixes.


class Hit(Struct, frozen=True):
    items: int  # How many are read.
    tokens: int | None  # The provider's count of them, if it gave one.


class _Entry(Struct):
    writer: SentPrompt
    seconds: int
    used_ns: int


class _Landmarks(Struct):
    """Some nodes of one prompt. The next prompt takes them over, and need not walk back to its start."""

    by_depth: dict[int, Node] = {}
    system: Node | None = None  # The last of its tools and instructions.


Marks = list[tuple[Node, int]]  # Breakpoints with their lifetimes, the last first.


class PromptCache:
    """Give it calls in the order that they were sent."""

    def __init__(self, rule: Cache) -> None:
        self._rule = rule
        self._prefixes = Prefixes[SentPrompt]()
        self._entries: dict[int, _Entry] = {}
        self._running: list[tuple[int, int, SentPrompt, Marks]] = []
        self._landmarks: dict[int, _Landmarks] = {}  # By the id of a prompt's last node.
        self._order = count()
        # Agents' logs omit the system prompt and tools, which stay cached between conversations.
        self._unseen_start: _Entry | None = None

    def send(self, call: SentPrompt) -> Hit | None:
        """What the call reads."""
        while self._running and self._running[0][0] <= call.start_ns:
            self._write(*heapq.heappop(self._running)[2:])
        if call.input_tokens < self._rule.min_tokens:
            return None
        marks = [] if self._rule.writes == "everywhere" else self._breakpoints(call)
        heapq.heappush(self._running, (call.end_ns, next(self._order), call, marks))
        if self._rule.writes != "everywhere":
            return (
                self._read_partial(call, marks) if call.caching.partial else self._read_entries(call, marks)
            )
        for items, writer in self._prefixes.users(call.tip):
            if _is_live(writer, writer.start_ns, writer.lifetime_seconds, call):
                return _hit(items, writer)
        return None

    def _write(self, call: SentPrompt, marks: Marks) -> None:
        if self._rule.writes == "everywhere":
            self._prefixes.add(call.tip, call)
            return
        for node, seconds in marks:
            self._entries[node.id] = _Entry(call, seconds, call.start_ns)

    def _read_entries(self, call: SentPrompt, marks: Marks) -> Hit | None:
        # Where the breakpoints are not known, neither is how far back they reach.
        reach = None if call.caching.breakpoints is None else self._rule.look_back
        for mark, _ in marks:
            for node in (node for run in islice(positions(mark), reach) for node in run):
                entry = self._entries.get(node.id)
                if entry and _is_live(entry.writer, entry.used_ns, entry.seconds, call):
                    entry.used_ns = call.start_ns
                    return _hit(node.depth, entry.writer)
        return None

    def _read_partial(self, call: SentPrompt, marks: Marks) -> Hit | None:
        hit = self._read_entries(call, marks)
        start = self._unseen_start
        if start and not _is_live(call, start.used_ns, start.seconds, call):
            start = None
        if hit is None:
            hit = Hit(0, start.writer.read_tokens) if start else None
            # A read of nearly everything comes from a call that the log does not show.
            is_start = 0 < (call.read_tokens or 0) < 0.9 * call.input_tokens
            start = _Entry(call, call.lifetime_seconds, call.start_ns) if is_start else None
        elif known := self._unseen_start:
            start = _Entry(known.writer, call.lifetime_seconds, call.start_ns)
        self._unseen_start = start or self._unseen_start
        return hit

    def _breakpoints(self, call: SentPrompt) -> Marks:
        """If they are not known, the usual ones: at the end, and after the system."""
        tip = call.tip
        given = call.caching.breakpoints
        seconds = {
            mark.items: mark.seconds or call.caching.seconds or self._rule.lifetime_seconds
            for mark in given or ()
        }
        if given is None or self._rule.writes == "end":
            seconds.setdefault(tip.depth, call.lifetime_seconds)
        found = self._find(tip, set(seconds))
        marks = [(node, seconds[depth]) for depth, node in found.by_depth.items()]
        is_usual = given is None and not call.caching.partial and self._rule.writes == "breakpoints"
        if is_usual and found.system and found.system is not tip:
            marks.append((found.system, call.lifetime_seconds))
        return sorted(marks, key=lambda mark: -mark[0].depth)

    def _find(self, tip: Node, depths: set[int]) -> _Landmarks:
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
            if earlier := self._landmarks.pop(node.id, None):
                found.by_depth |= {
                    depth: earlier.by_depth[depth] for depth in missing & earlier.by_depth.keys()
                }
                missing -= earlier.by_depth.keys()
                found.system = found.system or earlier.system
                knows_system = True
            if knows_system and not missing:
                break
        self._landmarks[tip.id] = found
        return found


def expected_read(call: SentPrompt, tokens_before: Callable[[int], int], hit: Hit | None, rule: Cache) -> int:
    if hit is None:
        return 0
    tokens = min(call.input_tokens, hit.tokens or tokens_before(hit.items))
    if tokens < rule.min_tokens:
        return 0
    return tokens - tokens % rule.block_tokens if rule.writes == "everywhere" else tokens


def lifetime_of(caching: Caching, written: int, written_1h: int, rule: Cache, earlier: int | None) -> int:
    """Of the prompt's end: as the request asked, as its writes were billed, or as its conversation had it `earlier`."""
    if caching.breakpoints or caching.seconds:
        return (
            (caching.breakpoints and caching.breakpoints[-1].seconds)
            or caching.seconds
            or rule.lifetime_seconds
        )
    if written:
        return 3600 if written_1h == written else rule.lifetime_seconds
    return earlier or rule.lifetime_seconds


def positions(start: Node) -> Iterator[list[Node]]:
    """The blocks from here back, as a look-back counts them: a run of tool calls, or of results, is one."""
    run: list[Node] = []
    for node in upwards(start):
        if run and not (
            node.item.kind == run[0].item.kind and node.item.kind in ("tool_call", "tool_result")
        ):
            yield run
            run = []
        run.append(node)
    yield run


def _hit(items: int, writer: SentPrompt) -> Hit:
    if items < writer.tip.depth:
        return Hit(items, None)
    kept = writer.written_tokens and (writer.read_tokens or 0) + writer.written_tokens
    return Hit(items, kept if kept and writer.caching.breakpoints is None else writer.input_tokens)


def _is_live(writer: SentPrompt, used_ns: int, seconds: int, call: SentPrompt) -> bool:
    return (
        call.start_ns - used_ns <= (seconds + call.grace_seconds) * SECOND
        and writer.caching.settings == call.caching.settings
    )
