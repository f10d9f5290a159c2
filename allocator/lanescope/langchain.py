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
from lanescope.providers.breakpoints import MAX_BREAKPOINTS_PER_REQUEST
from lanescope.providers.settings import THINKING_BETA, requested_output_cap
from lanescope.providers.usage import Usage
from lanescope.request.call import Call
from lanescope.request.context import sent_content
from lanescope.selection.policy import Policy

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
        """Return the fitted request, and the Call that records it."""
        model_params = request.model._get_ls_params()
        settings = dict(request.model_settings)
        provider = model_params.get("ls_provider", "unknown")
        model = model_params.get("ls_model_name", "unknown")
        output_cap = requested_output_cap(settings) or getattr(request.model, "max_tokens", None)
        # One LangChain message can become several chat messages. `originals[i]` is the source of `bodies[i]`.
        bodies = []
        originals: list[BaseMessage] = []
        for message in request.messages:
            for body in _as_chat(message):
                bodies.append(body)
                originals.append(message)
        context = self._budgeter.fit(
            bodies,
            system=request.system_message.text if request.system_message else None,
            tools=[convert_to_openai_tool(tool) for tool in request.tools],
            evidence=self._evidence(request) if self._evidence else None,
            conversation=get_config().get("configurable", {}).get("thread_id"),
            model=model_params.get("ls_model_name"),
            max_output_tokens=output_cap,
        )
        is_claude = provider == "anthropic"
        # Rendering runs the preflight. The original objects are sent, so that nothing is lost in translation.
        thinking = _thinking_settings(request)
        rendered = context.anthropic_messages(**thinking) if is_claude else context.openai_chat()
        selected = sent_content(context)
        messages, breakpoints = _messages(selected, originals)
        changes: dict[str, Any] = {
            "messages": messages,
            "tools": [request.tools[piece.index or 0] for piece in selected.sections.get("tools", ())],
            "model_settings": settings,
        }
        if not selected.as_given:
            takes_cap = not output_cap and "max_tokens" in type(request.model).model_fields
            if takes_cap and context.policy.output_cap:
                settings["max_tokens"] = context.policy.output_cap
            if "block_binding" in rendered.get("thinking", ()):
                betas = settings.get("betas") or getattr(request.model, "betas", None) or []
                unique_betas = list(dict.fromkeys([*betas, THINKING_BETA]))
                overrides = {"thinking": rendered["thinking"], "betas": unique_betas}
                settings.update(overrides)
                # The model's own settings would otherwise win over the request's.
                changes["model"] = request.model.model_copy(update=overrides)
            if is_claude and not _has_markers(request):
                marker = _cache_marker(context.policy)
                # One breakpoint is left for the system message.
                for index in breakpoints[: MAX_BREAKPOINTS_PER_REQUEST - 1]:
                    messages[index] = _marked(messages[index], marker)
                if request.system_message:
                    changes["system_message"] = _marked(request.system_message, marker)
        return request.override(**changes), context.call(provider=provider, model=model)


def _messages(selected: Selected, originals: list[BaseMessage]) -> tuple[list[BaseMessage], list[int]]:
    """Return the messages to send, and the indexes of those that deserve a cache breakpoint, best first."""
    messages: list[BaseMessage] = []
    breakpoints = []
    last_original = None
    for section in ("preamble", "history", "notes", "current"):
        pieces = selected.sections.get(section, [])
        if section == "notes" and pieces:
            if messages:
                breakpoints.append(len(messages) - 1)
            messages.append(HumanMessage("".join(piece.body for piece in pieces)))
            continue
        for piece in pieces:
            if piece.index is None:  # It stands in for a cut.
                messages.append(HumanMessage(piece.body["content"]))
            elif originals[piece.index] is not last_original:
                last_original = originals[piece.index]
                messages.append(_edited(last_original, piece))
            if any(piece is settled for settled in selected.settled):
                breakpoints.append(len(messages) - 1)
    if messages:
        breakpoints.insert(0, len(messages) - 1)
    return messages, list(dict.fromkeys(breakpoints))


def _edited(message: BaseMessage, piece: Piece) -> BaseMessage:
    """Return `message` in the smaller form that was selected for it, if there is one."""
    if piece.edit is None:
        return message
    if not (isinstance(message, AIMessage) and isinstance(piece.edit, Cleared)):
        return message.model_copy(update={"content": piece.body["content"]})
    cleared = dict(piece.edit.calls)
    calls = [{**call, "args": {}} if call["id"] in cleared else call for call in message.tool_calls]
    return message.model_copy(update={"tool_calls": calls})


def _thinking_settings(request: ModelRequest[Any]) -> dict[str, Any]:
    """Return the request's thinking setting. Signed blocks in the history imply that thinking is on."""
    configured = request.model_settings.get("thinking") or getattr(request.model, "thinking", None)
    if configured:
        return {"thinking": configured}
    if any("signature" in block for message in request.messages for block in _blocks(message)):
        return {"thinking": {"type": "adaptive"}}
    return {}


def _cache_marker(policy: Policy) -> dict[str, str]:
    if policy.cache_lifetime == "1h":
        return {"type": "ephemeral", "ttl": "1h"}
    return {"type": "ephemeral"}


def _blocks(message: BaseMessage | None) -> list[dict[str, Any]]:
    return [block for block in message.content if isinstance(block, dict)] if message else []


def _has_markers(request: ModelRequest[Any]) -> bool:
    """Return whether the application sets cache breakpoints itself."""
    blocks = (block for message in (request.system_message, *request.messages) for block in _blocks(message))
    return "cache_control" in request.model_settings or any("cache_control" in block for block in blocks)


def _marked(message: BaseMessage, marker: dict[str, str]) -> BaseMessage:
    """Return `message` with a cache marker on its last block that can carry one."""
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
    """Reduce an answer to its text, reasoning and tool calls, since its blocks differ by provider."""
    if not isinstance(message, AIMessage) or isinstance(message.content, str):
        return message
    texts = [str(block.get("text") or block.get("reasoning") or "") for block in message.content_blocks]
    return AIMessage("".join(texts), tool_calls=message.tool_calls)


def _record(call: Call, response: ModelResponse[Any]) -> ModelResponse[Any]:
    """Pass the response's usage to `call`, and return the response."""
    for message in response.result:
        if not isinstance(message, AIMessage):
            continue
        usage = message.usage_metadata
        if not usage or not usage["input_tokens"]:
            continue
        details = usage.get("input_token_details", {})
        written_5m = cast(int, details.get("ephemeral_5m_input_tokens") or 0)
        written_1h = cast(int, details.get("ephemeral_1h_input_tokens") or 0)
        metadata = message.response_metadata
        stop_reason = metadata.get("finish_reason", metadata.get("stop_reason"))
        call.record(
            Usage(
                input_tokens=usage["input_tokens"],
                output_tokens=usage["output_tokens"],
                cache_read_tokens=details.get("cache_read") or 0,
                cache_write_tokens=max(details.get("cache_creation") or 0, written_1h + written_5m),
                cache_write_1h_tokens=written_1h or None,
                model=metadata.get("model_name"),
                reasoning_tokens=usage.get("output_token_details", {}).get("reasoning"),
                output_truncated=stop_reason in ("length", "max_tokens"),
            )
        )
    return response
