"""Follows one conversation's window call by call, to find each item's size in the provider's tokens and its cost.

A call touches only the items that it adds, drops or pays an unusual price for, so a growing conversation takes
linear time.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise

from msgspec import Struct

from lanescope.prompts.items import Item, Kind
from lanescope.prompts.tree import Node

# New items share the growth of the input only if it is within this factor of their estimate, plus these tokens.
TRUSTED_FACTOR = 3
TRUSTED_TOKENS = 200
# The factor is tighter for a conversation's first prompt, where an excess may be input that the provider added.
FIRST_PROMPT_FACTOR = 1.5

Group = tuple[Kind, str | None]  # An item's kind and tool.


class ItemUsage(Struct, gc=False):
    """How much one item was sent in one conversation, and what that cost."""

    item: Item
    first_ns: int
    last_ns: int = 0
    # Its size now, or None until it is sized. A provider can drop old thinking, which leaves 0.
    tokens: int | None = None
    most_tokens: int = 0
    calls: int = 0
    sent_tokens: int = 0
    cost_usd: float | None = None
    unseen: int = 0  # The window's unseen tokens when the item last left it.


class KindUsage(Struct, gc=False):
    """The size and cost of all items of one kind and tool in one call."""

    kind: Kind
    tool: str | None
    tokens: int
    cost_usd: float | None


class _Meter(Struct, gc=False):
    """Running totals over a conversation's calls, which spare each call a visit to every item.

    Invariant: an item that is in the window is owed the growth of the totals since it entered.
    """

    calls: int = 0
    priced_calls: int = 0
    usd_per_token: float = 0.0  # The sum of the priced calls' base rates.
    last_call_ns: int = 0
    exact_unseen: int | None = None  # The unseen tokens of the latest call that had an exact count.


class _Slot(Struct, gc=False):
    """One item in the window, with the meter's readings from when it entered."""

    node_id: int
    usage: ItemUsage
    tokens: int
    calls: int
    priced_calls: int
    usd_per_token: float


class _UsageTable:
    """The usage of every item that a conversation has held. Equal items in one prompt each have their own.

    Invariant: `copies[digest]` is the number of items with that digest in the current prompt.
    """

    def __init__(self) -> None:
        self.copies = Counter[int]()
        self.by_digest_and_copy: dict[tuple[int, int], ItemUsage] = {}

    def enter(self, item: Item, at_ns: int) -> ItemUsage:
        """Count one more copy of the item, and return that copy's usage."""
        self.copies[item.digest] += 1
        key = (item.digest, self.copies[item.digest])
        usage = self.by_digest_and_copy.get(key)
        if usage is None:
            usage = ItemUsage(item, first_ns=at_ns)
            self.by_digest_and_copy[key] = usage
        return usage


class _SlotStack:
    """The items of the current prompt, in order. An item's usage is brought up to date when it is popped.

    Invariant: `ends`, `thinking_indexes` and `tokens_by_group` describe exactly the items in `slots`. The last two
    leave out items of size 0.
    """

    def __init__(self, meter: _Meter) -> None:
        self._meter = meter
        self.slots: list[_Slot] = []
        self.ends: list[int] = []  # For each slot, the tokens up to and including it.
        self.thinking_indexes: list[int] = []
        self.tokens_by_group: dict[Group, int] = {}
        self.untouched = 0  # How many leading slots have not been popped since the latest call began.

    @property
    def tokens(self) -> int:
        return self.ends[-1] if self.ends else 0

    def push(self, node_id: int, usage: ItemUsage) -> None:
        tokens = usage.tokens or 0
        item = usage.item
        if tokens:
            group = (item.kind, item.tool)
            self.tokens_by_group[group] = self.tokens_by_group.get(group, 0) + tokens
            if item.kind == "thinking":
                self.thinking_indexes.append(len(self.slots))
        self.ends.append(self.tokens + tokens)
        meter = self._meter
        self.slots.append(_Slot(node_id, usage, tokens, meter.calls, meter.priced_calls, meter.usd_per_token))

    def pop(self) -> _Slot:
        """Remove the last slot, and add to its item's usage the calls and the cost since it was pushed."""
        meter = self._meter
        slot = self.slots.pop()
        self.ends.pop()
        self.untouched = min(self.untouched, len(self.slots))

        usage = slot.usage
        usage.unseen = meter.exact_unseen or 0
        if meter.priced_calls > slot.priced_calls:
            usd_per_token = meter.usd_per_token - slot.usd_per_token
            usage.cost_usd = (usage.cost_usd or 0) + slot.tokens * usd_per_token
        if not slot.tokens:
            return slot

        calls = meter.calls - slot.calls
        if calls:
            usage.calls += calls
            usage.sent_tokens += calls * slot.tokens
            usage.last_ns = meter.last_call_ns
            usage.most_tokens = max(usage.most_tokens, slot.tokens)

        group = (usage.item.kind, usage.item.tool)
        self.tokens_by_group[group] -= slot.tokens
        if not self.tokens_by_group[group]:
            del self.tokens_by_group[group]
        if usage.item.kind == "thinking":
            self.thinking_indexes.pop()
        return slot

    def resize_from(self, start: int, sizes: list[int]) -> None:
        """Give new sizes to all slots from `start` on. Earlier calls stay charged at the old sizes."""
        popped = [self.pop() for _ in sizes]
        assert len(self.slots) == start
        for slot, tokens in zip(reversed(popped), sizes, strict=True):
            slot.usage.tokens = tokens
            self.push(slot.node_id, slot.usage)

    def surcharge(self, start: int, end: int, usd_per_token: float, costs: dict[Group, float]) -> None:
        """Charge the tokens from `start` to `end` an extra rate, both in their items' usage and in `costs`."""
        for index in range(bisect_right(self.ends, start), len(self.slots)):
            slot = self.slots[index]
            slot_end = self.ends[index]
            slot_start = slot_end - slot.tokens
            if slot_start >= end:
                return
            overlap = min(end, slot_end) - max(start, slot_start)
            if overlap:
                usage = slot.usage
                extra_usd = overlap * usd_per_token
                usage.cost_usd = (usage.cost_usd or 0) + extra_usd
                costs[usage.item.kind, usage.item.tool] += extra_usd


