"""Anthropic Messages."""

from typing import Any

from lanescope.content.messages import Message, Part, Tool
from lanescope.content.wire import Json
from lanescope.providers.media import image_url, spoken
from lanescope.providers.openai_chat import parse_arguments

OUTPUT_CAP = "max_tokens"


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
        elif part.text:  # The API refuses an empty text block.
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
    request: Json = {"messages": []}
    contents = ([] if system is None else [system]) + [body["content"] for body in preamble]
    if contents:
        request["system"] = contents[0] if len(contents) == 1 else [b for c in contents for b in as_blocks(c)]
    for body in messages:
        # Parallel calls, and their results, must each share one message.
        last = request["messages"][-1] if request["messages"] else None
        if (
            last
            and last["role"] == body["role"]
            and _has(last, "tool_use", "tool_result")
            and _has(body, "tool_use", "tool_result")
        ):
            last["content"] += body["content"]
        else:
            request["messages"].append(body)
    return request


def as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _has(message: Json, *kinds: str) -> bool:
    return any(block["type"] in kinds for block in as_blocks(message["content"]))
