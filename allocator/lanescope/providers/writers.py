"""The module that writes each API's requests."""

import re
from typing import Any, Protocol

from lanescope.content.wire import Json
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api, Message, Tool
from lanescope.providers import anthropic_messages, openai_chat, openai_responses


class RequestWriter(Protocol):
    OUTPUT_CAP: str
    CALL_ID: re.Pattern[str]

    def write_message(self, message: Message) -> list[Json]: ...
    def write_tool(self, tool: Tool) -> Json: ...
    def assemble(self, system: Any, preamble: list[Json], messages: list[Json]) -> Json: ...


WRITERS: dict[Api, RequestWriter] = {
    CHAT: openai_chat,
    RESPONSES: openai_responses,
    ANTHROPIC: anthropic_messages,
}
