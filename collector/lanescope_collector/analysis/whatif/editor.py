"""One observed conversation under a policy, call by call. Only what a call adds or clears is touched.

The allocator's own walk decides. It is given each item's size when first seen, which a calibrated count comes close to.
"""

from bisect import bisect_right
from itertools import accumulate, takewhile

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.stand_ins import marks_cuts
from lanescope.prompts.items import STABLE_KINDS, Item
from lanescope.prompts.tree import Node
from lanescope.providers import breakpoints
from lanescope.selection.policy import Policy
from lanescope.selection.walk import Walk
from lanescope_collector.analysis.whatif import layout
from lanescope_collector.analysis.whatif.bills import Draft


class Change(Struct, frozen=True):
    """How a recorded prompt differs from the one before it."""

    kept: int
    nodes: list[Node]  # Those that follow, with their sizes.
    sizes: list[int]
    unseen: int


class Place(Struct, gc=False):
    """An item as it would be sent, and sums up to and including it."""

    form: Item | None
    tip: Node | None
    tokens: int
    drops: int
    dropped_history_tokens: int
    guarded_losses: int
    edits: int


_START = Place(None, None, 0, 0, 0, 0, 0)


class Editor:
    def __init__(self, must_keep: frozenset[str], model: str | None = None) -> None:
        self.cleared = 0  # Items that the latest call was the first to clear.
        self.revisits: list[int] = []  # As in Outcome.
        self.matched: set[str] = set()
        self.prefix_drops: dict[int, str] = {}
        self._must_keep = must_keep
        self._padding = dict.fromkeys(("tool_call", "tool_result"), layout.padding(model))
        self._policy: Policy | None = None
        self._nodes: list[Node] = []
        self._items: list[Item] = []
        self._ends = [0]  # As recorded.
        self._places: list[Place] = []
        self._depths = [0]
        self._steps: list[layout.ItemStep] = []
        self._walk = Walk(None, 0, 0)
        self._front = self._unseen = self._estimate = self._shrunk_before = self._last_depth = 0
        self._stale = 0  # The first place to lay out again on the next call.
        self._fits = True
        self._ever_cleared: set[int] = set()
        self._latest: dict[int, list[int]] = {}  # For each target, the places of its latest call and result.

    @property
    def last(self) -> Place:
        return self._places[-1] if self._places else _START

    @property
    def history_tokens(self) -> int:
        return self.last.tokens - self._at(self._front).tokens

    @property
    def recorded_history_tokens(self) -> int:
        return self._ends[-1] - self._ends[self._front]

    def send(self, change: Change, policy: Policy) -> Draft | None:
        """None if the required items do not fit."""
        same = change.kept
        known = len(self._nodes)
        while (
            same < min(known, change.kept + len(change.nodes))
            and self._nodes[same].id == change.nodes[same - change.kept].id
        ):
            same += 1
        new = change.nodes[same - change.kept :]
        self.cleared, self.revisits = 0, self._revisits(new) if same == known else []
        self._last_depth = self._depths[-1] if same == known else 0
        self._unseen = change.unseen
        self._nodes[change.kept :] = change.nodes
        sizes = change.sizes[same - change.kept :]
        self._items[same:] = [
            replace(node.item, tokens=size + self._padding.get(node.item.kind, 0))
            for node, size in zip(new, sizes, strict=True)
        ]
        self._ends[change.kept :] = accumulate(change.sizes, initial=self._ends[change.kept])
        kind = self._steps[-1].size.kind if self._steps else None
        if (
            policy is not self._policy
            or same < known
            or not kind
            or (new and not layout.starts_step(new[0].item, kind))
        ):
            self._start_again(policy)
        else:
            self._stale = min(self._stale, change.kept)
            if new:
                self._add(known, policy)
            self._lay_out()
        return self._draft() if self._fits and self._squeeze(policy) else None

    def moved(self, recorded: int) -> int:
        """Where a point of the recorded prompt, in tokens, lies in the edited one."""
        if recorded <= self._unseen or not self.last.edits:
            return recorded
        place = bisect_right(self._ends, recorded - self._unseen) - 1
        inside = self._at(place).tokens + recorded - self._unseen - self._ends[place]
        return self._unseen + min(inside, self._at(min(place + 1, len(self._places))).tokens)

    def _revisits(self, new: list[Node]) -> list[int]:
        """The model chose these calls on seeing the previous prompt."""
        sizes = []
        for target in {node.item.target for node in new if node.item.kind == "tool_call"}:
            places = self._latest.get(target, ()) if target else ()
            if lost := [p for p in places if self._places[p].form is not self._items[p]]:
                sizes.append(sum([self._ends[place + 1] - self._ends[place] for place in lost]))
        return sizes

    def _start_again(self, policy: Policy) -> None:
        prefix = list(takewhile(lambda item: item.kind in STABLE_KINDS, self._items))
        drops = layout.select_prefix(policy, prefix) if prefix else {}
        self._policy = policy
        self._front = len(prefix)
        self._fits = drops is not None
        self.prefix_drops = drops or {}
        self._walk = Walk(
            policy.clear,
            policy.lanes["conversation"].eviction_step,
            layout.STAND_IN.tokens * marks_cuts(policy),
        )
        self._steps = []
        self._latest = {}
        self._stale = 0
        self._estimate = 0
        self._lay_out()
        self._add(self._front, policy)

    def _add(self, start: int, policy: Policy) -> None:
        items = self._items[start:]
        self._estimate += sum([item.tokens for item in items])
        for place, item in enumerate(items, start):
            if item.target is not None:
                earlier = self._latest.get(item.target, [])[:1] if item.kind == "tool_result" else []
                self._latest[item.target] = [*earlier, place]
        steps = layout.split(items)
        for index, members in enumerate(steps):
            is_task = (
                bool(policy.keep_first_user) and not self._steps and members[0].kind in ("user", "compaction")
            )
            step = layout.measure(start, members, policy, pinned=is_task)
            self._steps.append(step)
            self._walk.add(step.size)
            start += len(members)
            if index == len(steps) - 1:
                self._lay_out()
                self._call(policy, self.history_tokens)
            elif step.size.kind != "answer":
                self._call(policy, round(self._walk.tokens() * self._scale))
        self._lay_out()

    def _call(self, policy: Policy, history: int) -> None:
        """`history` is the provider's count of what would be sent if nothing more were done."""
        walk = self._walk
        cut = walk.cut
        anchors = walk.kept_behind_cut()
        self._shrunk_before = walk.shrunk
        self._advance(history, walk.tokens() + int((self._room(policy) - history) / self._scale))
        self._note_moves(cut, anchors, self._shrunk_before)

    def _note_moves(self, cut: int, anchors: tuple[int, ...], shrunk: int) -> None:
        """These are the walk's marks as they were. What had been dropped before them need not be laid out again."""
        walk = self._walk
        if walk.cut != cut:
            first = min({cut, *set(anchors).symmetric_difference(walk.kept_behind_cut())})
            self._stale = min(self._stale, self._steps[first].start)
        elif walk.shrunk != shrunk:
            self._stale = min(self._stale, self._steps[shrunk].start)

    def _advance(self, history: int, room: int) -> None:
        self._walk.call(room)

    @property
    def _scale(self) -> float:
        return max(0.1, self.recorded_history_tokens / max(1, self._estimate))

    def _room(self, policy: Policy) -> int:
        left = policy.input_capacity - self._unseen - self._at(self._front).tokens
        return min(left, policy.lanes["conversation"].max_tokens)

    def _squeeze(self, policy: Policy) -> bool:
        """Sizes can change after the walk is given them. What is still over is taken from older steps, then the last."""
        walk = self._walk
        last = len(self._steps) - 1
        while (over := self.history_tokens - self._room(policy)) > 0 and walk.cut < last:
            cut = walk.cut
            anchors = walk.kept_behind_cut()
            shrunk = walk.shrunk
            walk.fit(walk.tokens() - 1)
            if (cut, shrunk) == (walk.cut, walk.shrunk):
                break
            self._note_moves(cut, anchors, shrunk)
            self._lay_out()
        if over > 0 and self._steps:
            step = self._steps[-1]
            del self._places[step.start :], self._depths[step.start + 1 :]
            sized = [
                replace(form, tokens=self._size(place, form))
                for place, form in enumerate(step.whole, step.start)
            ]
            forms = layout.squeezed(sized, sum([item.tokens for item in sized]) - over)
            for whole, before, after in zip(step.whole, sized, forms, strict=True):
                self._push(whole if after is before else after)
            self._stale = step.start
        return self.history_tokens <= self._room(policy)

    def _lay_out(self) -> None:
        del self._places[self._stale :], self._depths[self._stale + 1 :]
        for place in range(len(self._places), self._front):
            self._push(None if place in self.prefix_drops else self._items[place])
        walk = self._walk
        first = bisect_right(self._steps, len(self._places), key=lambda step: step.start) - 1
        for number in range(max(0, first), len(self._steps)):
            step = self._steps[number]
            dropped = number < walk.cut and not step.size.pinned and number not in walk.kept_behind_cut()
            forms = step.small if walk.is_shrunk(number) else step.whole
            for offset in range(len(self._places) - step.start, len(forms)):
                self._push(None if dropped else forms[offset], marks_gap=number == walk.cut and not offset)
        self._stale = len(self._places)

    def _push(self, form: Item | None, *, marks_gap: bool = False) -> None:
        place = len(self._places)
        last = self.last
        node = self._nodes[place]
        tip = last.tip
        tokens = last.tokens
        edited = form is not self._items[place]
        if marks_gap and self._walk.stand_in and last.drops > len(self.prefix_drops):
            tip = _below(tip, layout.STAND_IN)
            tokens = tokens + layout.STAND_IN.tokens
        if form:
            tip = _below(tip, form) if edited or last.edits else node
            tokens += self._size(place, form)
            if edited and node.id not in self._ever_cleared:
                self._ever_cleared.add(node.id)
                self.cleared += 1
        guarded = self._must_keep.intersection((node.item.kind, node.item.tool, node.item.tool_call_id))
        self.matched |= guarded
        losses = last.guarded_losses + bool(edited and guarded)
        dropped = last.dropped_history_tokens
        if form is None and place >= self._front:
            dropped += self._ends[place + 1] - self._ends[place]
        self._places.append(
            Place(form, tip, tokens, last.drops + (form is None), dropped, losses, last.edits + edited)
        )
        self._depths.append(tip.depth if tip else 0)

    def _size(self, place: int, form: Item) -> int:
        recorded = self._ends[place + 1] - self._ends[place]
        return (
            recorded
            if form is self._items[place]
            else min(recorded, form.tokens - self._padding.get(form.kind, 0))
        )

    def _at(self, places: int) -> Place:
        return self._places[places - 1] if places else _START

    def _draft(self) -> Draft | None:
        if not (tip := self.last.tip):
            return None

        def tokens_before(items: int) -> int:
            return self._unseen + self._at(bisect_right(self._depths, items) - 1).tokens

        unchanged = self._unseen + self._ends[bisect_right(self._places, 0, key=lambda place: place.edits)]
        ends = breakpoints.ends_of(
            last=tip.depth, before_notes=[], reads_past_notes=True, settled=self._frontiers()
        )
        is_beyond_look_back = tip.depth - self._last_depth >= breakpoints.LOOK_BACK
        # A log omits the system prompt, so the breakpoint that would follow it follows the first item.
        prefix = self._depths[self._front] or 1
        return Draft(
            tip=tip,
            tokens=self._unseen + self.last.tokens,
            tokens_before=tokens_before,
            is_recorded=not self.last.edits,
            marks=breakpoints.places(ends, prefix, self._last_depth if is_beyond_look_back else 0),
            unchanged=unchanged,
        )

    def _frontiers(self) -> list[int]:
        """`fit` marks where clearing stopped, since the next one rewrites only what follows."""
        steps = self._steps
        return [
            self._depths[steps[mark].start]
            for mark in (self._shrunk_before, self._walk.shrunk)
            if 0 < mark < len(steps)
        ]


def _below(tip: Node | None, item: Item) -> Node:
    return Node(tip, item, hash((tip.id if tip else 0, item.digest)))
