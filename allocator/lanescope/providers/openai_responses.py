"""Writes requests for the OpenAI Responses API, as a `RequestWriter`."""

import re
from typing import Any

from lanescope.content.wire import Json
from lanescope.prompts.messages import read_message
from lanescope.prompts.parts import Message, Part, Tool
from lanescope.providers.media import image_url, only_text, text_and_media

OUTPUT_CAP = "max_output_tokens"
CALL_ID = re.compile(r".{1,64}")


def write_message(message: Message) -> list[Json]:
    items: list[Json] = []
    for part in message.parts:
        if part.kind == "result":
            output = _content(text_and_media(part.parts))
            items.append({"type": "function_call_output", "call_id": part.call_id, "output": output})
    if content_parts := text_and_media(message.parts):
        items.append({"role": message.role, "content": _content(content_parts)})
    for part in message.parts:
        if part.kind == "call":
            items.append(
                {"type": "function_call", "call_id": part.call_id, "name": part.name, "arguments": part.text}
            )
    return items


def _content(parts: list[Part]) -> str | list[Json]:
    text = only_text(parts)
    return text if text is not None else [_block(part) for part in parts]


def _block(part: Part) -> Json:
    if part.kind == "text":
        return {"type": "input_text", "text": part.text}
    url, detail = image_url(part)
    return {"type": "input_image", "image_url": url, "detail": detail or "auto"}


def write_tool(tool: Tool) -> Json:
    definition: Json = {"type": "function", "name": tool.name}
    if tool.description:
        definition["description"] = tool.description
    definition["parameters"] = tool.parameters
    definition["strict"] = bool(tool.strict)
    return definition


def assemble(system: Any, preamble: list[Json], messages: list[Json]) -> Json:
    request: Json = {"input": preamble + messages}
    if system is not None:
        message = read_message({"role": "system", "content": system}, "system")
        request["instructions"] = only_text(message.parts)
    return request