class Window:
    """Divides the input tokens and the cost of one conversation's calls among their items.

    For each call in order, use `send` and then `pay`. At the end, `close` returns every item's usage.

    Invariant: the public attributes describe the latest call, whose input is `unseen` plus the sizes of its items.
    """

    def __init__(self) -> None:
        # Unseen tokens are taken to lie in front of the items, where a system prompt does.
        self.unseen = 0
        self.compacted = False  # The call was the first to hold some compaction summary.
        self.user_spoke = False  # The call was the first to hold some user message.
        # The index of the first thinking item that the provider dropped from the call, if it dropped any.
        self.thinking_dropped_at: int | None = None
        self._first_unseen = 0  # The first non-zero `unseen` of a call with an exact count.
        self._meter = _Meter()
        self._usages = _UsageTable()
        self._stack = _SlotStack(self._meter)

    @property
    def kept(self) -> int:
        """The number of leading items that the call shares with the one before it, at the same sizes."""
        return self._stack.untouched

    def send(self, tip: Node, input_tokens: int, at_ns: int, *, partial: bool, exact: bool = True) -> None:
        """Move to the next call, and size its new items so that they fit the provider's count.

        A `partial` prompt lacks its start, as in an agent's log. The count is not `exact` if the provider ran a
        loop of its own and added up the input of each step.
        """
        stack = self._stack
        meter = self._meter
        stack.untouched = len(stack.slots)
        added_nodes = self._pop_to_common_prefix(tip)
        added = [self._usages.enter(node.item, at_ns) for node in added_nodes]
        new = [usage for usage in added if usage.tokens is None]
        returning = [usage for usage in added if usage.tokens is not None]

        new_kinds = {usage.item.kind for usage in new}
        self.compacted = meter.calls > 0 and "compaction" in new_kinds
        self.user_spoke = "user" in new_kinds
        self.thinking_dropped_at = None

        expected_unseen = meter.exact_unseen
        if returning and not stack.slots:
            # The call goes back to an earlier prompt, which may have had another system prompt.
            expected_unseen = returning[-1].unseen
        returning_tokens = sum(usage.tokens or 0 for usage in returning)
        growth = input_tokens - (expected_unseen or 0) - stack.tokens - returning_tokens

        sizes = [usage.item.tokens for usage in new]
        estimate = sum(sizes)
        if exact and self.user_spoke:
            growth += self._drop_thinking(shortfall=estimate - growth)
        if exact and _is_trusted(growth, estimate, knows_unseen=expected_unseen is not None, partial=partial):
            sizes = share(growth, sizes)
        for usage, tokens in zip(new, sizes, strict=True):
            usage.tokens = tokens
        for node, usage in zip(added_nodes, added, strict=True):
            stack.push(node.id, usage)
        self._shrink_to_fit(input_tokens, partial=partial)

        self.unseen = input_tokens - stack.tokens
        if exact:
            meter.exact_unseen = self.unseen
            self._first_unseen = self._first_unseen or self.unseen
        meter.calls += 1
        meter.last_call_ns = at_ns

    def pay(self, bands: Sequence[tuple[int, float]] | None) -> list[KindUsage]:
        """Charge the latest call to its items, and return its tokens and cost by kind and tool.

        `bands` divides the input from its start into (tokens, dollars per million). It is None if there is no price.
        """
        groups = self._stack.tokens_by_group
        if bands is None:
            return [KindUsage(kind, tool, tokens, None) for (kind, tool), tokens in groups.items()]

        # Every item pays the widest band's rate through the meter. Only items in the other bands are visited.
        _, base_usd_per_million = max(bands)
        base_rate = base_usd_per_million / 1e6
        self._meter.priced_calls += 1
        self._meter.usd_per_token += base_rate
        costs = {group: tokens * base_rate for group, tokens in groups.items()}

        start = -self.unseen  # Offsets count from the first item, and the unseen tokens come before it.
        for tokens, usd_per_million in bands:
            rate = usd_per_million / 1e6
            if tokens and rate != base_rate:
                self._stack.surcharge(start, start + tokens, rate - base_rate, costs)
            start += tokens
        return [KindUsage(*group, tokens, costs[group]) for group, tokens in groups.items()]

    def tokens_before(self, place: int) -> int:
        """Return the unseen tokens plus those of the first `place` items."""
        if place == 0:
            return self.unseen
        return self.unseen + self._stack.ends[place - 1]

    def sizes_from(self, place: int) -> list[int]:
        """Return the size of each item from index `place` on."""
        return [slot.tokens for slot in self._stack.slots[place:]]

    def tokens_among(self, digests: Collection[int], start: int) -> int:
        """Return the tokens of those items from index `start` on that have one of these digests."""
        slots = self._stack.slots[start:]
        return sum([slot.tokens for slot in slots if slot.usage.item.digest in digests])

    def close(self) -> list[ItemUsage]:
        """End the conversation, and return the usage of every item that it held."""
        while self._stack.slots:
            self._stack.pop()
        return list(self._usages.by_digest_and_copy.values())

    def _pop_to_common_prefix(self, tip: Node) -> list[Node]:
        """Keep only the prefix that the new prompt shares, and return the new prompt's nodes after it."""
        slots = self._stack.slots
        added = []
        node: Node | None = tip
        while node:
            if node.depth <= len(slots) and slots[node.depth - 1].node_id == node.id:
                break
            added.append(node)
            node = node.parent

        common_items = node.depth if node else 0
        while len(slots) > common_items:
            slot = self._stack.pop()
            self._usages.copies[slot.usage.item.digest] -= 1
        return added[::-1]

    def _drop_thinking(self, shortfall: int) -> int:
        """Set all thinking to size 0 if that explains why the input fell short. Return the tokens freed.

        Some models drop earlier thinking when the user speaks, and only the count shows it.
        """
        if shortfall <= 0:
            return 0
        stack = self._stack
        thinking_tokens = sum(stack.slots[index].tokens for index in stack.thinking_indexes)
        explains_shortfall = shortfall / 2 < thinking_tokens < 2 * shortfall
        if not explains_shortfall or thinking_tokens < TRUSTED_TOKENS:
            return 0
        start = stack.thinking_indexes[0]
        self.thinking_dropped_at = start
        sizes = [0 if slot.usage.item.kind == "thinking" else slot.tokens for slot in stack.slots[start:]]
        stack.resize_from(start, sizes)
        return thinking_tokens

    def _shrink_to_fit(self, input_tokens: int, *, partial: bool) -> None:
        """Scale all items down if together they are larger than the provider's count allows."""
        limit = input_tokens
        if partial:
            # An unseen system prompt can shrink. If over half of it seems to have gone, the items shrank instead.
            limit -= min(self._first_unseen, input_tokens) // 2
        if self._stack.tokens > limit:
            self._stack.resize_from(0, share(limit, self.sizes_from(0)))


def _is_trusted(growth: int, estimate: int, *, knows_unseen: bool, partial: bool) -> bool:
    """Return whether the input's growth is close enough to the new items' estimate to be their real size."""
    if knows_unseen:
        return estimate / TRUSTED_FACTOR <= growth <= TRUSTED_FACTOR * estimate + TRUSTED_TOKENS
    if partial:
        return False
    return growth <= FIRST_PROMPT_FACTOR * estimate + TRUSTED_TOKENS


def share(total: int, weights: list[int]) -> list[int]:
    """Return whole numbers in proportion to `weights`, which add up to exactly `total`."""
    total_weight = sum(weights) or 1
    ends = [total * weight_so_far // total_weight for weight_so_far in accumulate(weights)]
    return [end - start for start, end in pairwise([0, *ends])]
