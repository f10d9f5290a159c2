"""Compares a call with its baseline: how many tokens the cache lost, and the first cause that applies."""

from msgspec import Struct

from lanescope.telemetry.detail import SELECTED
from lanescope.vocabulary import LANES

_CONVERSATION = LANES.index("conversation")


class Prompt(Struct, gc=False):
    """One call's candidates, by position."""

    start_ns: int
    conversation: str | None
    settings: str | None
    ids: list[str]
    reasons: list[int]
    forms: list[int]
    lanes: list[int]
    stable: list[int]
    required: list[int]
    items: list[int]  # Those that were sent, in render order. Equal when id and content both match.
    tokens: list[int]  # Of each of those.

    def sent(self, place: int) -> str:
        return [name for name, reason in zip(self.ids, self.reasons, strict=True) if reason == SELECTED][
            place
        ]

    def was_cut(self, name: str) -> bool:
        return name in self.ids and self.reasons[self.ids.index(name)] != SELECTED

    def form(self, name: str) -> int:
        return self.forms[self.ids.index(name)]

    def role(self, name: str) -> str:
        index = self.ids.index(name)
        if self.stable[index]:
            return "stable"
        return "history" if self.lanes[index] == _CONVERSATION and not self.required[index] else "variable"


class Miss(Struct, gc=False):
    cause: str | None = None
    lost_tokens: int | None = 0
    candidate_id: str | None = None
    candidate_role: str | None = None
    shortfall: int | None = None


def common_run(call: Prompt, baseline: Prompt) -> int:
    for place, (ours, theirs) in enumerate(zip(call.items, baseline.items, strict=False)):
        if ours != theirs:
            return place
    return min(len(call.items), len(baseline.items))


def diagnose(
    call: Prompt,
    baseline: Prompt | None,
    input_tokens: int | None,
    read: int | None,
    rule: tuple[int, int, int],
) -> Miss:
    minimum, block, lifetime = rule
    if baseline is None:
        return Miss("cold")
    if read is None or input_tokens is None:
        return Miss(lost_tokens=None)
    before = set(baseline.items)
    shared = sum([size for item, size in zip(call.items, call.tokens, strict=True) if item in before])
    # An estimate runs high, and the cache cannot have lost more than the provider counted.
    lost = min(shared, input_tokens) - read
    if lost < block:
        return Miss()
    if call.start_ns - baseline.start_ns > lifetime * 10**9:
        return Miss("expired", lost)
    if input_tokens < minimum:
        return Miss("below_minimum", lost, shortfall=minimum - input_tokens)
    if call.settings != baseline.settings:
        return Miss("settings_changed", lost)
    place = common_run(call, baseline)
    if shared == sum(call.tokens[:place]):  # Nothing that the two share lies behind a difference.
        return Miss("unexplained", lost)
    cause, name = _blame(call, baseline, place)
    role = (call if name in call.ids else baseline).role(name)
    if role == "history" and call.conversation != baseline.conversation:
        role = "variable"  # Another conversation's history is bound to differ.
    return Miss(cause, lost, name, role)


def _blame(call: Prompt, baseline: Prompt, place: int) -> tuple[str, str]:
    old, new = baseline.sent(place), call.sent(place)
    if call.was_cut(old) or (old == new and call.form(new) != baseline.form(old)):
        return "dropped_by_allocator", old
    if baseline.was_cut(new):
        return "dropped_by_allocator", new
    old_moved, new_moved = baseline.items[place] in call.items, call.items[place] in baseline.items
    if old_moved and new_moved:
        return "reordered", old if call.role(old) == "variable" else new
    return "item_changed", new if old_moved else old
