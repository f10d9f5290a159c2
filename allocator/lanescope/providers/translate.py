"""Translates messages and tools from one API's format to another's. What the API already accepts is left as it is."""

import hashlib
import re
from collections import Counter

from lanescope.content.selected import Piece
from lanescope.content.wire import Json
from lanescope.errors import InvalidInput, LanescopeError
from lanescope.prompts.messages import read_message, read_tool
from lanescope.prompts.parts import ANTHROPIC, CHAT, Api
from lanescope.providers.writers import WRITERS

_is_anthropic_tool_type = re.compile(r".*_20\d{6}|mcp_toolset|tool_search_tool_.*").fullmatch
_is_portable_name = re.compile(r"[a-zA-Z0-9_-]+").fullmatch


class Translator:
    """Translates one request's messages, in order. With `unmark`, Anthropic's cache markers are taken out.

    Invariant: `_renamed` maps the old id of each renamed tool call to its new one, until its result has been seen.
    """

    def __init__(self, api: Api, *, unmark: bool) -> None:
        self._api = api
        self._writer = WRITERS[api]
        self._unmark = unmark
        self._renamed: dict[str, str] = {}
        self._uses = Counter[str]()

    def message(self, piece: Piece) -> list[Json]:
        """Return the piece as the API's messages."""
        counted = piece.counted
        # Most messages need no change, and their count shows that without their being read again.
        if counted and self._api in counted.apis:
            must_unmark = self._unmark and counted.marked
            may_answer_renamed_call = self._renamed and counted.results
            if not must_unmark and not may_answer_renamed_call:
                return [piece.body]
        try:
            message = read_message(piece.body, "a message")
        except InvalidInput:
            # It could not be counted either, so the provider is left to judge it.
            return [piece.body]
        is_unchanged = self._api in message.apis and not (self._unmark and _has_marker(piece.body))
        for part in message.parts:
            if part.kind == "call" and not is_unchanged:
                part.call_id = self._rename(part.call_id)
            elif part.kind == "result" and part.call_id in self._renamed:
                part.call_id = self._renamed.pop(part.call_id)
                is_unchanged = False
        return [piece.body] if is_unchanged else self._writer.write_message(message)

    def tool(self, piece: Piece) -> Json:
        """Return the piece as the API's tool definition."""
        body: Json = piece.body
        if piece.counted and self._api in piece.counted.apis:
            return body
        try:
            tool = read_tool(body, "a tool")
        except InvalidInput:
            return body
        if tool.api == self._api:
            return body
        is_built_in = tool.api is None
        if is_built_in:
            from_anthropic = bool(_is_anthropic_tool_type(str(body.get("type"))))
            to_anthropic = self._api == ANTHROPIC
            if from_anthropic == to_anthropic or piece.counted is None:
                return body
        cannot_defer = tool.deferred and self._api == CHAT
        if is_built_in or cannot_defer or not _is_portable_name(tool.name):
            message = (
                f"the tool {tool.name[:80]!r} has no form in this API. Render for the API that it came from."
            )
            raise LanescopeError("not_portable", message)
        definition = self._writer.write_tool(tool)
        if tool.deferred:
            definition["defer_loading"] = True
        return definition

    def _rename(self, call_id: str) -> str:
        """Return an id for the tool call that the API accepts. Anthropic also refuses an id that is used twice."""
        self._uses[call_id] += 1
        is_refused_repeat = self._api == ANTHROPIC and self._uses[call_id] > 1
        if self._writer.CALL_ID.fullmatch(call_id) and not is_refused_repeat:
            return call_id
        digest = hashlib.sha256(f"{call_id} {self._uses[call_id]}".encode()).hexdigest()
        self._renamed[call_id] = f"call_{digest[:24]}"
        return self._renamed[call_id]


def _has_marker(body: Json) -> bool:
    content = body.get("content")
    return isinstance(content, list) and any("cache_control" in block for block in content)
