"""OpenAI Chat Completions."""

import json
import re
from typing import Any

from lanescope.content.wire import Json, to_text
from lanescope.prompts.parts import Message, Part, Tool
from lanescope.providers.media import image_url, not_portable, only_text, spoken

OUTPUT_CAP = "max_completion_tokens"
CALL_ID = re.compile(r".{1,40}")


def write_message(message: Message) -> list[Json]:
    bodies: list[Json] = []
    for part in message.parts:
        if part.kind == "result":
            if (text := only_text(part.parts)) is None:
                raise not_portable(next(inner for inner in part.parts if inner.kind != "text"))
            bodies.append({"role": "tool", "tool_call_id": part.call_id, "content": text})
    said = spoken(message.parts)
    calls = [
        {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": part.text}}
        for part in message.parts
        if part.kind == "call"
    ]
    if said or calls:
        content = only_text(said) if only_text(said) is not None else [_block(part) for part in said]
        bodies.append(
            {
                "role": message.role,
                "content": content if said else None,
                **({"tool_calls": calls} if calls else {}),
            }
        )
    return bodies


def _block(part: Part) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    url, detail = image_url(part)
    return {"type": "image_url", "image_url": {"url": url, **({"detail": detail} if detail else {})}}


def write_tool(tool: Tool) -> Json:
    fields = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict,
    }
    return {
        "type": "function",
        "function": {key: value for key, value in fields.items() if value is not None},
    }


def assemble(system: Any, preamble: list[Json], messages: list[Json]) -> Json:
    joined: list[Json] = [] if system is None else [{"role": "system", "content": system}]
    for body in preamble + messages:
        # Responses lists calls and text as separate items; Chat wants the results directly after the calls.
        last = joined[-1] if joined else {}
        if body.get("role") == "assistant" and last.get("tool_calls"):
            joined[-1] = last = {**last, "tool_calls": last["tool_calls"] + (body.get("tool_calls") or [])}
            if body.get("content"):
                last["content"] = "\n".join(
                    to_text(each["content"]) for each in (last, body) if each.get("content")
                )
        else:
            joined.append(body)
    return {"messages": joined}


def parse_arguments(text: str) -> Json:
    """A model can write arguments that are not an object; they are kept under one key."""
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = text
    return arguments if isinstance(arguments, dict) else {"input": arguments}
