"""Compares a call with its baseline: how many tokens the cache lost, the first cause that applies, and the item to blame."""

from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from lanescope.models.rules import Cache
from lanescope.prompts.cache import SECOND, SentPrompt, positions
from lanescope.prompts.items import STABLE_KINDS, Item
from lanescope.prompts.tree import Node, common_prefix, upwards
from lanescope.prompts.window import Window

# Sizes inside a prompt are only shares of the provider's total, and its last few tokens are never cached.
TOLERANCE = 0.01


class Overlap(Struct, frozen=True):
    """What a call has in common with an earlier one, in the tokens of the later."""

    baseline: SentPrompt
    items: int  # The length of the common prefix.
    prefix_tokens: int
    tokens: int  # The prefix, and the items behind it that both have.


class Miss(Struct):
    cause: str | None = None
    lost_tokens: int | None = 0
    item: Item | None = None
    role: str | None = None  # Of that item: stable, history or variable.
    shortfall: int | None = None


class Suspect(Struct, frozen=True, gc=False):
    """An item or a candidate that may have broken a prefix."""

    digest: int
    role: str  # stable, history or variable.
    was_cut: bool = False  # The allocator dropped it from the other prompt, or sent another form of it there.


def overlap(call: SentPrompt, window: Window, baseline: SentPrompt) -> Overlap:
    """`window` holds `call`."""
    most = min(call.input_tokens, baseline.input_tokens)
    fork = common_prefix(call.tip, baseline.tip)
    items = fork.depth if fork else 0
    if window.thinking_dropped_at is not None:
        items = min(items, window.thinking_dropped_at)
    if items == baseline.tip.depth:  # Here both figures are the provider's own.
        return Overlap(baseline, items, most, most)
    prefix = min(most, window.tokens_before(items))
    behind = window.tokens_among({node.item.digest for node in _after(baseline.tip, items)}, items)
    return Overlap(baseline, items, prefix, min(most, prefix + behind))


def diagnose(
    call: SentPrompt,
    window: Window,
    shared: Overlap | None,
    expected: int,
    rule: Cache,
    *,
    other_model: bool = False,
) -> Miss:
    if shared is None or not shared.tokens:
        return Miss("cold")
    if call.read_tokens is None:
        return Miss(lost_tokens=None)
    baseline = shared.baseline
    lost = shared.tokens - call.read_tokens
    slack = max(rule.block_tokens, round(TOLERANCE * shared.tokens))
    if lost < slack:
        return Miss()
    if window.compacted:
        return Miss("compacted", lost)
    if other_model:
        return Miss("model_changed", lost)
    if call.start_ns - baseline.start_ns > baseline.lifetime_seconds * SECOND:
        return Miss("expired", lost)
    if (shortest := min(call.input_tokens, baseline.input_tokens)) < rule.min_tokens:
        return Miss("below_minimum", lost, shortfall=rule.min_tokens - shortest)
    if rule.writes == "breakpoints" and () in (call.caching.breakpoints, baseline.caching.breakpoints):
        return Miss("not_requested", lost)
    if call.caching.settings != baseline.caching.settings:
        return Miss("settings_changed", lost)
    behind = shared.tokens - shared.prefix_tokens
    # A cache that keeps every prefix should at least have served what lies before the change.
    if behind and (rule.writes != "everywhere" or 2 * behind >= lost):
        return _changed_item(call, window, shared, lost)
    if baseline.end_ns > call.start_ns:
        return Miss("write_pending", lost)
    if shared.prefix_tokens < rule.min_tokens:
        return Miss("below_minimum", lost, shortfall=rule.min_tokens - shared.prefix_tokens)
    return Miss(_breakpoint_cause(call, shared, expected, slack, rule) or "unexplained", lost)


def _breakpoint_cause(
    call: SentPrompt, shared: Overlap, expected: int, slack: int, rule: Cache
) -> str | None:
    read = call.read_tokens or 0
    baseline = shared.baseline
    if rule.writes == "everywhere":
        return None
    if read > expected - slack:  # The model foresaw it, so nothing was kept within reach.
        return "breakpoint_behind"
    if (
        call.caching.breakpoints is not None
        or rule.writes != "breakpoints"
        or baseline.written_tokens is None
    ):
        return None
    # The breakpoints are not known, but the usage shows how far the baseline's reached.
    kept = (baseline.read_tokens or 0) + baseline.written_tokens
    if not kept and not read and not call.written_tokens:
        return "not_requested"
    if abs(read - kept) < slack:
        return "breakpoint_behind"
    reach = [run[-1].depth for run in islice(positions(call.tip), rule.look_back)]
    return "breakpoint_behind" if reach[-1] > shared.items else None


def blame(before: Sequence[Suspect], now: Sequence[Suspect]) -> tuple[str, Suspect]:
    """The cause and the culprit, given two prompts from the place where they first differ."""
    old = before[0]
    new = now[0]
    for suspect in (old, new):
        if suspect.was_cut:
            return "dropped_by_allocator", suspect
    old_moved = any(each.digest == old.digest for each in now)
    new_moved = any(each.digest == new.digest for each in before)
    if old_moved and new_moved:
        return "reordered", old if old.role == "variable" else new
    return "item_changed", new if old_moved else old


def _changed_item(call: SentPrompt, window: Window, shared: Overlap, lost: int) -> Miss:
    before = [node.item for node in _after(shared.baseline.tip, shared.items)][::-1]
    now = [node.item for node in _after(call.tip, shared.items)][::-1]
    if window.thinking_dropped_at == shared.items:
        return Miss("item_changed", lost, now[0], "history")
    # What follows the last answer is the question and what was retrieved for it, which is meant to change.
    is_answered = any(each.kind not in ("user", "media", "other") for each in before)
    role = "history" if is_answered else "variable"

    def suspects(items: list[Item]) -> list[Suspect]:
        return [Suspect(item.digest, "stable" if item.kind in STABLE_KINDS else role) for item in items]

    old = suspects(before)
    new = suspects(now)
    cause, culprit = blame(old, new)
    return Miss(cause, lost, before[0] if culprit is old[0] else now[0], culprit.role)


def _after(tip: Node, items: int) -> "islice[Node]":
    return islice(upwards(tip), tip.depth - items)
