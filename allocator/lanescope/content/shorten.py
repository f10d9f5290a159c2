"""Smaller forms of a message: the head and tail of tool results, or a summary from the caller."""

from collections.abc import Callable
from typing import Any

from lanescope.content.wire import Json

HEAD_TAIL_CHARACTERS = (16_000, 4_000, 1_000, 250)


def head_and_tail(body: Json, characters: int) -> Json:
    def cut(text: str) -> str:
        if len(text) <= characters + 100:
            return text
        half = characters // 2
        return f"{text[:half]}\n[... {len(text) - 2 * half} characters omitted ...]\n{text[-half:]}"

    def cut_content(content: Any) -> Any:
        if isinstance(content, str):
            return cut(content)
        return [
            {**block, "text": cut(block["text"])} if "text" in block else block for block in content or ()
        ]

    return _change_results(body, cut_content)


def summarised(body: Json, summary: str) -> Json:
    changed = _change_results(body, lambda _: summary)
    return changed if changed != body else {"role": body.get("role", "assistant"), "content": summary}


def _change_results(body: Json, change: Callable[[Any], Any]) -> Json:
    if body.get("role") == "tool":
        return {**body, "content": change(body.get("content"))}
    if "output" in body:
        return {**body, "output": change(body["output"])}
    if not isinstance(body.get("content"), list):
        return body
    blocks = [
        {**block, "content": change(block["content"])}
        if block["type"] == "tool_result" and "content" in block
        else block
        for block in body["content"]
    ]
    return {**body, "content": blocks}
