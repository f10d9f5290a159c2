"""Chooses the smaller forms that a message of the history is offered in."""

from collections.abc import Mapping

from msgspec import Struct

from lanescope.content.receipts import CountedContent, Receipts
from lanescope.content.shorten import Cleared, Edit, Excerpt, Summary
from lanescope.errors import InvalidInput
from lanescope.selection.candidate import FormKind
from lanescope.selection.policy import Clear, Policy

EXCERPT_CHARACTERS = (16_000, 4_000, 1_000, 250)
_SHARES_OF_ROOM = (1, 0.96, 0.92, 0.88, 0.84, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2)


class SmallerForm(Struct, frozen=True):
    edit: Edit
    counted: CountedContent
    kind: FormKind | None


def history_room(policy: Policy) -> int:
    return min(policy.lanes["conversation"].max_tokens, policy.input_capacity)


def is_clearable(clear: Clear | None, tool: str | None, tokens: int, *, is_arguments: bool) -> bool:
    """Of one tool result, or one call's arguments."""
    if clear is None or tokens < clear.min_tokens or tool in clear.except_tools:
        return False
    return clear.tool_inputs or not is_arguments


def excerpt_when_old(room: int, tokens: int) -> Excerpt | None:
    """For results that would take most of the history's room for as long as they stayed."""
    return Excerpt(min(EXCERPT_CHARACTERS[0], room // 3)) if 2 * tokens > room else None


class FormMaker:
    def __init__(self, receipts: Receipts, policy: Policy, tools_by_call: Mapping[str, str]) -> None:
        self._receipts = receipts
        self._clear = policy.clear
        self._tools = tools_by_call
        self._room = history_room(policy)

    def when_old(
        self, data: bytes, whole: CountedContent, summary: str | None, index: int
    ) -> tuple[SmallerForm, ...]:
        """At most one. It never depends on what follows the message, so that cuts stay where they are."""
        edit: Edit
        kind: FormKind
        if summary is not None:
            if whole.calls:
                message = f"messages[{index}] calls a tool and cannot be summarised. Summarise its result."
                raise InvalidInput("invalid_message", message)
            edit = Summary(summary)
            kind = "summary"
        elif self._clear and whole.sizes and (calls := self._clearable(whole)):
            edit = Cleared(calls)
            kind = "cleared"
        elif whole.results and (excerpt := excerpt_when_old(self._room, whole.receipt.tokens)):
            edit = excerpt
            kind = "excerpt"
        else:
            return ()
        counted = self._receipts.edited(data, whole, edit)
        return (SmallerForm(edit, counted, kind),) if counted.receipt.tokens < whole.receipt.tokens else ()

    def excerpts(self, data: bytes, whole: CountedContent, room: int) -> tuple[SmallerForm, ...]:
        """Ever shorter ones, close together near the size that fits `room`."""
        top = whole.longest * min(1, max(0, room) / max(1, whole.receipt.tokens))
        sizes = {*(round(top * share) for share in _SHARES_OF_ROOM), *EXCERPT_CHARACTERS}
        edits = [Excerpt(size) for size in sorted(sizes, reverse=True) if 250 <= size < whole.longest - 100]
        return tuple(SmallerForm(edit, self._receipts.edited(data, whole, edit), None) for edit in edits)

    def _clearable(self, whole: CountedContent) -> tuple[tuple[str, str], ...]:
        return tuple(
            (name, self._tools[name])
            for name, size in whole.sizes.items()
            if is_clearable(self._clear, self._tools[name], size, is_arguments=bool(whole.calls))
        )
