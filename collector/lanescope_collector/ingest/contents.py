"""Finds the request in a span that carries its messages. The text is digested there and then, and goes no further."""

import json
from typing import Any

from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Prompt
from lanescope.prompts.requests import read_request
from lanescope_collector.ingest.spans import Attributes, Span

Json = dict[str, Any]
_HIDDEN = "__REDACTED__"


class Cut(Exception):
    """The content is there, but a limit on attributes cut it short."""


def read_prompt(span: Span, digester: Digester) -> Prompt | None:
    """None if the span carries no messages. Raises Cut."""
    attributes = span.attributes
    try:
        if whole := _provider_request(attributes):
            return read_request(whole, digester, exact="model" in whole)
        request = _otel(attributes) or _vercel(attributes) or _flattened(span)
    except (AttributeError, KeyError, TypeError, IndexError):
        return None
    if (
        request is None
        and str(attributes.get("input.value", "")).startswith('{"')
        and not parsed(attributes["input.value"])
    ):
        raise Cut
    return read_request(request, digester, exact=False) if request else None


def parsed(value: Any) -> Any:
    """An attribute that holds JSON, as text or as a structure. None if it does not."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _whole(attributes: Attributes, key: str) -> Any:
    value = attributes.get(key)
    if (found := parsed(value)) is None and isinstance(value, str) and value.startswith(("[", "{")):
        raise Cut
    return value if found is None else found


def _otel(attributes: Attributes) -> Json | None:
    if not isinstance(messages := _whole(attributes, "gen_ai.input.messages"), list):
        return None
    tools = _whole(attributes, "gen_ai.tool.definitions")
    return {
        "tools": tools or (parsed(attributes.get("model_request_parameters")) or {}).get("function_tools"),
        "system": _whole(attributes, "gen_ai.system_instructions"),
        "messages": messages,
    }


def _vercel(attributes: Attributes) -> Json | None:
    if not isinstance(messages := _whole(attributes, "ai.prompt.messages"), list):
        return None
    tools = parsed(attributes.get("ai.prompt.tools")) or ()
    return {"tools": [parsed(tool) or tool for tool in tools], "messages": messages}


def _provider_request(attributes: Attributes) -> Json | None:
    """OpenInference's `input.value`: the request as it was sent, or LangChain's messages."""
    if "openinference.span.kind" not in attributes or not isinstance(
        body := parsed(attributes.get("input.value")), dict
    ):
        return None
    messages = body.get("messages", body.get("input") if "model" in body else None)
    if not messages:
        return None
    if isinstance(messages[0], list):
        settings = parsed(attributes.get("llm.invocation_parameters")) or {}
        # LangChain builds the request later, so its breakpoints may not be here.
        settings = {key: value for key, value in settings.items() if key not in ("model", "system", "input")}
        body = settings | {
            "messages": [each.get("kwargs") or each.get("data") or each for each in messages[0]]
        }
    return {"tools": _openinference_tools(attributes)} | body | (body.get("extra_body") or {})


def _openinference_tools(attributes: Attributes) -> list[Any]:
    return [parsed(each["tool"]["json_schema"]) for each in _unflattened(attributes, "llm.tools.")]


def _flattened(span: Span) -> Json | None:
    """A key for each field of each message, as OpenInference and older OpenLLMetry have them."""
    attributes = span.attributes
    if messages := [each["message"] for each in _unflattened(attributes, "llm.input_messages.")]:
        tools = _openinference_tools(attributes)
    elif messages := _unflattened(attributes, "gen_ai.prompt."):
        tools = _unflattened(attributes, "llm.request.functions.")
    else:
        return None
    if span.dropped_attributes:
        raise Cut
    for message in messages:
        if message.get("content") == _HIDDEN:
            return None
        if "contents" in message:
            message["content"] = [
                each.get("message_content") or each for each in _ordered(message["contents"])
            ]
            message["content"] = [each for each in message["content"] if each.get("type") != "tool_use"]
        elif str(message.get("content")).startswith('[{"'):
            message["content"] = parsed(message["content"]) or message["content"]
        message["tool_calls"] = [
            each.get("tool_call", each) for each in _ordered(message.get("tool_calls", {}))
        ]
        message.setdefault("role", "user")
    return {"tools": tools, "messages": messages}


def _unflattened(attributes: Attributes, prefix: str) -> list[Any]:
    tree: Json = {}
    for key, value in attributes.items():
        if isinstance(key, str) and key.startswith(prefix):
            *path, last = key.removeprefix(prefix).split(".", 8)
            branch = tree
            for name in path:
                branch = branch.setdefault(name, {})
            branch[last] = value
    return _ordered(tree)


def _ordered(numbered: Json) -> list[Any]:
    return [numbered[key] for key in sorted(filter(str.isdecimal, numbered), key=lambda key: (len(key), key))]
