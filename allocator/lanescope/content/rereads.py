"""Finds tool results that only say that a file has not changed since it was read.

Such a note points at an earlier result. Once that is cleared or cut, the model could never get the text again, so
the text is put after the note.
"""

from collections.abc import Sequence

from msgspec import Struct

from lanescope.content.receipts import CountedContent

# A command can truthfully answer "no changes" where it once gave a long list, so only tools that read qualify.
_READING = ("read", "view")


class Reread(Struct, frozen=True):
    call_id: str
    first_call_id: str  # The call whose result holds the text,
    first_index: int  # and the message that this result is in.


def find_rereads(messages: Sequence[CountedContent]) -> dict[int, list[Reread]]:
    """By the index of the message that holds the note."""
    found: dict[int, list[Reread]] = {}
    if not any(message.unchanged_notes for message in messages):
        return found
    reads: dict[str, tuple[str, int]] = {}  # The tool and arguments of each call that reads.
    # For those, the call and message that last gave the text.
    latest: dict[tuple[str, int], tuple[str, int]] = {}
    for index, message in enumerate(messages):
        for (call_id, tool), arguments in zip(message.calls, message.arguments, strict=True):
            if any(word in tool.lower() for word in _READING):
                reads[call_id] = (tool, arguments)
        for call_id in message.results:
            if (read := reads.get(call_id)) is None:
                continue
            if call_id not in message.unchanged_notes:
                latest[read] = (call_id, index)
            elif read in latest:
                found.setdefault(index, []).append(Reread(call_id, *latest[read]))
    return found
