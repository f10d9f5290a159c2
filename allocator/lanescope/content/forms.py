"""Chooses the smaller forms that a message of the history is offered in."""

from collections.abc import Mapping

from msgspec import Struct

from lanescope.content.receipts import CountedContent, Receipts
from lanescope.content.shorten import MIN_CHARACTERS_SAVED, Cleared, Edit, Excerpt, Summary
from lanescope.errors import InvalidInput
from lanescope.selection.candidate import FormKind
from lanescope.selection.policy import Clear, Policy

EXCERPT_CHARACTERS = (16_000, 4_000, 1_000, 250)
_MIN_EXCERPT_CHARACTERS = EXCERPT_CHARACTERS[-1]
_SHARES_OF_ROOM = (1, 0.96, 0.92, 0.88, 0.84, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2)


class SmallerForm(Struct, frozen=True):
    """An edit that makes a message smaller, with the count of the result."""

    edit: Edit
    counted: CountedContent
    kind: FormKind | None


def history_room(policy: Policy) -> int:
    """Return the most tokens that the history can take under `policy`."""
    return min(policy.lanes["conversation"].max_tokens, policy.input_capacity)


def is_clearable(clear: Clear | None, tool: str | None, tokens: int, *, is_arguments: bool) -> bool:
    """Return whether `clear` applies to one tool result or, with `is_arguments`, to one call's arguments."""
    if clear is None or tokens < clear.min_tokens or tool in clear.except_tools:
        return False
    return clear.tool_inputs or not is_arguments


def excerpt_when_old(room: int, tokens: int) -> Excerpt | None:
    """Return the excerpt that replaces an old result, if the result takes over half of the history's room."""
    if 2 * tokens <= room:
        return None
    return Excerpt(characters=min(EXCERPT_CHARACTERS[0], room // 3))


class FormMaker:
    """Makes and counts the smaller forms of the messages of one request."""

    def __init__(self, receipts: Receipts, policy: Policy, tools_by_call: Mapping[str, str]) -> None:
        self._receipts = receipts
        self._clear = policy.clear
        self._tools_by_call = tools_by_call
        self._room = history_room(policy)

    def when_old(
        self, data: bytes, whole: CountedContent, summary: str | None, index: int
    ) -> tuple[SmallerForm, ...]:
        """Return the one form that a message takes once it is old, or nothing if it has none.

        The form never depends on later messages, so that cuts stay where they are.
        """
        edit: Edit
        kind: FormKind
        if summary is not None:
            if whole.calls:
                message = f"messages[{index}] calls a tool and cannot be summarised. Summarise its result."
                raise InvalidInput("invalid_message", message)
            edit = Summary(summary)
            kind = "summary"
        elif self._clear and whole.tokens_by_call_id and (calls := self._clearable(whole)):
            edit = Cleared(calls)
            kind = "cleared"
        elif whole.results and (excerpt := excerpt_when_old(self._room, whole.receipt.tokens)):
            edit = excerpt
            kind = "excerpt"
        else:
            return ()
        counted = self._receipts.edited(data, whole, edit)
        if counted.receipt.tokens >= whole.receipt.tokens:
            return ()
        return (SmallerForm(edit, counted, kind),)

    def excerpts(self, data: bytes, whole: CountedContent, room: int) -> tuple[SmallerForm, ...]:
        """Return excerpts of a message, longest first. Most are close to the size that fits `room` tokens."""
        share_that_fits = min(1, max(0, room) / max(1, whole.receipt.tokens))
        characters_that_fit = whole.longest_result * share_that_fits
        lengths = {round(characters_that_fit * share) for share in _SHARES_OF_ROOM}
        lengths.update(EXCERPT_CHARACTERS)
        forms = []
        for length in sorted(lengths, reverse=True):
            if _MIN_EXCERPT_CHARACTERS <= length < whole.longest_result - MIN_CHARACTERS_SAVED:
                edit = Excerpt(length)
                forms.append(SmallerForm(edit, self._receipts.edited(data, whole, edit), kind=None))
        return tuple(forms)

    def _clearable(self, whole: CountedContent) -> tuple[tuple[str, str], ...]:
        """Return the call id and tool of each result or call in the message that the policy clears."""
        return tuple(
            (call_id, self._tools_by_call[call_id])
            for call_id, size in whole.tokens_by_call_id.items()
            if is_clearable(self._clear, self._tools_by_call[call_id], size, is_arguments=bool(whole.calls))
        )
