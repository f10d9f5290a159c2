"""Reads messages and tools into their neutral form.

`read_any` accepts whatever a log or a span holds. `read_message` accepts only what can be sent.
"""

from collections.abc import Iterator
from typing import Any

from lanescope.errors import InvalidInput
from lanescope.prompts.blocks import (
    EVERY_API,
    ONLY,
    Block,
    first,
    is_result,
    listed,
    read_block,
    read_call,
    read_result,
    typed,
)
from lanescope.prompts.digests import as_text
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api, Message, Part, Role, Tool

_API_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_ROLES: dict[str, Role] = _API_ROLES | {
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "function": "tool",
    "toolResult": "tool",
}
# These Responses items stand among the messages, and set up the model as instructions do.
INSTRUCTION_ITEMS = {"additional_tools", "configuration_update"}
_NOT_A_MESSAGE = "is not a message"


def read_message(body: Any, name: str) -> Message:
    """Read a message that is to be sent. If no API would accept it, raise InvalidInput, calling it `name`."""
    message = read_any(body)
    problem = message.problem or _missing_field(message)
    if problem:
        raise InvalidInput("invalid_message", f"{name} {problem}. Pass OpenAI or Anthropic messages.")
    return message


def read_any(body: Any) -> Message:
    """Read any value as a message, without raising. What cannot be read becomes one empty server part."""
    try:
        return _read(body)
    except (AttributeError, TypeError, ValueError, RecursionError):
        return Message("other", [Part("server", source=body)], apis=frozenset(), problem=_NOT_A_MESSAGE)


def read_tool(body: Any, name: str) -> Tool:
    """Read a tool that is to be sent. If it has no name, raise InvalidInput, calling it `name`."""
    if tool := read_any_tool(body):
        return tool
    raise InvalidInput("invalid_message", f"{name} has no name. Pass an OpenAI or Anthropic tool definition.")


def read_any_tool(body: Any) -> Tool | None:
    """Read a tool definition, or return None if it has no name."""
    if not isinstance(body, dict):
        return None
    api = _api_of_tool(body)
    nested = first(body, "function", "custom", "toolSpec")
    spec = nested if isinstance(nested, dict) else body
    name = spec.get("name")
    if not name and api is None:
        name = spec.get("server_label") or body.get("type")
    if not isinstance(name, str):
        return None
    return Tool(
        name=name,
        description=spec.get("description"),
        parameters=spec.get("input_schema", spec.get("parameters")),
        strict=spec.get("strict"),
        api=api,
        deferred=bool(body.get("defer_loading")),
    )


def without_namespaces(tools: Any) -> Iterator[Any]:
    """Yield each tool of a list, with a namespace's tools in place of the namespace."""
    for tool in listed(tools):
        if isinstance(tool, dict) and tool.get("type") == "namespace":
            yield from listed(tool.get("tools"))
        else:
            yield tool


def _api_of_tool(body: Block) -> Api | None:
    if isinstance(body.get("function"), dict):
        return CHAT
    if body.get("type") == "function":
        return RESPONSES
    return ANTHROPIC if "input_schema" in body else None


def _read(body: Block) -> Message:
    kind = body.get("type")
    if kind in INSTRUCTION_ITEMS or ("role" not in body and kind not in _ROLES):
        return _read_item(body)
    given_role = first(body, "role", "type")
    message = Message(_ROLES.get(given_role, "other"), [], _apis_by_fields(body))
    if given_role not in _API_ROLES:
        message.problem = f"has the unknown role {str(given_role)[:40]!r}"
    blocks = listed(first(body, "content", "parts"))
    if message.role == "tool" and not _has_result_block(blocks):
        _add_whole_result(message, body, blocks)
        return message
    if thought := first(body, "reasoning_content", "reasoning"):
        message.parts.append(Part("thinking", as_text(thought)))
    _add_blocks(message, body, blocks)
    if calls := body.get("tool_calls"):
        _add_calls(message, calls)
    return message


def _has_result_block(blocks: list[Any]) -> bool:
    for block in blocks:
        kind, _ = typed(block)
        if is_result(kind):
            return True
    return False


def _read_item(body: Block) -> Message:
    """Read an item of the Responses API, which keeps calls, results and reasoning outside messages."""
    has_only_id = body.keys() - {"type"} == {"id"}
    if has_only_id and not body.get("type"):
        body = body | {"type": "item_reference"}
    part, _ = read_block(body)
    message = Message("assistant", [part], ONLY[RESPONSES])
    if body.get("type") in (None, "message"):
        message.role = "other"
        message.problem = "lacks the key 'role'"
    elif part.kind == "result":
        message.role = "tool"
    elif part.kind == "server" and part.name in INSTRUCTION_ITEMS:
        message.role = "system"
    return message


def _apis_by_fields(body: Block) -> frozenset[Api]:
    """Return the APIs that accept a message with these fields, whatever its blocks are."""
    extra_fields = body.keys() - {"role", "content"}
    if extra_fields & {"type", "status", "phase"}:
        return ONLY[RESPONSES]
    if extra_fields:
        return ONLY[CHAT]
    if body.get("role") == "developer" or not body.get("content"):
        return EVERY_API - {ANTHROPIC}
    return EVERY_API


def _add_blocks(message: Message, body: Block, blocks: list[Any]) -> None:
    """Add a part for each block, and narrow the message's APIs to those that accept them all."""
    is_plain_text = isinstance(body.get("content"), str)
    for block in blocks:
        part, apis = read_block(block)
        message.parts.append(part)
        if is_plain_text:
            continue
        if not isinstance(block, dict) or "type" not in block:
            message.problem = _NOT_A_MESSAGE
        elif "cache_control" in block and CHAT not in apis:
            apis = ONLY[ANTHROPIC]
        message.apis &= apis


def _add_whole_result(message: Message, body: Block, blocks: list[Any]) -> None:
    """Add the one part of a Chat tool message, where the message itself is the result."""
    result = read_result(body, blocks)
    if blocks and isinstance(blocks[-1], dict):
        result.source = blocks[-1]  # A cache marker would be there.
        for block in blocks:
            _, apis = read_block(block)
            message.apis &= apis
    message.parts.append(result)


def _add_calls(message: Message, calls: Any) -> None:
    # Frameworks list a call twice when they keep the provider's own block too.
    known = {part.call_id for part in message.parts if part.call_id}
    for call in calls:
        nested = first(call, "function", "custom") or {}
        part = read_call({**call, **nested})
        if part.call_id not in known:
            message.parts.append(part)


def _missing_field(message: Message) -> str | None:
    """Return the problem, if some part lacks a field that every API requires."""
    for part in message.parts:
        if part.kind in ("call", "result") and not part.call_id:
            return f"has a tool {part.kind} with no id"
        if part.kind == "text" and part.source and not part.name:
            text = first(part.source, "text", "refusal")
            if not isinstance(text, str):
                return "has a text block whose text is not a string"
    return None
