"""Follows one conversation's window call by call, to find each item's size in the provider's tokens and its cost.

A call touches only the items that it adds, drops or pays an unusual price for, so a growing conversation takes
linear time.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from copy import copy
from itertools import accumulate, pairwise
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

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
    number: int  # Its position among all the conversation's items, in the order that they first came.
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

    def credit(self, usage: ItemUsage, slot: "_Slot") -> None:
        """Add to an item's usage the calls and the cost since it entered the window in this slot."""
        if self.priced_calls > slot.priced_calls:
            usd_per_token = self.usd_per_token - slot.usd_per_token
            usage.cost_usd = (usage.cost_usd or 0) + slot.tokens * usd_per_token
        calls = self.calls - slot.calls
        if calls and slot.tokens:
            usage.calls += calls
            usage.sent_tokens += calls * slot.tokens
            usage.last_ns = self.last_call_ns
            if slot.tokens > usage.most_tokens:
                usage.most_tokens = slot.tokens


class _Slot(Struct):
    """One item in the window, with the meter's readings from when it entered. A slot never changes."""

    below: "_Slot | None"
    node_id: int
    item: Item
    usage_number: int
    tokens: int
    end: int  # The tokens of the items up to and including this one.
    calls: int
    priced_calls: int
    usd_per_token: float


class PromptSizes(Struct, frozen=True):
    """The sizes of one call's items, which stay as they are when the window moves on.

    The call's input is `unseen` plus those sizes. Unseen tokens are taken to lie in front, where a system prompt does.
    """

    unseen: int
    items: int
    kept: int  # The number of leading items that the call shares with the one before it, at the same sizes.
    compacted: bool  # The call was the first to hold some compaction summary.
    user_spoke: bool  # The call was the first to hold some user message.
    # The index of the first thinking item that the provider dropped from the call, if it dropped any.
    thinking_dropped_at: int | None
    last_slot: _Slot

    def tokens_before(self, place: int) -> int:
        """Return the unseen tokens plus those of the first `place` items."""
        if place == 0:
            return self.unseen
        slot = self.last_slot
        for _ in range(self.items - place):
            assert slot.below
            slot = slot.below
        return self.unseen + slot.end

    def sizes_from(self, place: int) -> list[int]:
        """Return the size of each item from index `place` on."""
        return [slot.tokens for slot in self._slots_down_to(place)][::-1]

    def tokens_among(self, digests: Collection[int], start: int) -> int:
        """Return the tokens of those items from index `start` on that have one of these digests."""
        return sum([slot.tokens for slot in self._slots_down_to(start) if slot.item.digest in digests])

    def _slots_down_to(self, place: int) -> list[_Slot]:
        slots = []
        slot: _Slot | None = self.last_slot
        for _ in range(self.items - place):
            assert slot
            slots.append(slot)
            slot = slot.below
        return slots


class _UsageTable(Struct):
    """The usage of every item that a conversation has held. Equal items in one prompt each have their own.

    Invariant: `copies[digest]` is the number of items with that digest in the current prompt.
    """

    usages: list[ItemUsage] = []  # By number.
    numbers: dict[tuple[int, int], int] = {}  # By an item's digest, and which copy of it this is.
    copies: dict[int, int] = {}

    def enter(self, item: Item, at_ns: int) -> ItemUsage:
        """Count one more copy of the item, and return that copy's usage."""
        copies = self.copies.get(item.digest, 0) + 1
        self.copies[item.digest] = copies
        number = self.numbers.setdefault((item.digest, copies), len(self.usages))
        if number == len(self.usages):
            self.usages.append(ItemUsage(item, number, first_ns=at_ns))
        return self.usages[number]


