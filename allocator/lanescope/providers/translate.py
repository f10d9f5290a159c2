"""Carries messages and tools from one API's shape to another's. What the API already takes is left as it is."""

import hashlib
import re
from collections import Counter

from lanescope.content.selected import Piece
from lanescope.content.wire import Json
from lanescope.errors import InvalidInput, LanescopeError
from lanescope.prompts.messages import read_message, read_tool
from lanescope.prompts.parts import ANTHROPIC, CHAT, Api
from lanescope.providers.writers import WRITERS

_ANTHROPIC_TOOL = re.compile(r".*_20\d{6}|mcp_toolset|tool_search_tool_.*").fullmatch
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]+").fullmatch


class Translator:
    """Give it one request's messages in order. With `unmark`, Anthropic's cache markers are taken out."""

    def __init__(self, api: Api, *, unmark: bool) -> None:
        self._api = api
        self._writer = WRITERS[api]
        self._unmark = unmark
        self._renamed: dict[str, str] = {}
        self._uses = Counter[str]()

    def message(self, piece: Piece) -> list[Json]:
        counted = piece.counted
        suspect = not counted or (self._unmark and counted.marked) or (self._renamed and counted.results)
        if counted and self._api in counted.apis and not suspect:
            return [piece.body]
        try:
            message = read_message(piece.body, "a message")
        except InvalidInput:
            return [piece.body]  # It could not be counted either, and the provider is left to judge it.
        native = self._api in message.apis and not (self._unmark and _has_marker(piece.body))
        for part in message.parts:
            if part.kind == "call" and not native:
                part.call_id = self._rename(part.call_id)
            elif part.kind == "result" and part.call_id in self._renamed:
                part.call_id = self._renamed.pop(part.call_id)
                native = False
        return [piece.body] if native else self._writer.write_message(message)

    def tool(self, piece: Piece) -> Json:
        body: Json = piece.body
        if piece.counted and self._api in piece.counted.apis:
            return body
        try:
            tool = read_tool(body, "a tool")
        except InvalidInput:
            return body
        if tool.api is None and (self._api == ANTHROPIC) == bool(_ANTHROPIC_TOOL(str(body.get("type")))):
            return body
        if tool.api == self._api or (tool.api is None and piece.counted is None):
            return body
        if tool.api is None or not _TOOL_NAME(tool.name) or (tool.deferred and self._api == CHAT):
            message = (
                f"the tool {tool.name[:80]!r} has no form in this API. Render for the API that it came from."
            )
            raise LanescopeError("not_portable", message)
        return self._writer.write_tool(tool) | ({"defer_loading": True} if tool.deferred else {})

    def _rename(self, call_id: str) -> str:
        """Each API has its own rule for ids, and Anthropic takes each only once."""
        self._uses[call_id] += 1
        if self._writer.CALL_ID.fullmatch(call_id) and (self._uses[call_id] == 1 or self._api != ANTHROPIC):
            return call_id
        digest = hashlib.sha256(f"{call_id} {self._uses[call_id]}".encode()).hexdigest()
        self._renamed[call_id] = f"call_{digest[:24]}"
        return self._renamed[call_id]


def _has_marker(body: Json) -> bool:
    return isinstance(body.get("content"), list) and any(
        "cache_control" in block for block in body["content"]
    )
