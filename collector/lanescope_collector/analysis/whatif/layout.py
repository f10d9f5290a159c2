"""Lays observed items out as `fit` would have: a stable prefix, then steps, each item with its smaller form."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.forms import EXCERPT_CHARACTERS, excerpt_when_old, history_room, is_clearable
from lanescope.content.offer import PRIORITY, UTILITY
from lanescope.content.shorten import NOTE
from lanescope.content.stand_ins import MARKER
from lanescope.counters.calibrated import TOOL_FRAMING, Calibrated
from lanescope.errors import LanescopeError
from lanescope.prompts.items import Item
from lanescope.selection.candidate import Candidate, TokenCount
from lanescope.selection.greedy import select
from lanescope.selection.policy import Policy
from lanescope.selection.walk import StepSize
from lanescope.vocabulary import Lane

CHARACTERS_A_TOKEN = 3
LIGHT_FRAMING = 8  # Around a call or a result, on models other than Claude.
_count = Calibrated(None).count_text
LEAST_EXCERPT = EXCERPT_CHARACTERS[-1] // CHARACTERS_A_TOKEN + TOOL_FRAMING
STAND_IN = Item("user", 0, _count(MARKER))
_SPOKEN = ("thinking", "assistant", "tool_call")


class ItemStep(Struct):
    start: int  # The place of its first item.
    size: StepSize
    whole: list[Item]
    small: list[Item]


def padding(model: str | None) -> int:
    """What the calibrated counter gives a call or a result beyond the model's own count."""
    return 0 if "claude" in (model or "claude") else TOOL_FRAMING - LIGHT_FRAMING


def starts_step(item: Item, kind: str | None) -> bool:
    """`kind` is that of the step so far."""
    if kind is None or item.kind in _SPOKEN:
        return kind != "answer"
    return kind == "answer" and item.kind in ("user", "compaction")


def split(items: Sequence[Item]) -> list[list[Item]]:
    steps: list[list[Item]] = []
    kind = None
    for item in items:
        if starts_step(item, kind):
            steps.append([])
            kind = "answer" if item.kind in _SPOKEN else "question"
        steps[-1].append(item)
        kind = "tools" if item.kind == "tool_result" else kind
    return steps


def measure(start: int, items: list[Item], policy: Policy, *, pinned: bool) -> ItemStep:
    lane = policy.lanes["conversation"]
    kinds = {item.kind for item in items}
    size = StepSize("answer" if items[0].kind in _SPOKEN else "question", 0, 0, pinned=pinned)
    if "tool_result" in kinds:
        size.kind = "tools"
        size.speaks = "user" in kinds
    whole = squeezed(items, lane.max_item_tokens) if lane.max_item_tokens and not pinned else items
    room = history_room(policy)
    small = [
        form if pinned else _when_old(item, form, policy, room)
        for item, form in zip(items, whole, strict=True)
    ]
    size.whole = sum([item.tokens for item in whole])
    size.small = sum([item.tokens for item in small])
    return ItemStep(start, size, whole, small)


def squeezed(items: list[Item], most: int) -> list[Item]:
    """With excerpts of the results, as far as they can make the step fit."""
    over = sum([item.tokens for item in items]) - most
    results = sum([item.tokens for item in items if item.kind == "tool_result"])
    if over <= 0 or not results:
        return items
    return [
        _smaller(item, max(LEAST_EXCERPT, item.tokens * (results - over) // results))
        if item.kind == "tool_result"
        else item
        for item in items
    ]


def cleared_tokens(is_result: bool, tool: str | None, call_id: str | None) -> int:
    text = NOTE.format(tool=tool, name=call_id) if is_result else f"{tool} {{}}"
    return _count(text) + TOOL_FRAMING


def _when_old(item: Item, whole: Item, policy: Policy, room: int) -> Item:
    is_result = item.kind == "tool_result"
    if not is_result and item.kind != "tool_call":
        return whole
    if is_clearable(policy.clear, item.tool, item.tokens, is_arguments=not is_result):
        return _smaller(whole, cleared_tokens(is_result, item.tool, item.tool_call_id))
    if is_result and (excerpt := excerpt_when_old(room, item.tokens)):
        return _smaller(whole, excerpt.characters // CHARACTERS_A_TOKEN + TOOL_FRAMING)
    return whole


def _smaller(item: Item, tokens: int) -> Item:
    return replace(item, digest=hash((item.digest, tokens)), tokens=tokens) if tokens < item.tokens else item


def select_prefix(policy: Policy, items: Sequence[Item]) -> dict[int, str] | None:
    """The reason for each tool schema that is dropped, by place. None if the system prompt does not fit."""
    try:
        units, _ = select(policy, [_candidate(place, item) for place, item in enumerate(items)])
    except LanescopeError:
        return None
    return {unit.members[0].original_position: unit.reason for unit in units if unit.reason}


@lru_cache(maxsize=4096)
def _candidate(place: int, item: Item) -> Candidate:
    lane: Lane = "instructions" if item.kind == "system" else "tools"
    digest = f"{item.digest % 2**64:064x}"
    return Candidate(
        id=str(place),
        lane=lane,
        trust="instruction",
        placement="stable_prefix",
        required=lane == "instructions",
        priority=PRIORITY[lane],
        utility_microunits=UTILITY,
        original_position=place,
        content_sha256=digest,
        provenance_sha256=digest,
        token_count=TokenCount(item.tokens, "provider_count", "recorded", digest),
    )