class _SlotStack(Struct):
    """The items of the current prompt, in order. An item's usage is brought up to date when it is popped.

    Invariant: `thinking_indexes` and `tokens_by_group` describe exactly the items in `slots` whose size is not 0.
    """

    meter: _Meter
    usages: list[ItemUsage]  # The list in the conversation's _UsageTable.
    slots: list[_Slot] = []
    thinking_indexes: list[int] = []
    tokens_by_group: dict[Group, int] = {}
    untouched: int = 0  # How many leading slots have not been popped since the latest call began.

    @property
    def tokens(self) -> int:
        return self.slots[-1].end if self.slots else 0

    def thinking_tokens(self) -> int:
        return sum(tokens for (kind, _), tokens in self.tokens_by_group.items() if kind == "thinking")

    def push(self, node_id: int, usage: ItemUsage) -> None:
        tokens = usage.tokens or 0
        item = usage.item
        if tokens:
            group = (item.kind, item.tool)
            self.tokens_by_group[group] = self.tokens_by_group.get(group, 0) + tokens
            if item.kind == "thinking":
                self.thinking_indexes.append(len(self.slots))
        below = self.slots[-1] if self.slots else None
        end = below.end + tokens if below else tokens
        meter = self.meter
        # The arguments go by position, since this runs for every item.
        slot = _Slot(
            below,
            node_id,
            item,
            usage.number,
            tokens,
            end,
            meter.calls,
            meter.priced_calls,
            meter.usd_per_token,
        )
        self.slots.append(slot)

    def pop_from(self, start: int) -> list[_Slot]:
        """Remove the slots from index `start` on, bring their items' usage up to date, and return them."""
        popped = self.slots[start:]
        del self.slots[start:]
        self.untouched = min(self.untouched, start)
        meter = self.meter
        for slot in popped:
            usage = self.usages[slot.usage_number]
            usage.unseen = meter.exact_unseen or 0
            meter.credit(usage, slot)
            if not slot.tokens:
                continue
            group = (usage.item.kind, usage.item.tool)
            self.tokens_by_group[group] -= slot.tokens
            if not self.tokens_by_group[group]:
                del self.tokens_by_group[group]
            if usage.item.kind == "thinking":
                self.thinking_indexes.pop()
        return popped

    def resize_from(self, start: int, sizes: list[int]) -> None:
        """Give new sizes to all slots from `start` on. Earlier calls stay charged at the old sizes."""
        for slot, tokens in zip(self.pop_from(start), sizes, strict=True):
            usage = self.usages[slot.usage_number]
            usage.tokens = tokens
            self.push(slot.node_id, usage)

    def surcharge(self, start: int, end: int, usd_per_token: float, costs: dict[Group, float]) -> None:
        """Charge the tokens from `start` to `end` an extra rate, both in their items' usage and in `costs`."""
        first = bisect_right(self.slots, start, key=attrgetter("end"))
        for index in range(first, len(self.slots)):
            slot = self.slots[index]
            slot_start = slot.end - slot.tokens
            if slot_start >= end:
                return
            overlap = min(end, slot.end) - max(start, slot_start)
            if overlap:
                usage = self.usages[slot.usage_number]
                extra_usd = overlap * usd_per_token
                usage.cost_usd = (usage.cost_usd or 0) + extra_usd
                costs[usage.item.kind, usage.item.tool] += extra_usd


