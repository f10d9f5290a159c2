"""What a policy has decided about one conversation: which tool schemas and steps are dropped, and which are shrunk."""

from itertools import takewhile

from msgspec import Struct

from lanescope.content.stand_ins import marks_cuts
from lanescope.prompts.items import STABLE_KINDS, Item
from lanescope.selection.policy import Policy
from lanescope.selection.walk import Walk
from lanescope_collector.analysis.whatif import layout


class WalkMarks(Struct, frozen=True, gc=False):
    """Where the allocator's walk stood at one moment. All the fields are numbers of steps."""

    cut: int
    shrunk: int
    kept_behind_cut: tuple[int, ...]


class EditPlan:
    """Holds one policy's decisions on one growing history. Another policy or a rewritten history needs a new plan.

    Invariant: `steps` cover the items that follow the stable prefix, in order and without gaps. `walk` has been
    given exactly those steps, and its marks only move forward.
    """

    def __init__(self, policy: Policy, items: list[Item]) -> None:
        """Decide on the stable prefix at the start of `items`. The history is added later, step by step."""
        prefix = list(takewhile(lambda item: item.kind in STABLE_KINDS, items))
        drops = layout.select_prefix(policy, prefix) if prefix else {}
        self.policy = policy
        self.prefix_items = len(prefix)
        self.prefix_fits = drops is not None
        # For each dropped tool schema, by position: the reason.
        self.prefix_drops = drops or {}
        self.steps: list[layout.ItemStep] = []
        self.walk = Walk(
            clear=policy.clear,
            eviction_step=policy.lanes["conversation"].eviction_step,
            stand_in=layout.STAND_IN.tokens if marks_cuts(policy) else 0,
        )
        # The size of the whole history, by the sizes that the walk is given.
        self.estimated_tokens = 0
        self.shrunk_before_last_call = 0
        # For each target, such as a file: the positions of the latest tool call on it and of that call's result.
        self.positions_by_target: dict[int, list[int]] = {}

    def can_append(self, new_items: list[Item]) -> bool:
        """Return whether these items leave the steps so far as they are, by beginning a step of their own."""
        if not self.steps:
            return False
        return not new_items or layout.starts_step(new_items[0], self.steps[-1].size.kind)

    def note_items(self, start: int, items: list[Item]) -> None:
        """Note the sizes and targets of new items. The first of them is at position `start`."""
        self.estimated_tokens += sum([item.tokens for item in items])
        for position, item in enumerate(items, start):
            if item.target is None:
                continue
            call_position = []
            if item.kind == "tool_result":
                call_position = self.positions_by_target.get(item.target, [])[:1]
            self.positions_by_target[item.target] = [*call_position, position]

    def add_step(self, start: int, items: list[Item]) -> layout.ItemStep:
        """Add one step, whose first item is at position `start`."""
        is_task = not self.steps and items[0].kind in layout.USER_KINDS
        pinned = is_task and bool(self.policy.keep_first_user)
        step = layout.measure_step(start, items, self.policy, pinned=pinned)
        self.steps.append(step)
        self.walk.add(step.size)
        return step

    def marks(self) -> WalkMarks:
        walk = self.walk
        return WalkMarks(cut=walk.cut, shrunk=walk.shrunk, kept_behind_cut=walk.kept_behind_cut())

    def first_changed_position(self, before: WalkMarks) -> int | None:
        """Return the position of the first item that the walk's moves since `before` affect, if it has moved."""
        walk = self.walk
        if walk.cut != before.cut:
            # A step behind the old cut changes too, if it was kept then and is not now, or the reverse.
            changed_behind_cut = set(before.kept_behind_cut).symmetric_difference(walk.kept_behind_cut())
            first_step = min({before.cut, *changed_behind_cut})
            return self.steps[first_step].start
        if walk.shrunk != before.shrunk:
            return self.steps[before.shrunk].start
        return None
