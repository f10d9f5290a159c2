"""Writes requests for the Anthropic Messages API, as a `RequestWriter`."""

import re
from typing import Any

from lanescope.content.wire import Json
from lanescope.prompts.parts import Message, Part, Tool
from lanescope.providers.media import image_url, text_and_media
from lanescope.providers.openai_chat import parse_arguments

OUTPUT_CAP = "max_tokens"
CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")


def write_message(message: Message) -> list[Json]:
    blocks: list[Json] = [
        {"type": "tool_result", "tool_use_id": part.call_id, "content": _blocks(part.parts)}
        for part in message.parts
        if part.kind == "result"
    ]
    blocks += _blocks(message.parts)
    for part in message.parts:
        if part.kind == "call":
            blocks.append(
                {
                    "type": "tool_use",
                    "id": part.call_id,
                    "name": part.name,
                    "input": parse_arguments(part.text),
                }
            )
    if not blocks:
        return []
    role = "user" if message.role == "tool" else message.role
    return [{"role": role, "content": blocks}]


def _blocks(parts: list[Part]) -> list[Json]:
    blocks: list[Json] = []
    for part in text_and_media(parts):
        if part.kind == "media":
            blocks.append({"type": "image", "source": _image_source(part)})
        elif part.text.strip():  # The API refuses an empty text block.
            blocks.append({"type": "text", "text": part.text})
    return blocks


def _image_source(part: Part) -> Json:
    url, _ = image_url(part)
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    header, _, data = url.partition(";base64,")
    return {"type": "base64", "media_type": header.removeprefix("data:"), "data": data}


def write_tool(tool: Tool) -> Json:
    definition: Json = {"name": tool.name}
    if tool.description:
        definition["description"] = tool.description
    definition["input_schema"] = tool.parameters or {"type": "object", "properties": {}}
    return definition


def assemble(system: Any, preamble: list[Json], messages: list[Json]) -> Json:
    """Return the request's `messages` and `system`.

    A system message may only follow a user message. One that follows an answer is postponed until after the next
    user message. One at the start, or with no user message to follow, joins the system prompt.
    """
    system_contents = [] if system is None else [system]
    system_contents += [body["content"] for body in preamble]
    joined: list[Json] = []
    postponed: list[Json] = []
    for body in messages:
        role = body.get("role")
        previous_role = joined[-1].get("role") if joined else None
        if role == "system" and previous_role is None:
            system_contents.append(body["content"])
        elif role == "system" and previous_role == "assistant":
            postponed.append(body)
        elif role == previous_role and _must_merge(joined[-1], body):
            previous = joined[-1]
            joined[-1] = {**previous, "content": previous["content"] + as_blocks(body["content"])}
        else:
            if postponed and role == "assistant" and previous_role == "user":
                joined += postponed
                postponed = []
            joined.append(body)
    if postponed and joined[-1].get("role") == "user":
        joined += postponed
    else:
        system_contents += [body["content"] for body in postponed]

    request: Json = {"messages": joined}
    if len(system_contents) == 1:
        request["system"] = system_contents[0]
    elif system_contents:
        request["system"] = [block for content in system_contents for block in as_blocks(content)]
    return request


def _must_merge(previous: Json, message: Json) -> bool:
    """Return whether two messages of one role must become one, as parallel tool calls must, and their results."""
    if not _has_tools(previous):
        return False
    return message.get("role") == "assistant" or _has_tools(message)


def as_blocks(content: str | list[Json]) -> list[Json]:
    """Return a message's content as a list of blocks, even if it is one string."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _has_tools(message: Json) -> bool:
    return any(block["type"] in ("tool_use", "tool_result") for block in as_blocks(message["content"]))