class Window:
    """Divides the input tokens and the cost of one conversation's calls among their items.

    For each call in order, use `send` and then `pay`. Between calls, `usages` returns every item's usage.

    Invariant: the latest call's input is `_unseen` plus the sizes of the items in the stack.
    """

    def __init__(self) -> None:
        self._unseen = 0
        self._first_unseen = 0  # The first non-zero `_unseen` of a call with an exact count.
        self._meter = _Meter()
        self._usages = _UsageTable()
        self._stack = _SlotStack(self._meter, self._usages.usages)

    @property
    def item_count(self) -> int:
        """The number of items that the conversation has held."""
        return len(self._usages.usages)

    def copy(self) -> "Window":
        """Return a window in the same state, which goes on by itself. Only the slots are shared."""
        table = self._usages
        stack = self._stack
        other = copy(self)
        other._meter = replace(self._meter)
        other._usages = _UsageTable(
            list(map(replace, table.usages)), table.numbers.copy(), table.copies.copy()
        )
        other._stack = _SlotStack(
            meter=other._meter,
            usages=other._usages.usages,
            slots=stack.slots.copy(),
            thinking_indexes=stack.thinking_indexes.copy(),
            tokens_by_group=stack.tokens_by_group.copy(),
        )
        return other

    def send(
        self, tip: Node, input_tokens: int, at_ns: int, *, partial: bool, exact: bool = True
    ) -> PromptSizes:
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
        compacted = meter.calls > 0 and "compaction" in new_kinds
        user_spoke = "user" in new_kinds

        expected_unseen = meter.exact_unseen
        if returning and not stack.slots:
            # The call goes back to an earlier prompt, which may have had another system prompt.
            expected_unseen = returning[-1].unseen
        returning_tokens = sum(usage.tokens or 0 for usage in returning)
        growth = input_tokens - (expected_unseen or 0) - stack.tokens - returning_tokens

        sizes = [usage.item.tokens for usage in new]
        estimate = sum(sizes)
        thinking_dropped_at = None
        if exact and user_spoke and self._is_thinking_dropped(shortfall=estimate - growth):
            thinking_dropped_at = stack.thinking_indexes[0]
            growth += self._drop_thinking()
        if exact and _is_trusted(growth, estimate, knows_unseen=expected_unseen is not None, partial=partial):
            sizes = share(growth, sizes)
        for usage, tokens in zip(new, sizes, strict=True):
            usage.tokens = tokens
        for node, usage in zip(added_nodes, added, strict=True):
            stack.push(node.id, usage)
        self._shrink_to_fit(input_tokens, partial=partial)

        self._unseen = input_tokens - stack.tokens
        if exact:
            meter.exact_unseen = self._unseen
            self._first_unseen = self._first_unseen or self._unseen
        meter.calls += 1
        meter.last_call_ns = at_ns
        return PromptSizes(
            unseen=self._unseen,
            items=len(stack.slots),
            kept=stack.untouched,
            compacted=compacted,
            user_spoke=user_spoke,
            thinking_dropped_at=thinking_dropped_at,
            last_slot=stack.slots[-1],
        )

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

        start = -self._unseen  # Offsets count from the first item, and the unseen tokens come before it.
        for tokens, usd_per_million in bands:
            rate = usd_per_million / 1e6
            if tokens and rate != base_rate:
                self._stack.surcharge(start, start + tokens, rate - base_rate, costs)
            start += tokens
        return [KindUsage(*group, tokens, costs[group]) for group, tokens in groups.items()]

    def usages(self) -> list[ItemUsage]:
        """Return the usage so far of every item that the conversation has held."""
        usages = self._usages.usages.copy()
        for slot in self._stack.slots:
            # A copy is credited, since the item itself will be when it leaves the window.
            usage = replace(usages[slot.usage_number])
            self._meter.credit(usage, slot)
            usages[usage.number] = usage
        return usages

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
        for slot in self._stack.pop_from(common_items):
            self._usages.copies[slot.item.digest] -= 1
        return added[::-1]

    def _is_thinking_dropped(self, shortfall: int) -> bool:
        """Return whether the loss of all thinking explains why the input fell short.

        Some models drop earlier thinking when the user speaks, and only the count shows it.
        """
        if shortfall <= 0:
            return False
        thinking_tokens = self._stack.thinking_tokens()
        explains_shortfall = shortfall / 2 < thinking_tokens < 2 * shortfall
        return explains_shortfall and thinking_tokens >= TRUSTED_TOKENS

    def _drop_thinking(self) -> int:
        """Set all thinking to size 0, and return the tokens freed."""
        stack = self._stack
        thinking_tokens = stack.thinking_tokens()
        start = stack.thinking_indexes[0]
        sizes = [0 if slot.item.kind == "thinking" else slot.tokens for slot in stack.slots[start:]]
        stack.resize_from(start, sizes)
        return thinking_tokens

    def _shrink_to_fit(self, input_tokens: int, *, partial: bool) -> None:
        """Scale all items down if together they are larger than the provider's count allows."""
        limit = input_tokens
        if partial:
            # An unseen system prompt can shrink. If over half of it seems to have gone, the items shrank instead.
            limit -= min(self._first_unseen, input_tokens) // 2
        if self._stack.tokens > limit:
            self._stack.resize_from(0, share(limit, [slot.tokens for slot in self._stack.slots]))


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
