"""Fits a LangChain agent's messages before each model call. Needs the `langchain` extra."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_openai_messages
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config

from lanescope.budgeter import Budgeter
from lanescope.content.selected import Piece, Selected
from lanescope.content.shorten import Cleared
from lanescope.providers.breakpoints import MOST
from lanescope.providers.settings import THINKING_BETA, own_cap
from lanescope.providers.usage import Usage
from lanescope.request.call import Call
from lanescope.request.context import sent_content

__all__ = ["LanescopeMiddleware"]


class LanescopeMiddleware(AgentMiddleware[Any, Any]):
    """Pass it to `create_agent(middleware=[...])`. The agent's state keeps its whole history.

    `evidence` is given each request and returns chunks for it. The thread id names the conversation.
    """

    def __init__(
        self, budgeter: Budgeter, *, evidence: Callable[[ModelRequest[Any]], Sequence[Any]] | None = None
    ) -> None:
        self._budgeter = budgeter
        self._evidence = evidence

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        fitted, call = self._fit(request)
        with call:
            return _record(call, handler(fitted))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        fitted, call = self._fit(request)
        async with call:
            return _record(call, await handler(fitted))

    def _fit(self, request: ModelRequest[Any]) -> tuple[ModelRequest[Any], Call]:
        described = request.model._get_ls_params()
        settings = dict(request.model_settings)
        provider = described.get("ls_provider", "unknown")
        model = described.get("ls_model_name", "unknown")
        cap = own_cap(settings) or getattr(request.model, "max_tokens", None)
        pairs = [(body, each) for each in request.messages for body in _as_chat(each)]
        context = self._budgeter.fit(
            [body for body, _ in pairs],
            system=request.system_message.text if request.system_message else None,
            tools=[convert_to_openai_tool(tool) for tool in request.tools],
            evidence=self._evidence(request) if self._evidence else None,
            conversation=get_config().get("configurable", {}).get("thread_id"),
            model=described.get("ls_model_name"),
            max_output_tokens=cap,
        )
        is_claude = provider == "anthropic"
        # Rendering runs the preflight. The original objects go on, so that nothing is lost in translation.
        thinking = _thinking(request)
        rendered = context.anthropic_messages(**thinking) if is_claude else context.openai_chat()
        selected = sent_content(context)
        messages, ends = _messages(selected, [owner for _, owner in pairs])
        changes: dict[str, Any] = {
            "messages": messages,
            "tools": [request.tools[piece.index or 0] for piece in selected.sections.get("tools", ())],
            "model_settings": settings,
        }
        if not selected.as_given:
            if not cap and "max_tokens" in type(request.model).model_fields and context.policy.output_cap:
                settings["max_tokens"] = context.policy.output_cap
            if "block_binding" in rendered.get("thinking", ()):
                betas = settings.get("betas") or getattr(request.model, "betas", None) or []
                own = {
                    "thinking": rendered["thinking"],
                    "betas": list(dict.fromkeys([*betas, THINKING_BETA])),
                }
                settings |= own
                changes["model"] = request.model.model_copy(
                    update=own
                )  # Its own setting would win otherwise.
            if is_claude and not _has_markers(request):
                marker = {"type": "ephemeral"} | (
                    {"ttl": "1h"} if context.policy.cache_lifetime == "1h" else {}
                )
                for index in list(dict.fromkeys(ends))[: MOST - 1]:
                    messages[index] = _marked(messages[index], marker)
                changes["system_message"] = request.system_message and _marked(request.system_message, marker)
        return request.override(**changes), context.call(provider=provider, model=model)


def _messages(selected: Selected, owners: list[BaseMessage]) -> tuple[list[BaseMessage], list[int]]:
    """What to send, and the indexes after which the cache should keep it, the most useful first."""
    messages: list[BaseMessage] = []
    ends = []
    last = None
    for section in ("preamble", "history", "notes", "current"):
        pieces = selected.sections.get(section, [])
        if section == "notes" and pieces:
            ends += [len(messages) - 1] * bool(messages)
            messages.append(HumanMessage("".join(piece.body for piece in pieces)))
            continue
        for piece in pieces:
            if piece.index is None:  # It stands in for a cut.
                messages.append(HumanMessage(piece.body["content"]))
            elif (owner := owners[piece.index]) is not last:
                messages.append(_edited(last := owner, piece))
            ends += [len(messages) - 1] * any(piece is each for each in selected.settled)
    return messages, [len(messages) - 1, *ends] if messages else []


def _edited(message: BaseMessage, piece: Piece) -> BaseMessage:
    if piece.edit is None:
        return message
    if not (isinstance(message, AIMessage) and isinstance(piece.edit, Cleared)):
        return message.model_copy(update={"content": piece.body["content"]})
    cleared = dict(piece.edit.calls)
    calls = [{**call, "args": {}} if call["id"] in cleared else call for call in message.tool_calls]
    return message.model_copy(update={"tool_calls": calls})


def _thinking(request: ModelRequest[Any]) -> dict[str, Any]:
    own = request.model_settings.get("thinking") or getattr(request.model, "thinking", None)
    signed = any("signature" in block for message in request.messages for block in _blocks(message))
    return {"thinking": own or {"type": "adaptive"}} if own or signed else {}


def _blocks(message: BaseMessage | None) -> list[dict[str, Any]]:
    return [block for block in message.content if isinstance(block, dict)] if message else []


def _has_markers(request: ModelRequest[Any]) -> bool:
    blocks = (block for message in (request.system_message, *request.messages) for block in _blocks(message))
    return "cache_control" in request.model_settings or any("cache_control" in block for block in blocks)


def _marked(message: BaseMessage, marker: dict[str, str]) -> BaseMessage:
    content = [message.content] if isinstance(message.content, str) else message.content
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
    for index in reversed(range(len(blocks))):
        if blocks[index].get("text") or blocks[index].get("type") in ("image", "image_url", "document"):
            blocks[index] = {**blocks[index], "cache_control": marker}
            return message.model_copy(update={"content": blocks})
    return message


def _as_chat(message: BaseMessage) -> list[dict[str, Any]]:
    return list(convert_to_openai_messages([_countable(message)]))


def _countable(message: BaseMessage) -> BaseMessage:
    """An answer's blocks differ by provider. Its text, reasoning and tool calls are what take room."""
    if not isinstance(message, AIMessage) or isinstance(message.content, str):
        return message
    texts = [str(block.get("text") or block.get("reasoning") or "") for block in message.content_blocks]
    return AIMessage("".join(texts), tool_calls=message.tool_calls)


def _record(call: Call, response: ModelResponse[Any]) -> ModelResponse[Any]:
    for message in response.result:
        if isinstance(message, AIMessage) and (usage := message.usage_metadata) and usage["input_tokens"]:
            cached = usage.get("input_token_details", {})
            metadata = message.response_metadata
            brief, hourly = (
                cast(int, cached.get(f"ephemeral_{ttl}_input_tokens") or 0) for ttl in ("5m", "1h")
            )
            call.record(
                Usage(
                    input_tokens=usage["input_tokens"],
                    output_tokens=usage["output_tokens"],
                    cache_read_tokens=cached.get("cache_read") or 0,
                    cache_write_tokens=max(cached.get("cache_creation") or 0, hourly + brief),
                    cache_write_1h_tokens=hourly or None,
                    model=metadata.get("model_name"),
                    reasoning_tokens=usage.get("output_token_details", {}).get("reasoning"),
                    output_truncated=metadata.get("finish_reason", metadata.get("stop_reason"))
                    in ("length", "max_tokens"),
                )
            )
    return response
