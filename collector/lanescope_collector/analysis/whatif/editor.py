"""Applies a policy to one observed conversation, call by call.

The allocator's own walk decides what is cleared and cut. It is given each item's size as first seen, which is close to
what a calibrated counter would give. Only what a call adds or clears is touched, so that the time for a replay is
linear in the conversation's length.
"""

from bisect import bisect_right

from lanescope.prompts.tree import Node
from lanescope.providers import breakpoints
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.whatif import layout
from lanescope_collector.analysis.whatif.edit_plan import EditPlan, WalkMarks
from lanescope_collector.analysis.whatif.edited_prompt import EditedItem, EditedPrompt
from lanescope_collector.analysis.whatif.recorded_prompt import Change, RecordedPrompt
from lanescope_collector.calls.bills import Draft

MIN_SCALE = 0.1


class Editor:
    """Turns each recorded prompt of a conversation into the prompt that a policy would send.

    Invariant: between calls of `send`, the plan covers every item of `recorded`, and `edited` is `recorded` with that
    plan applied. `cleared` and `revisits` describe the latest call alone.
    """

    def __init__(self, must_keep: frozenset[str], model: str | None = None) -> None:
        self.recorded = RecordedPrompt(model)
        self.edited = EditedPrompt(self.recorded, must_keep)
        # How many items the latest call was the first to clear.
        self.cleared = 0
        # For each revisit in the latest call, the tokens that would have to be read again.
        self.revisits: list[int] = []
        self._plan: EditPlan | None = None

    @property
    def plan(self) -> EditPlan:
        """The current plan. There is none before the first `send`."""
        assert self._plan
        return self._plan

    @property
    def last(self) -> EditedItem:
        return self.edited.last

    @property
    def history_tokens(self) -> int:
        return self.edited.last.tokens - self.edited.tokens_before(self.plan.prefix_items)

    @property
    def recorded_history_tokens(self) -> int:
        return self.recorded.ends[-1] - self.recorded.ends[self.plan.prefix_items]

    def send(self, change: Change, policy: Policy) -> Draft | None:
        """Return what the conversation's next call would send, or None if its required items do not fit."""
        held = len(self.recorded.nodes)
        shared = self.recorded.shared_items(change)
        only_appends = shared == held
        cleared_before = len(self.edited.ever_cleared)
        self.revisits = []
        previous_depth = 0
        if only_appends:
            self.revisits = self._find_revisits(change.nodes[shared - change.kept :])
            previous_depth = self.edited.depths[-1]

        self.recorded.apply(change, shared)
        new_items = self.recorded.items[shared:]
        has_same_policy = self._plan is not None and self._plan.policy is policy
        if has_same_policy and only_appends and self.plan.can_append(new_items):
            self.edited.mark_stale(change.kept)
            if new_items:
                self._add_steps(held)
            self.edited.rebuild(self.plan)
        else:
            self._start_plan(policy)

        fits = self.plan.prefix_fits and self._shrink_to_fit()
        self.cleared = len(self.edited.ever_cleared) - cleared_before
        return self._draft(previous_depth) if fits else None

    def edited_offset(self, recorded_offset: int) -> int:
        """Return where a point of the recorded prompt lies in the edited one. Both are in tokens from the start."""
        unseen = self.recorded.unseen
        if recorded_offset <= unseen or not self.last.edits:
            return recorded_offset
        position = bisect_right(self.recorded.ends, recorded_offset - unseen) - 1
        into_item = recorded_offset - unseen - self.recorded.ends[position]
        item_start = self.edited.tokens_before(position)
        item_end = self.edited.tokens_before(min(position + 1, len(self.edited.items)))
        return unseen + min(item_start + into_item, item_end)

    def _find_revisits(self, new_nodes: list[Node]) -> list[int]:
        """Return the tokens to read again for each new tool call whose target had been cleared or cut.

        The model chose these calls on seeing the previous prompt, so this must run before the change is applied.
        """
        if self._plan is None:
            return []
        recorded = self.recorded
        sizes = []
        targets = {node.item.target for node in new_nodes if node.item.kind == "tool_call"}
        for target in targets:
            if not target:
                continue
            lost_sizes = []
            for position in self._plan.positions_by_target.get(target, ()):
                if self.edited.items[position].form is not recorded.items[position]:
                    lost_sizes.append(recorded.ends[position + 1] - recorded.ends[position])
            if lost_sizes:
                sizes.append(sum(lost_sizes))
        return sizes

    def _start_plan(self, policy: Policy) -> None:
        """Discard all decisions, and walk the whole history again."""
        self._plan = EditPlan(policy, self.recorded.items)
        self.edited.mark_stale(0)
        self.edited.rebuild(self._plan)
        self._add_steps(self._plan.prefix_items)

    def _add_steps(self, start: int) -> None:
        """Add the items from position `start` to the plan, with a call of the walk wherever the model was called."""
        plan = self.plan
        items = self.recorded.items[start:]
        plan.note_items(start, items)
        steps = layout.split_into_steps(items)
        for index, step_items in enumerate(steps):
            step = plan.add_step(start, step_items)
            start += len(step_items)
            if index == len(steps) - 1:
                self.edited.rebuild(plan)
                self._walk_one_call(self.history_tokens)
            elif step.size.kind != "answer":
                # The call that followed this step is not being replayed, so its size is estimated.
                self._walk_one_call(round(plan.walk.tokens() * self._scale()))
        self.edited.rebuild(plan)

    def _walk_one_call(self, history_tokens: int) -> None:
        """Let the walk decide on one call, whose history would be `history_tokens` if nothing more were edited."""
        plan = self.plan
        before = plan.marks()
        plan.shrunk_before_last_call = before.shrunk
        self._clear_and_cut(history_tokens)
        self._mark_stale_since(before)

    def _clear_and_cut(self, history_tokens: int) -> None:
        """Move the walk's marks as the policy requires."""
        walk = self.plan.walk
        # The room is in the provider's tokens, and the walk counts in its own.
        spare = int((self._history_room() - history_tokens) / self._scale())
        walk.call(walk.tokens() + spare)

    def _mark_stale_since(self, before: WalkMarks) -> None:
        position = self.plan.first_changed_position(before)
        if position is not None:
            self.edited.mark_stale(position)

    def _scale(self) -> float:
        """Return how many tokens the provider counts for each token that the walk counts."""
        return max(MIN_SCALE, self.recorded_history_tokens / max(1, self.plan.estimated_tokens))

    def _tokens_before_history(self) -> int:
        return self.recorded.unseen + self.edited.tokens_before(self.plan.prefix_items)

    def _history_room(self) -> int:
        policy = self.plan.policy
        left = policy.input_capacity - self._tokens_before_history()
        return min(left, policy.lanes["conversation"].max_tokens)

    def _shrink_to_fit(self) -> bool:
        """Remove what is still over the limit, and return whether the history then fits.

        Sizes can change after the walk is given them. The excess is taken from older steps first, then from the last.
        """
        plan = self.plan
        walk = plan.walk
        last_step = len(plan.steps) - 1
        excess = self.history_tokens - self._history_room()
        while excess > 0 and walk.cut < last_step:
            before = plan.marks()
            walk.fit(walk.tokens() - 1)
            if plan.marks() == before:
                break
            self._mark_stale_since(before)
            self.edited.rebuild(plan)
            excess = self.history_tokens - self._history_room()
        if excess > 0 and plan.steps:
            self.edited.shorten_last_step(plan, excess)
            excess = self.history_tokens - self._history_room()
        return excess <= 0

    def _draft(self, previous_depth: int) -> Draft | None:
        """Describe the edited prompt for billing. `previous_depth` is the length of the prompt that it extends."""
        recorded = self.recorded
        edited = self.edited
        last = edited.last
        if not last.tip:
            return None

        def tokens_before(sent_items: int) -> int:
            position = bisect_right(edited.depths, sent_items) - 1
            return recorded.unseen + edited.tokens_before(position)

        first_edit = bisect_right(edited.items, 0, key=lambda item: item.edits)
        return Draft(
            tip=last.tip,
            tokens=recorded.unseen + last.tokens,
            tokens_before=tokens_before,
            is_recorded=not last.edits,
            marks=self._breakpoints(last.tip.depth, previous_depth),
            unchanged=recorded.unseen + recorded.ends[first_edit],
        )

    def _breakpoints(self, depth: int, previous_depth: int) -> list[int]:
        """Return where `fit` would put cache breakpoints, each as the number of items before it."""
        reuse_points = breakpoints.reuse_points(
            last=depth, before_notes=[], reads_past_notes=True, settled=self._clearing_boundaries()
        )
        # A log omits the system prompt, so the breakpoint that would follow it follows the first item.
        prefix = self.edited.depths[self.plan.prefix_items] or 1
        is_beyond_look_back = depth - previous_depth >= breakpoints.LOOK_BACK
        return breakpoints.places(reuse_points, prefix, previous_depth if is_beyond_look_back else 0)

    def _clearing_boundaries(self) -> list[int]:
        """Return where clearing stopped, before and after this call.

        `fit` puts breakpoints there, because the next clearing rewrites only what follows.
        """
        plan = self.plan
        boundaries = []
        for number in (plan.shrunk_before_last_call, plan.walk.shrunk):
            if 0 < number < len(plan.steps):
                boundaries.append(self.edited.depths[plan.steps[number].start])
        return boundaries
