"""A provider's own count endpoint, reached through the application's client."""

import inspect
from functools import cached_property
from typing import Any

from lanescope.content.wire import Json
from lanescope.counters.base import Counter, MediaRule, read_request, unavailable
from lanescope.errors import LanescopeError
from lanescope.prompts.parts import ANTHROPIC, RESPONSES, Api, Message, Tool
from lanescope.providers.writers import WRITERS

_COUNTED_KEYS = {
    ANTHROPIC: ("system", "messages", "tools", "tool_choice", "thinking", "output_config"),
    RESPONSES: ("instructions", "input", "tools", "tool_choice", "reasoning", "text"),
}
_PROBE_TOOL = Tool("x", "x", {"type": "object", "properties": {}}, None, None)


class ProviderCounter(Counter):
    """Takes a synchronous `anthropic.Anthropic` or `openai.OpenAI` client.

    Each new message or tool costs one request to the endpoint, and each preflight one more.
    """

    additive = False
    method = "provider_count"

    def __init__(self, client: Any, model: str, *, media: MediaRule | None = None) -> None:
        self._api: Api = RESPONSES if hasattr(client, "responses") else ANTHROPIC
        try:
            self._endpoint = (
                client.responses.input_tokens.count
                if self._api == RESPONSES
                else client.messages.count_tokens
            )
        except AttributeError as error:
            raise unavailable(
                "the client has no count endpoint", error, "Pass an OpenAI or Anthropic client."
            ) from None
        if inspect.iscoroutinefunction(inspect.unwrap(self._endpoint)):
            raise LanescopeError(
                "counter_unavailable", "ProviderCounter needs a synchronous client. Pass one."
            )
        self._model = model
        self.release = f"{self._api}-count-1/{model}"
        self.media = media

    def _ask(self, request: Json) -> int:
        try:
            return int(self._endpoint(model=self._model, **request).input_tokens)
        except Exception as error:
            raise unavailable(
                "the provider's count endpoint failed", error, "Retry, or count locally."
            ) from error

    def _ask_about(self, *texts: str, tools: list[Json] | None = None) -> int:
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        return self._ask(
            {
                "input" if self._api == RESPONSES else "messages": messages,
                **({"tools": tools} if tools else {}),
            }
        )

    @cached_property
    def _empty(self) -> int:
        return self._ask_about("x") - 1

    @cached_property
    def _framing(self) -> int:
        return -(-(self._ask_about("x", "x", "x") - self._empty - 3) // 2)

    @cached_property
    def _with_one_tool(self) -> int:
        return self._ask_about("x", tools=[WRITERS[self._api].write_tool(_PROBE_TOOL)])

    def count_text(self, text: str) -> int:
        return max(1, self._ask_about(text) - self._empty) if text.strip() else len(text)

    def count_message(self, message: Message) -> int:
        # The endpoints refuse a call or a result that comes alone, so those are counted as their text.
        pieces = [piece for part in message.flat() for piece in (part.name, part.call_id, part.text) if piece]
        return self._framing + self.count_text("\n".join(pieces))

    def count_tool(self, tool: Tool, body: Json) -> int:
        write = WRITERS[self._api].write_tool
        native = body if tool.api in (self._api, None) else write(tool)
        return max(0, self._ask_about("x", tools=[write(_PROBE_TOOL), native]) - self._with_one_tool)

    def count_request(self, request: Json, api: Api, media_tokens: int) -> int:
        if api == self._api:
            return self._ask({key: request[key] for key in _COUNTED_KEYS[api] if key in request})
        # Chat Completions has no count endpoint, so its request is asked about in the client's own API.
        writer = WRITERS[self._api]
        messages, tools = read_request(request)
        leading = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
        bodies = [
            [body for m in part for body in writer.write_message(m)]
            for part in (messages[:leading], messages[leading:])
        ]
        translated = writer.assemble(None, bodies[0], bodies[1])
        if tools:
            translated["tools"] = [writer.write_tool(tool) for tool, _ in tools]
        return self._ask(translated)
