"""The latest prompt of one conversation, as it was really sent."""

from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node
from lanescope_collector.analysis.whatif import layout


class Change(Struct, frozen=True):
    """How a recorded prompt differs from the one before it."""

    kept: int  # How many items at its start are the same, and have the same sizes.
    nodes: list[Node]  # The items that follow those.
    sizes: list[int]  # The tokens of each of `nodes`.
    unseen: int  # Input tokens that no item accounts for.


class RecordedPrompt:
    """Follows one conversation's prompt from call to call. No policy affects it.

    Invariant: `nodes` and `items` have one entry for each item of the latest prompt, and `ends[n]` is the size of
    the first n items by the provider's count. An entry of `items` keeps the size that it had when it was first
    seen, although later calls may correct `ends`.
    """

    def __init__(self, model: str | None) -> None:
        self.nodes: list[Node] = []
        self.items: list[Item] = []
        self.ends = [0]
        self.unseen = 0
        # By kind of item: what the allocator's counter would add to the provider's count. `items` include it.
        self.padding = dict.fromkeys(("tool_call", "tool_result"), layout.padding(model))

    def shared_items(self, change: Change) -> int:
        """Return how many items at the start of the changed prompt are already held, whatever their sizes."""
        shared = change.kept
        limit = min(len(self.nodes), change.kept + len(change.nodes))
        while shared < limit and self.nodes[shared].id == change.nodes[shared - change.kept].id:
            shared += 1
        return shared

    def apply(self, change: Change, shared: int) -> None:
        """Move on to the changed prompt. `shared` is what `shared_items` returned for it."""
        new_nodes = change.nodes[shared - change.kept :]
        new_sizes = change.sizes[shared - change.kept :]
        self.unseen = change.unseen
        self.nodes[change.kept :] = change.nodes
        self.items[shared:] = [
            replace(node.item, tokens=size + self.padding.get(node.item.kind, 0))
            for node, size in zip(new_nodes, new_sizes, strict=True)
        ]
        self.ends[change.kept :] = accumulate(change.sizes, initial=self.ends[change.kept])

    def size(self, position: int, form: Item) -> int:
        """Return what the provider would count for the item at `position`, if it were sent as `form`."""
        recorded = self.ends[position + 1] - self.ends[position]
        if form is self.items[position]:
            return recorded
        return min(recorded, form.tokens - self.padding.get(form.kind, 0))
