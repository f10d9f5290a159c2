"""Lays observed items out as `fit` would have: a stable prefix, then steps, each item with its smaller form."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.candidates import DEFAULT_UTILITY, PRIORITY
from lanescope.content.forms import EXCERPT_CHARACTERS, excerpt_when_old, history_room, is_clearable
from lanescope.content.shorten import CLEARED_NOTE
from lanescope.content.stand_ins import MARKER
from lanescope.counters.calibrated import TOOL_FRAMING, Calibrated
from lanescope.errors import LanescopeError
from lanescope.prompts.items import Item
from lanescope.selection.candidate import Candidate, TokenCount
from lanescope.selection.greedy import select
from lanescope.selection.policy import Policy
from lanescope.selection.walk import StepSize
from lanescope.vocabulary import Lane

CHARACTERS_PER_TOKEN = 3
# The tokens around a tool call or a tool result, on models other than Claude.
LIGHT_FRAMING = 8
MIN_EXCERPT_TOKENS = EXCERPT_CHARACTERS[-1] // CHARACTERS_PER_TOKEN + TOOL_FRAMING
USER_KINDS = ("user", "compaction")
_MODEL_KINDS = ("thinking", "assistant", "tool_call")
_count_text = Calibrated(None).count_text
# The line that marks where steps were cut.
STAND_IN = Item(kind="user", digest=0, tokens=_count_text(MARKER))


class ItemStep(Struct):
    """One step of a history, in the two forms that it can be sent in."""

    start: int  # The position of its first item in the prompt.
    size: StepSize
    whole: list[Item]  # Its items while the step is recent.
    small: list[Item]  # Its items once the step is old: cleared or shortened, where the policy allows.


def padding(model: str | None) -> int:
    """Return the tokens that the calibrated counter gives a tool call or result beyond the model's own count."""
    if not model or "claude" in model:
        return 0
    return TOOL_FRAMING - LIGHT_FRAMING


def starts_step(item: Item, step_kind: str | None) -> bool:
    """Return whether `item` begins a new step. `step_kind` is the kind of the step so far, if there is one."""
    if step_kind is None:
        return True
    if item.kind in _MODEL_KINDS:
        return step_kind != "answer"
    return step_kind == "answer" and item.kind in USER_KINDS


def split_into_steps(items: Sequence[Item]) -> list[list[Item]]:
    steps: list[list[Item]] = []
    step_kind = None
    for item in items:
        if starts_step(item, step_kind):
            steps.append([])
            step_kind = "answer" if item.kind in _MODEL_KINDS else "question"
        steps[-1].append(item)
        if item.kind == "tool_result":
            step_kind = "tools"
    return steps


def measure_step(start: int, items: list[Item], policy: Policy, *, pinned: bool) -> ItemStep:
    """Return the step that `items` make, with its forms and their sizes. A pinned step is never made smaller."""
    whole = items
    small = items
    if not pinned:
        max_item_tokens = policy.lanes["conversation"].max_item_tokens
        if max_item_tokens:
            whole = shorten_results(items, max_item_tokens)
        room = history_room(policy)
        small = [_form_when_old(item, form, policy, room) for item, form in zip(items, whole, strict=True)]
    size = StepSize(
        kind="answer" if items[0].kind in _MODEL_KINDS else "question",
        whole=sum([item.tokens for item in whole]),
        small=sum([item.tokens for item in small]),
        pinned=pinned,
    )
    kinds = {item.kind for item in items}
    if "tool_result" in kinds:
        size.kind = "tools"
        size.speaks = "user" in kinds
    return ItemStep(start=start, size=size, whole=whole, small=small)


def shorten_results(items: list[Item], max_tokens: int) -> list[Item]:
    """Return a step's items with the tool results shortened in proportion, to fit `max_tokens` if they can."""
    excess = sum([item.tokens for item in items]) - max_tokens
    result_tokens = sum([item.tokens for item in items if item.kind == "tool_result"])
    if excess <= 0 or not result_tokens:
        return items
    shortened = []
    for item in items:
        if item.kind == "tool_result":
            share = item.tokens * (result_tokens - excess) // result_tokens
            shortened.append(_shortened(item, max(MIN_EXCERPT_TOKENS, share)))
        else:
            shortened.append(item)
    return shortened


def cleared_tokens(tool: str | None, call_id: str | None, *, is_result: bool) -> int:
    """Return the size of what is left of a tool result, or of a tool call, once it is cleared."""
    text = CLEARED_NOTE.format(tool=tool, name=call_id) if is_result else f"{tool} {{}}"
    return _count_text(text) + TOOL_FRAMING


def _form_when_old(item: Item, whole: Item, policy: Policy, room: int) -> Item:
    """Return the form that `item` takes in an old step. `whole` is its form in a recent one."""
    is_result = item.kind == "tool_result"
    if not is_result and item.kind != "tool_call":
        return whole
    if is_clearable(policy.clear, item.tool, item.tokens, is_arguments=not is_result):
        return _shortened(whole, cleared_tokens(item.tool, item.tool_call_id, is_result=is_result))
    if is_result and (excerpt := excerpt_when_old(room, item.tokens)):
        return _shortened(whole, excerpt.characters // CHARACTERS_PER_TOKEN + TOOL_FRAMING)
    return whole


def _shortened(item: Item, tokens: int) -> Item:
    """Return `item` with at most `tokens`. A shorter form gets a digest of its own, since a cache sees other text."""
    if tokens >= item.tokens:
        return item
    return replace(item, digest=hash((item.digest, tokens)), tokens=tokens)


def select_prefix(policy: Policy, items: Sequence[Item]) -> dict[int, str] | None:
    """Return the reason for each dropped tool schema, by position, or None if the system prompt does not fit."""
    candidates = [_candidate(position, item) for position, item in enumerate(items)]
    try:
        units, _ = select(policy, candidates)
    except LanescopeError:
        return None
    return {unit.members[0].original_position: unit.reason for unit in units if unit.reason}


@lru_cache(maxsize=4096)
def _candidate(position: int, item: Item) -> Candidate:
    """Return the candidate that `fit` would offer for a system prompt or a tool schema."""
    lane: Lane = "instructions" if item.kind == "system" else "tools"
    digest = f"{item.digest % 2**64:064x}"
    return Candidate(
        id=str(position),
        lane=lane,
        trust="instruction",
        placement="stable_prefix",
        required=lane == "instructions",
        priority=PRIORITY[lane],
        utility_microunits=DEFAULT_UTILITY,
        original_position=position,
        content_sha256=digest,
        provenance_sha256=digest,
        token_count=TokenCount(item.tokens, "provider_count", "recorded", digest),
    )
