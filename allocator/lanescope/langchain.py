"""Fits a LangChain agent's messages before each model call. Needs the `langchain` extra."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_openai_messages
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config

from lanescope.budgeter import Budgeter
from lanescope.call import Call
from lanescope.providers.usage import Usage

__all__ = ["LanescopeMiddleware"]


class LanescopeMiddleware(AgentMiddleware[Any, Any]):
    """Pass it to `create_agent(middleware=[...])`. The agent's state keeps its whole history.

    `evidence` is given each request and returns chunks for it. The thread id names the conversation.
    """

    def __init__(
        self, budgeter: Budgeter, *, evidence: Callable[[ModelRequest[Any]], Sequence[Any]] | None = None
    ) -> None:
        self._budgeter, self._evidence = budgeter, evidence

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
        bodies, owners = [], []
        for message in request.messages:
            for body in convert_to_openai_messages([_countable(message)]):
                bodies.append(body)
                owners.append(message)
        context = self._budgeter.fit(
            bodies,
            system=request.system_message.text if request.system_message else None,
            tools=[convert_to_openai_tool(tool) for tool in request.tools],
            evidence=self._evidence(request) if self._evidence else None,
            conversation=get_config().get("configurable", {}).get("thread_id"),
        )
        context.openai_chat()  # Rendering runs the preflight.
        assert context._offer
        chosen = context._offer.resolve(context.manifest).sections
        decisions = context.manifest.decisions
        tools = [tool for tool, fate in zip(request.tools, decisions, strict=False) if fate.reason is None]

        # The original objects go on, so that nothing particular to a provider is lost in translation.
        messages: list[BaseMessage] = []
        turns = (d for d in decisions if d.reason is None and d.lane in ("instructions", "conversation"))
        for section, sent in chosen.items():
            if section == "notes":
                messages.append(HumanMessage("".join(sent)))
            for body in sent if section not in ("notes", "tools") else ():
                decision = next(turns)
                if section == "system":
                    continue
                owner = owners[int(decision.id.partition(":")[2] or 0)]
                if decision.form:
                    messages.append(owner.model_copy(update={"content": body["content"]}))
                elif not messages or messages[-1] is not owner:
                    messages.append(owner)

        described = request.model._get_ls_params()
        settings = dict(request.model_settings)
        if "max_tokens" in type(request.model).model_fields and context.policy.output_cap:
            settings["max_tokens"] = context.policy.output_cap
        call = context.call(
            provider=described.get("ls_provider", "unknown"), model=described.get("ls_model_name", "unknown")
        )
        return request.override(messages=messages, tools=tools, model_settings=settings), call  # type: ignore[arg-type]


def _countable(message: BaseMessage) -> BaseMessage:
    """An answer's blocks differ by provider. Its text, reasoning and tool calls are what take room."""
    if not isinstance(message, AIMessage) or isinstance(message.content, str):
        return message
    texts = [str(block.get("text") or block.get("reasoning") or "") for block in message.content_blocks]
    return AIMessage("".join(texts), tool_calls=message.tool_calls)


def _record(call: Call, response: ModelResponse[Any]) -> ModelResponse[Any]:
    for message in response.result:
        if isinstance(message, AIMessage) and (usage := message.usage_metadata) and usage["input_tokens"]:
            cached, metadata = usage.get("input_token_details", {}), message.response_metadata
            call.record(
                Usage(
                    input_tokens=usage["input_tokens"],
                    output_tokens=usage["output_tokens"],
                    cache_read_tokens=cached.get("cache_read") or 0,
                    cache_write_tokens=cached.get("cache_creation") or 0,
                    reasoning_tokens=usage.get("output_token_details", {}).get("reasoning"),
                    output_truncated=metadata.get("finish_reason", metadata.get("stop_reason"))
                    in ("length", "max_tokens"),
                )
            )
    return response
