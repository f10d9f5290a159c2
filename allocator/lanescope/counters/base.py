"""What every counter does, given a way to count plain text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from lanescope.content.wire import Json, to_text
from lanescope.errors import LanescopeError
from lanescope.prompts.messages import read_message, read_tool
from lanescope.prompts.parts import Api, Message, Part, Tool
from lanescope.vocabulary import Method

# Tokens for one media part: a number for each modality, or a function of the modality and the part.
MediaRule = Mapping[str, int] | Callable[[str, Json], int | None]

# Settings that the model reads as input.
_SCHEMA_KEYS = ("response_format", "text", "output_config", "output_format")


class Counter(ABC):
    """To add a counter, set `method` and `release` and write `count_text`."""

    method: Method = "local_tokenizer"
    release: str
    media: MediaRule | None = None
    message_framing = 4
    request_framing = 3
    additive = True  # A request counts as the sum of its parts, so preflight need not count those again.

    @abstractmethod
    def count_text(self, text: str) -> int:
        """Return the tokens in `text`. Special tokens count as ordinary text."""

    def count_message(self, message: Message) -> int:
        """Return the tokens of a message's framing and text. Its media is counted separately."""
        tokens = self.message_framing
        for part in message.flat():
            if part.kind == "call":
                tokens += self.count_call(part)
            elif part.kind == "result":
                tokens += self.count_result(part)
            elif part.text:
                tokens += self.count_text(part.text)
        return tokens

    def count_call(self, call: Part) -> int:
        return self.count_text(call.name) + self.count_text(call.text) + self.message_framing

    def count_result(self, result: Part) -> int:
        return self.message_framing

    def count_tool(self, tool: Tool, body: Json) -> int:
        return self.count_text(to_text(body.get("function", body)))

    def count_media(self, part: Part, name: str) -> int:
        rule = self.media or {}
        tokens = rule(part.modality, part.source) if callable(rule) else rule.get(part.modality)
        if type(tokens) is not int or tokens < 1:
            raise LanescopeError(
                "uncounted_media",
                f"{name} holds {part.modality} content with no count. Pass fit(media_tokens={{index: tokens}}), "
                f"or give the counter a rule, such as media={{{part.modality!r}: 1600}}.",
            )
        return tokens

    def size_media(self, part: Part, name: str) -> tuple[int, bool]:
        """Return a media part's tokens, and whether that is its real size rather than an upper bound."""
        return self.count_media(part, name), True

    def count_request(self, request: Json, api: Api, media_tokens: int) -> int:
        """Return the tokens of a whole rendered request, given that its media takes `media_tokens`."""
        messages, tools = read_request(request)
        tokens = self.request_framing + media_tokens + sum(map(self.count_message, messages))
        tokens += sum(self.count_tool(tool, body) for tool, body in tools)
        for key in _SCHEMA_KEYS:
            if request.get(key):
                tokens += self.count_text(to_text(request[key]))
        return tokens


def read_request(request: Json) -> tuple[list[Message], list[tuple[Tool, Json]]]:
    """Return the messages and tools that the model reads in a request. Each tool comes with its JSON."""
    bodies: Any = request.get("messages", request.get("input", []))
    if isinstance(bodies, str):
        bodies = [{"role": "user", "content": bodies}]
    if system := request.get("system") or request.get("instructions"):
        bodies = [{"role": "system", "content": system}, *bodies]
    tools = [(read_tool(body, "a tool"), body) for body in request.get("tools") or ()]
    tools = [(tool, body) for tool, body in tools if not tool.deferred]
    messages = [read_message(body, "a message") for body in bodies]
    # Before the last restart, the provider reads only the instructions.
    restart = max((index for index, message in enumerate(messages) if message.restarts), default=0)
    instructions = [message for message in messages[:restart] if message.role == "system"]
    return instructions + messages[restart:], tools


def unavailable(what: str, error: Exception, remedy: str) -> LanescopeError:
    return LanescopeError(
        "counter_unavailable", f"{what}: {type(error).__name__}: {str(error)[:300]}. {remedy}"
    )
