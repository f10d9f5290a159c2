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
    """Return all of the application's content, uncounted, in the sections that rendering expects."""
    messages = [
        Piece(_copy(message), counted=None, index=index) for index, message in enumerate(given.messages)
    ]
    roles = [_role(piece.body) for piece in messages]
    history_start = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    current_turn_start = max(
        (index for index, role in enumerate(roles) if role == "user"), default=history_start
    )
    tools = [Piece(_copy(tool), counted=None, index=index) for index, tool in enumerate(given.tools)]
    system = []
    if given.system is not None:
        system.append(Piece({"role": "system", "content": _copy(given.system)}, counted=None))
    demonstrations = []
    for demonstration in given.demonstrations:
        for message in example_messages(demonstration):
            demonstrations.append(Piece(_copy(message), counted=None))
    sections: dict[Section, list[Piece]] = {
        "tools": tools,
        "system": system,
        "preamble": messages[:history_start],
        "demonstrations": demonstrations,
        "history": messages[history_start:current_turn_start],
        "notes": _chunk_pieces(given.memory, "memory") + _chunk_pieces(given.evidence, "evidence"),
        "current": messages[current_turn_start:],
    }
    return Selected(
        sections={name: pieces for name, pieces in sections.items() if pieces},
        plain_input=given.plain_input,
        as_given=True,
        on_wire=given.on_wire,
    )


def _chunk_pieces(given: Sequence[Any], lane: Lane) -> list[Piece]:
    return [
        Piece(quoted(chunk, lane), counted=None)
        for chunk, _ in read_chunks(given, lane)
        if not chunk.rejected
    ]


def example_messages(entry: Any) -> Sequence[Any]:
    """Return the messages of a demonstration: a message, a list of them, a (question, answer) pair, or a text."""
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
    """Return a copy as plain JSON, or the value itself if it cannot be encoded."""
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
