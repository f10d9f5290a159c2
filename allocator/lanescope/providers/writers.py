"""Maps each API to the module that writes its requests."""

import re
from typing import Any, Protocol

from lanescope.content.wire import Json
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api, Message, Tool
from lanescope.providers import anthropic_messages, openai_chat, openai_responses


class RequestWriter(Protocol):
    """What each API's module provides."""

    OUTPUT_CAP: str  # The request key that limits output tokens.
    CALL_ID: re.Pattern[str]  # The tool call ids that the API accepts.

    def write_message(self, message: Message) -> list[Json]:
        """Return the API's messages for one neutral message, which may become none or several."""

    def write_tool(self, tool: Tool) -> Json:
        """Return the API's definition of the tool."""

    def assemble(self, system: Any, preamble: list[Json], messages: list[Json]) -> Json:
        """Return a request that holds the system prompt and the messages, arranged as the API requires."""


WRITERS: dict[Api, RequestWriter] = {
    CHAT: openai_chat,
    RESPONSES: openai_responses,
    ANTHROPIC: anthropic_messages,
}
