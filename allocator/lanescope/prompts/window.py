"""Follows one conversation's window call by call, to find each item's size in the provider's tokens and its cost.

A call touches only the items that it adds, drops or pays an unusual price for, so a growing conversation takes
linear time.
"""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate, pairwise

from msgspec import Struct
from msgspec.structs import replace

from lanescope.prompts.items import Kind
from lanescope.prompts.slots import ItemUsage, Meter, PromptSizes, SlotStack, UsageTable
from lanescope.prompts.tree import Node

# New items share the growth of the input only if it is within this factor of their estimate, plus these tokens.
TRUSTED_FACTOR = 3
TRUSTED_TOKENS = 200
# The factor is tighter for a conversation's first prompt, where an excess may be input that the provider added.
FIRST_PROMPT_FACTOR = 1.5


class KindUsage(Struct, gc=False):
    """The size and cost of all items of one kind and tool in one call."""

    kind: Kind
    tool: str | None
    tokens: int
    cost_usd: float | None


class Window:
    """Divides the input tokens and the cost of one conversation's calls among their items.

    For each call in order, use `send` and then `pay`. Between calls, `usages` returns every item's usage.

    Invariant: the latest call's input is `_unseen` plus the sizes of the items in the stack.
    """

    def __init__(self) -> None:
        self._unseen = 0
        self._first_unseen = 0  # The first non-zero `_unseen` of a call with an exact count.
        self._meter = Meter()
        self._usages = UsageTable()
        self._stack = SlotStack(self._meter, self._usages.usages)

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
        other._usages = UsageTable(
            list(map(replace, table.usages)), table.numbers.copy(), table.copies.copy()
        )
        other._stack = SlotStack(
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
