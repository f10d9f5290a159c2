"""Finds tool results that only say that a file has not changed since it was read.

Such a note points at an earlier result. Once that is cleared or cut, the model could never get the text again, so
the text is put after the note.
"""

from collections.abc import Sequence

from msgspec import Struct

from lanescope.content.receipts import CountedContent

# A command can truthfully answer "no changes" where it once gave a long list, so only tools that read qualify.
_READ_TOOL_WORDS = ("read", "view")


class Reread(Struct, frozen=True):
    """A call whose result only says that the text of an earlier result has not changed."""

    call_id: str
    first_call_id: str  # The earlier call, whose result holds the text.
    first_index: int  # The index of the message with that result.


def find_rereads(messages: Sequence[CountedContent]) -> dict[int, list[Reread]]:
    """Return the rereads in a history, by the index of the message that holds the "unchanged" note."""
    found: dict[int, list[Reread]] = {}
    if not any(message.unchanged_notes for message in messages):
        return found
    reads: dict[str, tuple[str, int]] = {}  # The tool and arguments of each call that reads.
    # For each such tool and arguments, the call id and message index of the last result that held the text.
    latest: dict[tuple[str, int], tuple[str, int]] = {}
    for index, message in enumerate(messages):
        for (call_id, tool), arguments in zip(message.calls, message.argument_hashes, strict=True):
            if any(word in tool.lower() for word in _READ_TOOL_WORDS):
                reads[call_id] = (tool, arguments)
        for call_id in message.results:
            if (read := reads.get(call_id)) is None:
                continue
            if call_id not in message.unchanged_notes:
                latest[read] = (call_id, index)
            elif read in latest:
                first_call_id, first_index = latest[read]
                reread = Reread(call_id=call_id, first_call_id=first_call_id, first_index=first_index)
                found.setdefault(index, []).append(reread)
    return found
