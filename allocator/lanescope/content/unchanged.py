"""Lays content out as it was given, when it could not be counted or fitted."""

from collections.abc import Sequence
from typing import Any

import msgspec

from lanescope.content.chunks import quoted, read_chunks
from lanescope.content.selected import FitArguments, Piece, Section, Selected
from lanescope.content.wire import to_bytes
from lanescope.errors import InvalidInput
from lanescope.prompts.messages import read_message
from lanescope.vocabulary import Lane


def unchanged(given: FitArguments) -> Selected:
    messages = [Piece(_copy(each), None, index) for index, each in enumerate(given.messages)]
    roles = [_role(piece.body) for piece in messages]
    first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    current = max((index for index, role in enumerate(roles) if role == "user"), default=first)
    notes: dict[Lane, Sequence[Any]] = {"memory": given.memory, "evidence": given.evidence}
    sections: dict[Section, list[Piece]] = {
        "tools": [Piece(_copy(each), None, index) for index, each in enumerate(given.tools)],
        "system": []
        if given.system is None
        else [Piece({"role": "system", "content": _copy(given.system)}, None)],
        "preamble": messages[:first],
        "demonstrations": [
            Piece(_copy(m), None) for each in given.demonstrations for m in example_messages(each)
        ],
        "history": messages[first:current],
        "notes": [
            Piece(quoted(chunk, lane), None)
            for lane, chunks in notes.items()
            for chunk, _ in read_chunks(chunks, lane)
            if not chunk.rejected
        ],
        "current": messages[current:],
    }
    return Selected(
        {name: pieces for name, pieces in sections.items() if pieces},
        given.plain_input,
        as_given=True,
        on_wire=given.on_wire,
    )


def example_messages(entry: Any) -> Sequence[Any]:
    """A demonstration is a message, a list of messages, a (question, answer) pair, or one example as text."""
    if isinstance(entry, str):
        return [{"role": "user", "content": entry}]
    if not isinstance(entry, list | tuple):
        return [entry]
    if all(isinstance(side, str) for side in entry):
        if len(entry) != 2:
            raise InvalidInput(
                "invalid_message", "a demonstration of strings must be a (question, answer) pair."
            )
        return [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
    return entry


def _copy(value: Any) -> Any:
    try:
        return msgspec.json.decode(to_bytes(value, ""))
    except InvalidInput:
        return value


def _role(body: Any) -> str | None:
    try:
        message = read_message(body, "")
    except InvalidInput:
        return None
    return "tool" if any(part.kind == "result" for part in message.parts) else message.role
