"""A provider's own count endpoint, reached through the application's client."""

import inspect
import math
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
    """Counts with the provider's endpoint, through a synchronous `anthropic.Anthropic` or `openai.OpenAI` client.

    Each new message or tool costs one request to the endpoint, and each preflight one more.
    """

    additive = False
    method = "provider_count"

    def __init__(self, client: Any, model: str, *, media: MediaRule | None = None) -> None:
        self._api: Api = RESPONSES if hasattr(client, "responses") else ANTHROPIC
        try:
            if self._api == RESPONSES:
                self._endpoint = client.responses.input_tokens.count
            else:
                self._endpoint = client.messages.count_tokens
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

    def _count_remotely(self, request: Json) -> int:
        try:
            return int(self._endpoint(model=self._model, **request).input_tokens)
        except Exception as error:
            raise unavailable(
                "the provider's count endpoint failed", error, "Retry, or count locally."
            ) from error

    def _count_chat(self, *texts: str, tools: list[Json] | None = None) -> int:
        """Count a request in which the user and the assistant take turns to say `texts`."""
        messages = []
        for index, text in enumerate(texts):
            role = "user" if index % 2 == 0 else "assistant"
            messages.append({"role": role, "content": text})
        messages_key = "input" if self._api == RESPONSES else "messages"
        request = {messages_key: messages}
        if tools:
            request["tools"] = tools
        return self._count_remotely(request)

    @cached_property
    def _request_overhead(self) -> int:
        """The tokens of a request with one empty message. The probe "x" is one token."""
        return self._count_chat("x") - 1

    @cached_property
    def _message_overhead(self) -> int:
        """The tokens that each further message adds, besides its text."""
        framing_of_two = self._count_chat("x", "x", "x") - self._request_overhead - 3
        return math.ceil(framing_of_two / 2)

    @cached_property
    def _tokens_with_probe_tool(self) -> int:
        return self._count_chat("x", tools=[WRITERS[self._api].write_tool(_PROBE_TOOL)])

    def count_text(self, text: str) -> int:
        if not text.strip():
            return len(text)
        return max(1, self._count_chat(text) - self._request_overhead)

    def count_message(self, message: Message) -> int:
        # The endpoints refuse a call or a result that comes alone, so those are counted as their text.
        pieces = [piece for part in message.flat() for piece in (part.name, part.call_id, part.text) if piece]
        return self._message_overhead + self.count_text("\n".join(pieces))

    def count_tool(self, tool: Tool, body: Json) -> int:
        write = WRITERS[self._api].write_tool
        native = body if tool.api in (self._api, None) else write(tool)
        return max(
            0, self._count_chat("x", tools=[write(_PROBE_TOOL), native]) - self._tokens_with_probe_tool
        )

    def count_request(self, request: Json, api: Api, media_tokens: int) -> int:
        if api == self._api:
            return self._count_remotely({key: request[key] for key in _COUNTED_KEYS[api] if key in request})
        # Chat Completions has no count endpoint, so its request is asked about in the client's own API.
        writer = WRITERS[self._api]
        messages, tools = read_request(request)
        history_start = next(
            (index for index, message in enumerate(messages) if message.role != "system"), len(messages)
        )
        preamble = [body for message in messages[:history_start] for body in writer.write_message(message)]
        history = [body for message in messages[history_start:] for body in writer.write_message(message)]
        translated = writer.assemble(None, preamble, history)
        if tools:
            translated["tools"] = [writer.write_tool(tool) for tool, _ in tools]
        return self._count_remotely(translated)
