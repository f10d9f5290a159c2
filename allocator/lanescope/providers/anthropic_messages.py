"""Anthropic Messages."""

import re
from typing import Any

from lanescope.content.wire import Json
from lanescope.prompts.parts import Message, Part, Tool
from lanescope.providers.media import image_url, spoken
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
    return [{"role": "user" if message.role == "tool" else message.role, "content": blocks}] if blocks else []


def _blocks(parts: list[Part]) -> list[Json]:
    blocks: list[Json] = []
    for part in spoken(parts):
        if part.kind == "media":
            url, _ = image_url(part)
            header, _, data = url.partition(";base64,")
            inline = {"type": "base64", "media_type": header.removeprefix("data:"), "data": data}
            blocks.append(
                {
                    "type": "image",
                    "source": inline if url.startswith("data:") else {"type": "url", "url": url},
                }
            )
        elif part.text.strip():  # The API refuses an empty text block.
            blocks.append({"type": "text", "text": part.text})
    return blocks


def write_tool(tool: Tool) -> Json:
    described = {"description": tool.description} if tool.description else {}
    return {
        "name": tool.name,
        **described,
        "input_schema": tool.parameters or {"type": "object", "properties": {}},
    }


def assemble(system: Any, preamble: list[Json], messages: list[Json]) -> Json:
    joined: list[Json] = []
    early: list[
        Json
    ] = []  # A system message may only follow a user's, so one that does not waits for the next.
    contents = ([] if system is None else [system]) + [body["content"] for body in preamble]
    for body in messages:
        role = body.get("role")
        before = joined[-1].get("role") if joined else None
        if role == "system" and before is None:
            contents.append(body["content"])
        elif role == "system" and before == "assistant":
            early.append(body)
        # Parallel calls, and their results, must each share one message.
        elif role == before and _has_tools(joined[-1]) and (role == "assistant" or _has_tools(body)):
            joined[-1] = {**joined[-1], "content": joined[-1]["content"] + as_blocks(body["content"])}
        else:
            if early and role == "assistant" and before == "user":
                joined = joined + early
                early = []
            joined.append(body)
    if early and joined[-1].get("role") == "user":
        joined = joined + early
        early = []
    contents += [body["content"] for body in early]
    request: Json = {"messages": joined}
    if contents:
        request["system"] = contents[0] if len(contents) == 1 else [b for c in contents for b in as_blocks(c)]
    return request


def as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _has_tools(message: Json) -> bool:
    return any(block["type"] in ("tool_use", "tool_result") for block in as_blocks(message["content"]))
