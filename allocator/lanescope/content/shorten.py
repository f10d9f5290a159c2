"""Smaller forms of a message: the head and tail of its results, a note in their place, or a caller's summary."""

from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from lanescope.content.wire import Json
from lanescope.prompts.blocks import unmarked

CLEARED_NOTE = "[Cleared to save room: the result of {tool}, call id {name}.]"
RESTORED = "[That earlier result was removed to save room. Here it is again.]"
# A text is excerpted only if that removes more characters than this, since the omission note takes room too.
MIN_CHARACTERS_SAVED = 100


class Excerpt(Struct, frozen=True):
    """An edit that keeps only the head and tail of each text in a message's tool results."""

    characters: int

    def __call__(self, body: Json) -> Json:
        def shorten(_call_id: str, content: Any) -> Any:
            if isinstance(content, str):
                return head_and_tail(content, self.characters)
            blocks = []
            for block in content or ():
                texts = {}
                for key in ("text", "stdout", "stderr"):
                    if key in block:
                        texts[key] = head_and_tail(block[key], self.characters)
                blocks.append(block | texts)
            return blocks

        return _change_results(body, shorten)


class Cleared(Struct, frozen=True):
    """An edit that replaces tool results with a one-line note, and empties the arguments of tool calls."""

    calls: tuple[tuple[str, str], ...]  # The ids and tools of the results, or the arguments, to clear.

    def __call__(self, body: Json) -> Json:
        notes = {call_id: CLEARED_NOTE.format(tool=tool, name=call_id) for call_id, tool in self.calls}
        with_notes = _change_results(body, lambda call_id, content: notes.get(call_id, content))
        return _without_arguments(with_notes, notes)


class Summary(Struct, frozen=True):
    """An edit that puts the caller's summary in place of a message's tool results, or else of the message."""

    text: str

    def __call__(self, body: Json) -> Json:
        changed = _change_results(body, lambda *_: self.text)
        if changed != body:
            return changed
        return {"role": body.get("role", "assistant"), "content": self.text}


class Restored(Struct, frozen=True):
    """Puts an earlier result's content after a note that only points to it."""

    contents: dict[str, Any]  # By the id of the call that got the note.

    def __call__(self, body: Json) -> Json:
        def restore(call_id: str, note: Any) -> Any:
            if call_id not in self.contents:
                return note
            earlier = self.contents[call_id]
            if isinstance(note, str) and isinstance(earlier, str):
                return f"{note}\n{RESTORED}\n{earlier}"
            text_type = "input_text" if "output" in body else "text"
            blocks: list[Json] = []
            for content in (note, RESTORED, earlier):
                if isinstance(content, str):
                    blocks.append({"type": text_type, "text": content})
                else:
                    blocks.extend(content)
            return blocks

        return _change_results(body, restore)


def result_content(body: Json, call_id: str) -> Any:
    """Return the content of one call's result in the message `body`, without cache markers."""
    contents: dict[str, Any] = {}
    # This only collects the results. The changed copy is not needed.
    _change_results(body, contents.setdefault)
    content = contents.get(call_id) or ""
    return content if isinstance(content, str) else [unmarked(block) for block in content]


Edit = Excerpt | Cleared | Summary


def head_and_tail(text: str, characters: int) -> str:
    """Return `text` shortened to about `characters`, with a note in place of its middle."""
    if len(text) <= characters + MIN_CHARACTERS_SAVED:
        return text
    half = max(1, characters // 2)
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters omitted ...]\n{text[-half:]}"


def _change_results(body: Json, change: Callable[[str, Any], Any]) -> Json:
    """Return the message with each tool result replaced by `change(call_id, result)`."""
    # In Chat Completions, a result is a message.
    if body.get("role") == "tool":
        return {**body, "content": change(body["tool_call_id"], body.get("content"))}
    # In Responses, it is an output item.
    if str(body.get("type")).endswith("_call_output"):
        output = body.get("output")
        if isinstance(output, dict):  # This is a screenshot, which text cannot replace.
            return body
        changed = change(body.get("call_id") or body["id"], output)
        if body["type"] == "shell_call_output" and isinstance(changed, str):
            # A shell's output must stay a list of commands' results, so the text goes into the last one.
            changed = [{**output[-1], "stdout": changed, "stderr": ""}] if output else []
        return {**body, "output": changed}
    # In Anthropic Messages, it is a block of content.
    if not isinstance(body.get("content"), list):
        return body
    blocks = []
    for block in body["content"]:
        if block["type"] == "tool_result" and "content" in block:
            block = {**block, "content": change(block["tool_use_id"], block["content"])}
        blocks.append(block)
    return {**body, "content": blocks}


def _without_arguments(body: Json, call_ids: Collection[str]) -> Json:
    """Return the message with empty arguments for the calls in `call_ids`, in any of the three APIs."""
    if body.get("type") == "function_call" and body["call_id"] in call_ids:
        return {**body, "arguments": "{}"}
    if body.get("tool_calls"):
        calls = []
        for call in body["tool_calls"]:
            if call["id"] in call_ids and "function" in call:
                call = {**call, "function": {**call["function"], "arguments": "{}"}}
            calls.append(call)
        return {**body, "tool_calls": calls}
    if body.get("role") != "assistant" or not isinstance(body.get("content"), list):
        return body
    blocks = []
    for block in body["content"]:
        if block["type"] == "tool_use" and block["id"] in call_ids:
            block = {**block, "input": {}}
        blocks.append(block)
    return {**body, "content": blocks}
