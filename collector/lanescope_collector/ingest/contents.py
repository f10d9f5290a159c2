"""Finds the request in a span that carries its messages. The text is digested there and then, and goes no further."""

import json
from typing import Any

from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Prompt
from lanescope.prompts.requests import read_request
from lanescope_collector.ingest.spans import DETAILS_EVENT, ROLE_BY_EVENT, Attributes, Span

Json = dict[str, Any]
_MAX_KEY_DEPTH = 8
_REDACTED = "__REDACTED__"


class ContentCut(Exception):
    """The content is there, but a limit on attributes cut it short."""


def read_prompt(span: Span, digester: Digester) -> Prompt | None:
    """Return the span's prompt, or None if it carries no messages. Raise ContentCut if they were cut short."""
    attributes = span.attributes
    try:
        if body := _provider_request(attributes):
            return read_request(body, digester, markers_intact="model" in body)
        request = (
            _otel_request(attributes)
            or _vercel_request(attributes)
            or _flattened_request(span)
            or _event_request(span)
        )
    except (AttributeError, KeyError, TypeError, IndexError):
        return None
    if request:
        return read_request(request, digester, markers_intact=False)
    input_value = attributes.get("input.value", "")
    if str(input_value).startswith('{"') and not parsed(input_value):
        raise ContentCut
    return None


def parsed(value: Any) -> Any:
    """Return the JSON in an attribute, which may be text or a structure, or None if the text is not JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _uncut_json(attributes: Attributes, key: str) -> Any:
    """Return an attribute's JSON, or its plain text. Raise ContentCut if it starts as JSON but does not parse."""
    value = attributes.get(key)
    decoded = parsed(value)
    if decoded is not None:
        return decoded
    if isinstance(value, str) and value.startswith(("[", "{")):
        raise ContentCut
    return value


def _otel_request(attributes: Attributes) -> Json | None:
    messages = _uncut_json(attributes, "gen_ai.input.messages")
    if not isinstance(messages, list):
        return None
    tools = _uncut_json(attributes, "gen_ai.tool.definitions")
    if not tools:
        # Pydantic AI lists its tools here instead.
        parameters = parsed(attributes.get("model_request_parameters")) or {}
        tools = parameters.get("function_tools")
    return {
        "tools": tools,
        "system": _uncut_json(attributes, "gen_ai.system_instructions"),
        "messages": messages,
    }


def _event_request(span: Span) -> Json | None:
    """Rebuild a request from span events: one with all of its details, or one for each message."""
    messages = []
    for event in span.events:
        if event.name == DETAILS_EVENT and (request := _otel_request(event.attributes)):
            return request
        if role := ROLE_BY_EVENT.get(event.name):
            messages.append(_event_message(role, event.attributes))
    return {"messages": messages} if messages else None


def _event_message(role: str, fields: Attributes) -> Json:
    # Some instrumentations put the event's whole body in one attribute.
    body = parsed(fields.get("gen_ai.event.content"))
    if isinstance(body, dict):
        fields = body
    blocks = parsed(fields.get("content"))
    has_blocks = isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks)
    message = {"role": role, "content": blocks if has_blocks else fields.get("content")}
    if tool_calls := parsed(fields.get("tool_calls")):
        message["tool_calls"] = tool_calls
    if role == "tool" and fields.get("id"):
        message["tool_call_id"] = fields["id"]
    elif role == "tool":
        # Its blocks are results that name their own calls, as in a user's message to Bedrock.
        message["role"] = "user"
    return message


def _vercel_request(attributes: Attributes) -> Json | None:
    messages = _uncut_json(attributes, "ai.prompt.messages")
    if not isinstance(messages, list):
        return None
    tools = parsed(attributes.get("ai.prompt.tools")) or ()
    return {"tools": [parsed(tool) or tool for tool in tools], "messages": messages}


def _provider_request(attributes: Attributes) -> Json | None:
    """Return the request in OpenInference's `input.value`, which holds it as sent, or as LangChain's messages."""
    if "openinference.span.kind" not in attributes:
        return None
    body = parsed(attributes.get("input.value"))
    if not isinstance(body, dict):
        return None
    messages = body.get("messages")
    if "messages" not in body and "model" in body:
        messages = body.get("input")
    if not messages:
        return None
    if isinstance(messages[0], list):
        body = _langchain_request(attributes, messages[0])
    extra_body: Json = body.get("extra_body") or {}
    request: Json = {"tools": _openinference_tools(attributes)} | body
    return request | extra_body


def _langchain_request(attributes: Attributes, messages: list[Json]) -> Json:
    parameters = parsed(attributes.get("llm.invocation_parameters")) or {}
    # Without a model the request is not taken as exact. LangChain builds it later, so breakpoints may be missing.
    request = {key: value for key, value in parameters.items() if key not in ("model", "system", "input")}
    request["messages"] = [message.get("kwargs") or message.get("data") or message for message in messages]
    return request


def _openinference_tools(attributes: Attributes) -> list[Any]:
    return [parsed(entry["tool"]["json_schema"]) for entry in _unflattened(attributes, "llm.tools.")]


def _flattened_request(span: Span) -> Json | None:
    """Rebuild a request that has an attribute for each field, as in OpenInference and older OpenLLMetry."""
    attributes = span.attributes
    if messages := [entry["message"] for entry in _unflattened(attributes, "llm.input_messages.")]:
        tools = _openinference_tools(attributes)
    elif messages := _unflattened(attributes, "gen_ai.prompt."):
        tools = _unflattened(attributes, "llm.request.functions.")
    else:
        return None
    if span.dropped_attributes:
        raise ContentCut
    for message in messages:
        if message.get("content") == _REDACTED:
            return None
        _restore_message(message)
    return {"tools": tools, "messages": messages}


def _restore_message(message: Json) -> None:
    """Turn an unflattened message's numbered parts into the lists that a provider's request has, in place."""
    if "contents" in message:
        blocks = [part.get("message_content") or part for part in _in_numeric_order(message["contents"])]
        # Tool calls are also listed under `tool_calls`, and must not count twice.
        message["content"] = [block for block in blocks if block.get("type") != "tool_use"]
    elif str(message.get("content")).startswith('[{"'):
        message["content"] = parsed(message["content"]) or message["content"]
    tool_calls = _in_numeric_order(message.get("tool_calls", {}))
    message["tool_calls"] = [call.get("tool_call", call) for call in tool_calls]
    message.setdefault("role", "user")


def _unflattened(attributes: Attributes, prefix: str) -> list[Any]:
    """Rebuild the list of objects that was flattened into keys such as `PREFIX0.message.role`."""
    tree: Json = {}
    for key, value in attributes.items():
        if isinstance(key, str) and key.startswith(prefix):
            *path, last = key.removeprefix(prefix).split(".", _MAX_KEY_DEPTH)
            branch = tree
            for name in path:
                branch = branch.setdefault(name, {})
            branch[last] = value
    return _in_numeric_order(tree)


def _in_numeric_order(numbered: Json) -> list[Any]:
    keys = list(filter(str.isdecimal, numbered))
    # Sorting by length first gives numeric order without `int`, which refuses very long numbers.
    keys.sort(key=lambda key: (len(key), key))
    return [numbered[key] for key in keys]
