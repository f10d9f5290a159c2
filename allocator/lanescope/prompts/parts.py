"""Defines the provider-neutral form of messages and tools, from which counting, rendering and itemizing work."""

from typing import Any, Literal

from msgspec import Struct

from lanescope.vocabulary import Modality

Api = Literal["openai_chat", "openai_responses", "anthropic_messages"]
CHAT: Api = "openai_chat"
RESPONSES: Api = "openai_responses"
ANTHROPIC: Api = "anthropic_messages"

Role = Literal["system", "user", "assistant", "tool", "other"]

# After one of these, the model has a tool that the request's own list does not give it.
_DECLARATIONS = {
    "additional_tools",
    "mcp_list_tools",
    "mcp_tool_listing",
    "tool_addition",
    "tool_reference",
    "tool_removal",
    "tool_search_output",
    "tool_search_tool_result",
}


class Part(Struct, gc=False):
    """One block of a message. A `server` part is one that only the provider understands, and its text is its JSON."""

    kind: Literal["text", "media", "call", "result", "thinking", "server"]
    text: str = ""  # For a call, its arguments.
    name: str = ""  # The tool's name, or a server part's type.
    call_id: str = ""  # Server parts that share one are a call and its answer.
    modality: Modality = "text"
    source: Any = None  # The block as it was given.
    parts: list["Part"] = []  # A result's content.
    arguments: Any = None  # A call's arguments, as they were given.
    signature: str = ""  # Anthropic's signature on a thinking block, which holds the hidden reasoning.
    encrypted: str = ""  # OpenAI's hidden reasoning.
    portable: bool = True  # Another API has a form for it.
    acts_as: "Part | None" = None  # The call or result that a server part amounts to.


class Message(Struct, gc=False):
    """One message, read into parts."""

    role: Role
    parts: list[Part]
    apis: frozenset[Api]  # The APIs that take it as it is.
    problem: str | None = None  # Why none of the three APIs would take it.

    @property
    def compacts(self) -> bool:
        """Whether it holds a provider's compaction summary."""
        return any(part.kind == "server" and part.name == "compaction" for part in self.parts)

    @property
    def restarts(self) -> bool:
        """Whether it is an Anthropic compaction, which makes the provider ignore all that comes before it."""
        return self.compacts and ANTHROPIC in self.apis

    @property
    def declares_tools(self) -> bool:
        """Whether it changes which tools the model has."""
        return any(part.kind == "server" and part.name in _DECLARATIONS for part in self.flat())

    def flat(self) -> list[Part]:
        """Return every part, with each result's content directly after it."""
        flattened = []
        for part in self.parts:
            flattened.append(part)
            flattened += part.parts
        return flattened


class Tool(Struct):
    """One tool definition."""

    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None
    api: Api | None  # None for a provider's built-in tool.
    deferred: bool = False  # It is not in the prompt until a search finds it.
