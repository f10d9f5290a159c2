"""Explains a cache miss by comparing a call with its baseline: the tokens lost, the cause, and the item to blame."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from lanescope.models.rules import Cache
from lanescope.prompts.cache import SECOND, SentPrompt, look_back_positions
from lanescope.prompts.items import STABLE_KINDS, Item
from lanescope.prompts.slots import PromptSizes
from lanescope.prompts.tree import Node, common_prefix, upwards

# A loss under this share is not a miss. Items' sizes are only shares of the provider's total, and a prompt's last
# few tokens are never cached.
TOLERANCE = 0.01
# A question, and what was retrieved for it, are made of these kinds.
_QUESTION_KINDS = ("user", "media", "other")


class Overlap(Struct, frozen=True):
    """What a call has in common with an earlier one, in the tokens of the later."""

    baseline: SentPrompt
    items: int  # The length of the common prefix.
    prefix_tokens: int
    tokens: int  # The prefix, plus the items after it that both calls have.


class Miss(Struct):
    """Why a call read less from the cache than it shares with its baseline. With no cause, no miss was found."""

    cause: str | None = None
    lost_tokens: int | None = 0  # None if the provider did not report its cache reads.
    item: Item | None = None  # The item that broke the prefix.
    role: str | None = None  # That item's role: stable, history or variable.
    shortfall: int | None = None  # The tokens by which the prompt is under the cache's minimum.


class Suspect(Struct, frozen=True, gc=False):
    """An item or a candidate that may have broken a prefix."""

    digest: int
    role: str  # stable, history or variable.
    was_cut: bool = False  # The allocator dropped it from the other prompt, or sent another form of it there.


def overlap(call: SentPrompt, sizes: PromptSizes, baseline: SentPrompt) -> Overlap:
    """Return what the call shares with its baseline."""
    limit = min(call.input_tokens, baseline.input_tokens)
    fork = common_prefix(call.tip, baseline.tip)
    items = fork.depth if fork else 0
    if sizes.thinking_dropped_at is not None:
        items = min(items, sizes.thinking_dropped_at)
    if items == baseline.tip.depth:
        # The whole baseline is shared, so the provider's own count of it can be used.
        return Overlap(baseline, items, prefix_tokens=limit, tokens=limit)

    prefix_tokens = min(limit, sizes.tokens_before(items))
    later_digests = {node.item.digest for node in _nodes_after(baseline.tip, items)}
    later_tokens = sizes.tokens_among(later_digests, start=items)
    return Overlap(
        baseline, items, prefix_tokens=prefix_tokens, tokens=min(limit, prefix_tokens + later_tokens)
    )


def diagnose(
    call: SentPrompt,
    sizes: PromptSizes,
    shared: Overlap | None,
    expected: int,
    rule: Cache,
    *,
    other_model: bool = False,
) -> Miss:
    """Return the tokens that the call lost, with the first cause that applies.

    `expected` is the read that the cache model predicted. `other_model` says that the baseline used another model.
    """
    if shared is None or not shared.tokens:
        return Miss("cold")
    if call.read_tokens is None:
        return Miss(lost_tokens=None)
    baseline = shared.baseline
    lost = shared.tokens - call.read_tokens
    slack = max(rule.rounding_tokens, round(TOLERANCE * shared.tokens))
    if lost < slack:
        return Miss()

    if sizes.compacted:
        return Miss("compacted", lost)
    if other_model:
        return Miss("model_changed", lost)
    if call.start_ns - baseline.start_ns > baseline.lifetime_seconds * SECOND:
        return Miss("expired", lost)
    shorter_input = min(call.input_tokens, baseline.input_tokens)
    if shorter_input < rule.min_tokens:
        return Miss("below_minimum", lost, shortfall=rule.min_tokens - shorter_input)
    # An empty tuple means that there were no breakpoints, and None that they are not known.
    lacks_breakpoints = call.caching.breakpoints == () or baseline.caching.breakpoints == ()
    if rule.writes == "breakpoints" and lacks_breakpoints:
        return Miss("not_requested", lost)
    if call.caching.settings != baseline.caching.settings:
        return Miss("settings_changed", lost)

    # A cache that keeps every prefix should have served what lies before a change. There, the change is the cause
    # only if it explains at least half of the loss.
    tokens_after_change = shared.tokens - shared.prefix_tokens
    change_explains_loss = rule.writes != "everywhere" or 2 * tokens_after_change >= lost
    if tokens_after_change and change_explains_loss:
        return _blame_changed_item(call, sizes, shared, lost)
    if baseline.end_ns > call.start_ns:
        return Miss("write_pending", lost)
    if shared.prefix_tokens < rule.min_tokens:
        return Miss("below_minimum", lost, shortfall=rule.min_tokens - shared.prefix_tokens)
    cause = _breakpoint_cause(call, shared, rule, expected=expected, slack=slack)
    return Miss(cause or "unexplained", lost)


def _breakpoint_cause(
    call: SentPrompt, shared: Overlap, rule: Cache, *, expected: int, slack: int
) -> str | None:
    """Return the cause if missing or misplaced breakpoints explain the miss."""
    if rule.writes == "everywhere":
        return None
    read = call.read_tokens or 0
    if read > expected - slack:
        # The cache model predicted this short read, so no longer prefix was cached within a breakpoint's reach.
        return "breakpoint_behind"

    baseline = shared.baseline
    if rule.writes != "breakpoints" or call.caching.breakpoints is not None:
        return None
    if baseline.written_tokens is None:
        return None
    # The breakpoints are not known, but the baseline's usage shows how far its own reached.
    baseline_cached = (baseline.read_tokens or 0) + baseline.written_tokens
    if not baseline_cached and not read and not call.written_tokens:
        return "not_requested"
    if abs(read - baseline_cached) < slack:
        return "breakpoint_behind"
    searched = list(islice(look_back_positions(call.tip), rule.look_back))
    earliest_searched = searched[-1][-1]
    if earliest_searched.depth > shared.items:
        return "breakpoint_behind"
    return None


def blame(before: Sequence[Suspect], now: Sequence[Suspect]) -> tuple[str, Suspect]:
    """Return the cause of a broken prefix and its culprit. Both prompts are given from their first difference on."""
    old = before[0]
    new = now[0]
    for suspect in (old, new):
        if suspect.was_cut:
            return "dropped_by_allocator", suspect
    old_moved = any(suspect.digest == old.digest for suspect in now)
    new_moved = any(suspect.digest == new.digest for suspect in before)
    if old_moved and new_moved:
        culprit = old if old.role == "variable" else new
        return "reordered", culprit
    if old_moved:
        # The old item is still there, so the new one was inserted in front of it.
        return "item_changed", new
    return "item_changed", old


def _blame_changed_item(call: SentPrompt, sizes: PromptSizes, shared: Overlap, lost: int) -> Miss:
    """Return the miss for a call that differs from its baseline in front of items that both have."""
    old_items = [node.item for node in _nodes_after(shared.baseline.tip, shared.items)]
    new_items = [node.item for node in _nodes_after(call.tip, shared.items)]
    old_items.reverse()
    new_items.reverse()
    if sizes.thinking_dropped_at == shared.items:
        return Miss("item_changed", lost, item=new_items[0], role="history")

    # What follows the last answer is the question and what was retrieved for it, which is meant to change.
    only_question_changed = all(item.kind in _QUESTION_KINDS for item in old_items)
    role = "variable" if only_question_changed else "history"
    old_suspects = _suspects(old_items, role)
    cause, culprit = blame(old_suspects, _suspects(new_items, role))
    item = old_items[0] if culprit is old_suspects[0] else new_items[0]
    return Miss(cause, lost, item=item, role=culprit.role)


def _suspects(items: list[Item], role: str) -> list[Suspect]:
    """Return the items as suspects with this role. Tools and instructions are always stable."""
    return [Suspect(item.digest, "stable" if item.kind in STABLE_KINDS else role) for item in items]


def _nodes_after(tip: Node, items: int) -> Iterator[Node]:
    """Return the prompt's nodes that follow its first `items`, the last first."""
    return islice(upwards(tip), tip.depth - items)
