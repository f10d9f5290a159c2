"""A tool with which the model gets a cleared result back, from the history that the application holds."""

from collections.abc import Sequence
from typing import Any

import msgspec

from lanescope.content.wire import Json, to_bytes
from lanescope.prompts.messages import read_message
from lanescope.prompts.parts import Part


def recall_tool() -> Json:
    """Return the definition of `recall_result`, for `fit(tools=...)` in any API. Answer its calls with `recall`."""
    call_id = {"type": "string", "description": "The call id in the note."}
    return {
        "type": "function",
        "function": {
            "name": "recall_result",
            "description": "Get back an earlier tool result that was cleared to save room, as it was then.",
            "parameters": {"type": "object", "properties": {"call_id": call_id}, "required": ["call_id"]},
        },
    }


def recall(messages: Sequence[Any], call_id: str) -> str:
    """Return the text of a call's result. For an unknown id, return a sentence that tells the model so."""
    for index in reversed(range(len(messages))):
        name = f"messages[{index}]"
        body = msgspec.json.decode(to_bytes(messages[index], name))
        for part in read_message(body, name).parts:
            if part.kind == "result" and part.call_id == call_id:
                return "\n".join(_as_text(block) for block in part.parts)
    return f"No result has the call id {str(call_id)[:100]!r}."


def _as_text(block: Part) -> str:
    if block.kind == "media":
        return f"[This {block.modality} cannot be recalled. Call the tool again.]"
    return block.text
