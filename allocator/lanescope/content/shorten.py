"""Smaller forms of a message: the head and tail of its results, a note in their place, or a caller's summary."""

from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from lanescope.content.wire import Json
from lanescope.prompts.blocks import unmarked

NOTE = "[Cleared to save room: the result of {tool}, call id {name}.]"
RESTORED = "[That earlier result was removed to save room. Here it is again.]"


class Excerpt(Struct, frozen=True):
    characters: int

    def __call__(self, body: Json) -> Json:
        def cut_content(_: str, content: Any) -> Any:
            if isinstance(content, str):
                return head_and_tail(content, self.characters)
            return [
                block
                | {
                    key: head_and_tail(block[key], self.characters)
                    for key in ("text", "stdout", "stderr")
                    if key in block
                }
                for block in content or ()
            ]

        return _change_results(body, cut_content)


class Cleared(Struct, frozen=True):
    calls: tuple[tuple[str, str], ...]  # The ids and tools of the results, or the arguments, to clear.

    def __call__(self, body: Json) -> Json:
        notes = {name: NOTE.format(tool=tool, name=name) for name, tool in self.calls}
        return _without_arguments(_change_results(body, lambda name, old: notes.get(name, old)), notes)


class Summary(Struct, frozen=True):
    text: str

    def __call__(self, body: Json) -> Json:
        changed = _change_results(body, lambda *_: self.text)
        return changed if changed != body else {"role": body.get("role", "assistant"), "content": self.text}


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
                blocks += [{"type": text_type, "text": content}] if isinstance(content, str) else content
            return blocks

        return _change_results(body, restore)


def result_content(body: Json, call_id: str) -> Any:
    """As the message holds it, less any cache markers."""
    contents: dict[str, Any] = {}
    _change_results(body, contents.setdefault)
    content = contents.get(call_id) or ""
    return content if isinstance(content, str) else [unmarked(block) for block in content]


Edit = Excerpt | Cleared | Summary


def head_and_tail(text: str, characters: int) -> str:
    if len(text) <= characters + 100:
        return text
    half = max(1, characters // 2)
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters omitted ...]\n{text[-half:]}"


def _change_results(body: Json, change: Callable[[str, Any], Any]) -> Json:
    """`change` takes a call's id and its result."""
    if body.get("role") == "tool":
        return {**body, "content": change(body["tool_call_id"], body.get("content"))}
    if str(body.get("type")).endswith("_call_output"):
        if isinstance(output := body.get("output"), dict):  # A screenshot, for which no text can stand.
            return body
        changed = change(body.get("call_id") or body["id"], output)
        if body["type"] == "shell_call_output" and isinstance(changed, str):
            changed = [{**last, "stdout": changed, "stderr": ""} for last in (output or [])[-1:]]
        return {**body, "output": changed}
    if not isinstance(body.get("content"), list):
        return body
    blocks = [
        {**block, "content": change(block["tool_use_id"], block["content"])}
        if block["type"] == "tool_result" and "content" in block
        else block
        for block in body["content"]
    ]
    return {**body, "content": blocks}


def _without_arguments(body: Json, ids: Collection[str]) -> Json:
    if body.get("type") == "function_call" and body["call_id"] in ids:
        return {**body, "arguments": "{}"}
    if body.get("tool_calls"):
        calls = [
            {**call, "function": {**call["function"], "arguments": "{}"}}
            if call["id"] in ids and "function" in call
            else call
            for call in body["tool_calls"]
        ]
        return {**body, "tool_calls": calls}
    if body.get("role") != "assistant" or not isinstance(body.get("content"), list):
        return body
    blocks = [
        {**b, "input": {}} if b["type"] == "tool_use" and b["id"] in ids else b for b in body["content"]
    ]
    return {**body, "content": blocks}
