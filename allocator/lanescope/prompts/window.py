"""One conversation's window, call by call: each item's size as the provider counts it, and what it has cost.

Only what a call adds, drops or pays a different price for is touched, so a growing conversation takes linear time.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate

from msgspec import Struct

from lanescope.prompts.items import Item, Kind
from lanescope.prompts.tree import Node

# New items are given the growth of the input only while it is within this factor of their estimate.
TRUSTED_FACTOR = 3
TRUSTED_TOKENS = 200
WHOLE_FACTOR = (
    1.5  # The same, for the first sight of a whole prompt, where the excess may be a provider's own.
)
Group = tuple[Kind, str | None]


class ItemUsage(Struct, gc=False):
    """An item in one conversation."""

    item: Item
    first_ns: int
    last_ns: int = 0
    tokens: int | None = None  # Its size now. A provider can drop old thinking, which leaves 0.
    most_tokens: int = 0
    calls: int = 0
    sent_tokens: int = 0
    cost_usd: float | None = None
    unseen: int = 0  # As it was when the item last left the window.


class KindUsage(Struct, gc=False):
    """The items of one kind and tool in one call."""

    kind: Kind
    tool: str | None
    tokens: int
    cost_usd: float | None


class _Slot(Struct, gc=False):
    """A place in the window, and the running totals when it was taken."""

    node_id: int
    tally: ItemUsage
    tokens: int
    calls: int
    priced_calls: int
    usd_a_token: float


class Window:
    def __init__(self) -> None:
        self.unseen = 0  # Taken to lie in front of the items, where a system prompt does.
        self.compacted = False  # The latest call was the first to hold some summary.
        self.user_spoke = False  # It was the first to hold some words of the user's.
        self.thinking_dropped_at: int | None = (
            None  # The place from which the provider changed the latest call.
        )
        self.kept = 0  # The places in which it has the same items, at the same sizes, as the call before.
        self._usual_unseen: int | None = None
        self._tallies: dict[tuple[int, int], ItemUsage] = {}
        self._copies = Counter[int]()
        self._slots: list[_Slot] = []
        self._ends: list[int] = []
        self._thinking: list[int] = []
        self._groups: dict[Group, int] = {}
        self._calls = self._priced_calls = self._last_ns = self._first_unseen = 0
        self._usd_a_token = 0.0

    def send(self, tip: Node, input_tokens: int, at_ns: int, *, partial: bool, exact: bool = True) -> None:
        """Move to the next call. Its input is not `exact` if the provider ran a loop and added the steps up."""
        self.kept = len(self._slots)
        added = self._cut_back(tip)
        tallies = [self._tally(node.item, at_ns) for node in added]
        fresh = [tally for tally in tallies if tally.tokens is None]
        known = [tally for tally in tallies if tally.tokens is not None]
        estimate = sum(tally.item.tokens for tally in fresh)
        unseen = known[-1].unseen if known and not self._slots else self._usual_unseen
        room = input_tokens - (unseen or 0) - self._total - sum(tally.tokens or 0 for tally in known)
        self.compacted = self._calls > 0 and any(tally.item.kind == "compaction" for tally in fresh)
        self.thinking_dropped_at = None
        self.user_spoke = any(tally.item.kind == "user" for tally in fresh)
        if exact and self.user_spoke:
            room += self._drop_thinking(estimate - room)
        if unseen is None:
            trusted = not partial and room <= WHOLE_FACTOR * estimate + TRUSTED_TOKENS
        else:
            trusted = estimate / TRUSTED_FACTOR <= room <= TRUSTED_FACTOR * estimate + TRUSTED_TOKENS
        sizes = [tally.item.tokens for tally in fresh]
        for tally, tokens in zip(fresh, share(room, sizes) if trusted and exact else sizes, strict=True):
            tally.tokens = tokens
        for node, tally in zip(added, tallies, strict=True):
            self._push(node.id, tally)
        # An unseen system prompt can shrink, but if most of it seems to have gone, it is the items that did.
        most = input_tokens - (min(self._first_unseen, input_tokens) // 2 if partial else 0)
        if self._total > most:
            self._resize(0, share(most, [slot.tokens for slot in self._slots]))
        self.unseen = input_tokens - self._total
        if exact:
            self._usual_unseen, self._first_unseen = self.unseen, self._first_unseen or self.unseen
        self._calls += 1
        self._last_ns = at_ns

    def pay(self, bands: Sequence[tuple[int, float]] | None) -> list[KindUsage]:
        """Charge the latest call, by `bands` of tokens and dollars a million from its start. None if it has no price."""
        if bands is None:
            return [KindUsage(*group, tokens, None) for group, tokens in self._groups.items()]
        # Everything pays the widest band's rate through the running total. Only the other bands are visited.
        usual = max(bands)[1] / 1e6
        self._priced_calls += 1
        self._usd_a_token += usual
        costs = {group: tokens * usual for group, tokens in self._groups.items()}
        start = -self.unseen
        for tokens, rate in bands:
            if tokens and rate / 1e6 != usual:
                self._surcharge(start, start + tokens, rate / 1e6 - usual, costs)
            start += tokens
        return [KindUsage(*group, tokens, costs[group]) for group, tokens in self._groups.items()]

    def tokens_before(self, place: int) -> int:
        """The unseen tokens and the first `place` items."""
        return self.unseen + (self._ends[place - 1] if place else 0)

    def sizes_from(self, place: int) -> list[int]:
        return [slot.tokens for slot in self._slots[place:]]

    def tokens_among(self, digests: Collection[int], start: int) -> int:
        """The tokens of the items from `start` on that have one of these digests."""
        return sum([slot.tokens for slot in self._slots[start:] if slot.tally.item.digest in digests])

    def close(self) -> list[ItemUsage]:
        while self._slots:
            self._pop()
        return list(self._tallies.values())

    @property
    def _total(self) -> int:
        return self._ends[-1] if self._ends else 0

    def _cut_back(self, tip: Node) -> list[Node]:
        """Keep what the new prompt begins with too, and return the rest of it."""
        added = []
        slots = self._slots
        node: Node | None = tip
        while node and not (node.depth <= len(slots) and slots[node.depth - 1].node_id == node.id):
            added.append(node)
            node = node.parent
        while len(slots) > (node.depth if node else 0):
            self._copies[self._pop().tally.item.digest] -= 1
        return added[::-1]

    def _tally(self, item: Item, at_ns: int) -> ItemUsage:
        self._copies[item.digest] += 1  # The same words twice in one prompt are two items.
        key = (item.digest, self._copies[item.digest])
        if (tally := self._tallies.get(key)) is None:
            tally = self._tallies[key] = ItemUsage(item, at_ns)
        return tally

    def _drop_thinking(self, shortfall: int) -> int:
        """Some models drop earlier thinking when the user speaks. Returns the tokens freed, if that fits the count."""
        thinking = sum(self._slots[place].tokens for place in self._thinking) if shortfall > 0 else 0
        if not shortfall / 2 < thinking < 2 * shortfall or thinking < TRUSTED_TOKENS:
            return 0
        start = self.thinking_dropped_at = self._thinking[0]
        self._resize(start, [0 if s.tally.item.kind == "thinking" else s.tokens for s in self._slots[start:]])
        return thinking

    def _resize(self, start: int, sizes: list[int]) -> None:
        slots = [self._pop() for _ in sizes][::-1]
        assert len(self._slots) == start
        for slot, tokens in zip(slots, sizes, strict=True):
            slot.tally.tokens = tokens
            self._push(slot.node_id, slot.tally)

    def _push(self, node_id: int, tally: ItemUsage) -> None:
        tokens = tally.tokens or 0
        item = tally.item
        if tokens:
            group = (item.kind, item.tool)
            self._groups[group] = self._groups.get(group, 0) + tokens
            if item.kind == "thinking":
                self._thinking.append(len(self._slots))
        self._ends.append(self._total + tokens)
        self._slots.append(_Slot(node_id, tally, tokens, self._calls, self._priced_calls, self._usd_a_token))

    def _pop(self) -> _Slot:
        slot = self._slots.pop()
        _ = self._ends.pop()
        self.kept = min(self.kept, len(self._slots))
        tally = slot.tally
        calls = self._calls - slot.calls
        tally.unseen = self._usual_unseen or 0
        if self._priced_calls > slot.priced_calls:
            tally.cost_usd = (tally.cost_usd or 0) + slot.tokens * (self._usd_a_token - slot.usd_a_token)
        if slot.tokens:
            tally.calls += calls
            tally.sent_tokens += calls * slot.tokens
            if calls:
                tally.last_ns, tally.most_tokens = self._last_ns, max(tally.most_tokens, slot.tokens)
            group = (tally.item.kind, tally.item.tool)
            self._groups[group] -= slot.tokens
            if not self._groups[group]:
                del self._groups[group]
            if tally.item.kind == "thinking":
                self._thinking.pop()
        return slot

    def _surcharge(self, start: int, end: int, usd_a_token: float, costs: dict[Group, float]) -> None:
        for place in range(bisect_right(self._ends, start), len(self._slots)):
            slot = self._slots[place]
            slot_end = self._ends[place]
            if slot_end - slot.tokens >= end:
                return
            if overlap := min(end, slot_end) - max(start, slot_end - slot.tokens):
                tally = slot.tally
                tally.cost_usd = (tally.cost_usd or 0) + overlap * usd_a_token
                costs[tally.item.kind, tally.item.tool] += overlap * usd_a_token


def share(total: int, weights: list[int]) -> list[int]:
    """Whole numbers in proportion to `weights`, which add up to exactly `total`."""
    whole = sum(weights) or 1
    ends = [total * end // whole for end in accumulate(weights)]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]
