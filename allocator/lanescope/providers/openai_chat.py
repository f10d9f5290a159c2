"""Writes requests for the OpenAI Chat Completions API, as a `RequestWriter`."""

import json
import re
from typing import Any

from lanescope.content.wire import Json, to_text
from lanescope.prompts.parts import Message, Part, Tool
from lanescope.providers.media import image_url, not_portable, only_text, text_and_media

OUTPUT_CAP = "max_completion_tokens"
CALL_ID = re.compile(r".{1,40}")


def write_message(message: Message) -> list[Json]:
    bodies = [_tool_message(part) for part in message.parts if part.kind == "result"]
    content_parts = text_and_media(message.parts)
    calls = [_tool_call(part) for part in message.parts if part.kind == "call"]
    if content_parts or calls:
        body: Json = {"role": message.role, "content": _content(content_parts)}
        if calls:
            body["tool_calls"] = calls
        bodies.append(body)
    return bodies


def _tool_message(result: Part) -> Json:
    for part in result.parts:
        if part.kind != "text":
            raise not_portable(part)
    return {"role": "tool", "tool_call_id": result.call_id, "content": only_text(result.parts)}


def _tool_call(call: Part) -> Json:
    return {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.text}}


def _content(parts: list[Part]) -> str | list[Json] | None:
    if not parts:
        return None
    text = only_text(parts)
    if text is not None:
        return text
    return [_block(part) for part in parts]


def _block(part: Part) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    url, detail = image_url(part)
    image = {"url": url}
    if detail:
        image["detail"] = detail
    return {"type": "image_url", "image_url": image}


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
    joined: list[Json] = []
    if system is not None:
        joined.append({"role": "system", "content": system})
    for body in preamble + messages:
        # The Responses API lists calls and text as separate items, but Chat needs the results directly after the calls.
        if body.get("role") == "assistant" and joined and joined[-1].get("tool_calls"):
            joined[-1] = _merge_answers(joined[-1], body)
        else:
            joined.append(body)
    return {"messages": joined}


def _merge_answers(first: Json, second: Json) -> Json:
    """Return one assistant message with the tool calls and the text of both."""
    calls = first["tool_calls"] + (second.get("tool_calls") or [])
    merged = {**first, "tool_calls": calls}
    if second.get("content"):
        texts = [to_text(answer["content"]) for answer in (first, second) if answer.get("content")]
        merged["content"] = "\n".join(texts)
    return merged


def parse_arguments(text: str) -> Json:
    """Return a tool call's arguments as an object. If the model wrote anything else, it goes under `input`."""
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = text
    return arguments if isinstance(arguments, dict) else {"input": arguments}
