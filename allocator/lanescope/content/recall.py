"""A tool with which the model gets a cleared result back, from the history that the application holds."""

from collections.abc import Sequence
from typing import Any

import msgspec

from lanescope.content.wire import Json, to_bytes
from lanescope.prompts.messages import read_message


def recall_tool() -> Json:
    """The definition of `recall_result`, for `fit(tools=...)` in any API. Answer its calls with `recall`."""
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
    """The text of that call's result. For an id that is not there, a sentence that tells the model so."""
    for index in reversed(range(len(messages))):
        name = f"messages[{index}]"
        for part in read_message(msgspec.json.decode(to_bytes(messages[index], name)), name).parts:
            if part.kind == "result" and part.call_id == call_id:
                lost = "[This {} cannot be recalled. Call the tool again.]"
                return "\n".join(
                    lost.format(each.modality) if each.kind == "media" else each.text for each in part.parts
                )
    return f"No result has the call id {str(call_id)[:100]!r}."
