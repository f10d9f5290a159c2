"""The latest prompt of one conversation, as it would be sent under a policy."""

from bisect import bisect_right

from msgspec import Struct
from msgspec.structs import replace

from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node
from lanescope_collector.analysis.whatif import layout
from lanescope_collector.analysis.whatif.edit_plan import EditPlan
from lanescope_collector.analysis.whatif.recorded_prompt import RecordedPrompt


class EditedItem(Struct, gc=False):
    """One recorded item as it would be sent, with running totals up to and including it."""

    form: Item | None = None  # None if the item is dropped.
    tip: Node | None = None  # The last node that is sent so far.
    tokens: int = 0
    drops: int = 0
    dropped_history_tokens: int = 0
    must_keep_losses: int = 0  # Items that `must_keep` names, and that are not sent whole.
    edits: int = 0  # Items that are dropped, cleared or shortened.


_EMPTY = EditedItem()


class EditedPrompt:
    """Applies a plan to a recorded prompt, and builds again only the part that has changed.

    Invariant: `items[n]` is what becomes of recorded item n, and `depths[n]` is how many nodes are sent for the first
    n recorded items. The entries before `_stale_from` agree with the plan. After `rebuild`, all of them do.
    """

    def __init__(self, recorded: RecordedPrompt, must_keep: frozenset[str]) -> None:
        self.items: list[EditedItem] = []
        self.depths = [0]
        # The ids of all the nodes that have ever been cleared or shortened.
        self.ever_cleared: set[int] = set()
        # The names in `must_keep` that some item has had.
        self.matched: set[str] = set()
        self._recorded = recorded
        self._must_keep = must_keep
        self._stale_from = 0

    @property
    def last(self) -> EditedItem:
        """The last item, whose totals are those of the whole prompt."""
        return self.items[-1] if self.items else _EMPTY

    def tokens_before(self, position: int) -> int:
        """Return the tokens that are sent for the recorded items before `position`."""
        return self.items[position - 1].tokens if position else 0

    def mark_stale(self, position: int) -> None:
        """Have the next `rebuild` start at `position`, or earlier."""
        self._stale_from = min(self._stale_from, position)

    def rebuild(self, plan: EditPlan) -> None:
        """Bring the stale and the missing entries into line with the plan."""
        self._truncate(self._stale_from)
        for position in range(len(self.items), plan.prefix_items):
            is_dropped = position in plan.prefix_drops
            self._append(None if is_dropped else self._recorded.items[position], plan)
        walk = plan.walk
        first_step = bisect_right(plan.steps, len(self.items), key=lambda step: step.start) - 1
        for number in range(max(0, first_step), len(plan.steps)):
            step = plan.steps[number]
            is_dropped = number < walk.cut and not step.size.pinned and number not in walk.kept_behind_cut()
            forms = step.small if walk.is_shrunk(number) else step.whole
            for offset in range(len(self.items) - step.start, len(forms)):
                form = None if is_dropped else forms[offset]
                follows_cut = number == walk.cut and offset == 0
                self._append(form, plan, follows_cut=follows_cut)
        self._stale_from = len(self.items)

    def shorten_last_step(self, plan: EditPlan, excess: int) -> None:
        """Take up to `excess` tokens out of the last step's tool results, for this call only."""
        step = plan.steps[-1]
        self._truncate(step.start)
        resized = [
            replace(form, tokens=self._recorded.size(position, form))
            for position, form in enumerate(step.whole, step.start)
        ]
        max_tokens = sum([item.tokens for item in resized]) - excess
        shortened = layout.shorten_results(resized, max_tokens)
        for whole, before, after in zip(step.whole, resized, shortened, strict=True):
            self._append(whole if after is before else after, plan)
        self._stale_from = step.start

    def _truncate(self, position: int) -> None:
        del self.items[position:]
        del self.depths[position + 1 :]

    def _append(self, form: Item | None, plan: EditPlan, *, follows_cut: bool = False) -> None:
        """Add the next recorded item in the given form. This runs for every item, so it is kept in one piece."""
        recorded = self._recorded
        position = len(self.items)
        previous = self.items[-1] if position else _EMPTY
        node = recorded.nodes[position]
        is_edited = form is not recorded.items[position]
        tip = previous.tip
        tokens = previous.tokens
        drops = previous.drops
        dropped_history_tokens = previous.dropped_history_tokens
        must_keep_losses = previous.must_keep_losses
        edits = previous.edits

        # A stand-in line marks the cut, if any of the history has been dropped.
        if follows_cut and plan.walk.stand_in and drops > len(plan.prefix_drops):
            tip = _child(tip, layout.STAND_IN)
            tokens += layout.STAND_IN.tokens
        if form is None:
            drops += 1
            if position >= plan.prefix_items:
                dropped_history_tokens += recorded.ends[position + 1] - recorded.ends[position]
        else:
            # Up to the first edit, the recorded nodes serve as they are.
            tip = _child(tip, form) if is_edited or edits else node
            tokens += recorded.size(position, form)
            if is_edited:
                self.ever_cleared.add(node.id)

        names = self._must_keep.intersection((node.item.kind, node.item.tool, node.item.tool_call_id))
        self.matched |= names
        if is_edited:
            edits += 1
            if names:
                must_keep_losses += 1
        self.items.append(
            EditedItem(form, tip, tokens, drops, dropped_history_tokens, must_keep_losses, edits)
        )
        self.depths.append(tip.depth if tip else 0)


def _child(parent: Node | None, item: Item) -> Node:
    """Return a node for `item` after `parent`. Equal prompts get equal ids."""
    parent_id = parent.id if parent else 0
    return Node(parent, item, hash((parent_id, item.digest)))
