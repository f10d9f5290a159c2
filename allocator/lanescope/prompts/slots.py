"""Keeps the books of a conversation's window: the items in it, and what each has been sent and paid for so far."""

from bisect import bisect_right
from collections.abc import Collection
from operator import attrgetter

from msgspec import Struct

from lanescope.prompts.items import Item, Kind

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


class Meter(Struct, gc=False):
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


class UsageTable(Struct):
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


class SlotStack(Struct):
    """The items of the current prompt, in order. An item's usage is brought up to date when it is popped.

    Invariant: `thinking_indexes` and `tokens_by_group` describe exactly the items in `slots` whose size is not 0.
    """

    meter: Meter
    usages: list[ItemUsage]  # The list in the conversation's UsageTable.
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
