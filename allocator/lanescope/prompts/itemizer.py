"""Turns messages and tools into items, which keep their size and digest and none of their text. It never raises."""

import json
import re
from typing import Any

from lanescope.prompts.blocks import first, unmarked
from lanescope.prompts.digests import Digester, as_text, utf8
from lanescope.prompts.items import MAX_NAME, Item, Kind
from lanescope.prompts.messages import INSTRUCTION_ITEMS, read_any, read_any_tool, without_namespaces
from lanescope.prompts.parts import Message, Part, Role

# Fitted on real agents' calls. The provider's count corrects the sum later.
TOKENS_A_BYTE = 0.33
TOKENS_A_SIGNATURE_BYTE = 0.18  # Hidden reasoning travels encrypted, and the text beside it is a summary.
FRAMING: dict[Kind, int] = {"tool_call": 40, "tool_result": 35, "tool_schema": 10}
TEXT_FRAMING = 4
MEDIA_TOKENS = 1500

_TEXT_KINDS: dict[Role, Kind] = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool_result",
    "other": "other",
}
_PATHS = ("file_path", "filePath", "notebook_path", "path", "filename")
_NAME = re.compile(rf"[\w.:|/@$=+-]{{1,{MAX_NAME}}}", re.ASCII).fullmatch


def safe_name(value: Any) -> str | None:
    """A tool's name or a call's id. Anything that could be prose is left out."""
    return value if isinstance(value, str) and _NAME(value) else None


class Itemizer:
    """Use one for a whole prompt or log: it remembers each call, to name the tool of its result."""

    def __init__(self, digester: Digester) -> None:
        self._digest = digester
        self._calls: dict[str | None, Item] = {}
        self.unknown_types: list[str] = []  # Each as it is first met. Take them from here to report them.
        self._met: set[str] = set()

    def message(self, body: Any) -> list[Item]:
        return self.items(read_any(body))

    def items(self, message: Message) -> list[Item]:
        return [item for part in message.parts for item in self._part(part, message.role)]

    def marked(self, body: Any) -> list[tuple[Item, Any]]:
        """Each item, with the block that it came from, which may hold a cache marker."""
        message = read_any(body)
        return [(item, part.source) for part in message.parts for item in self._part(part, message.role)]

    def holds_for(self, items: list[Item]) -> bool:
        """Whether items that were read in another prompt are right in this one too. If so, it notes their calls."""
        for item in items:
            if item.kind == "tool_call":
                self._calls[item.tool_call_id] = item
            elif item.kind == "tool_result":
                call = self._calls.get(item.tool_call_id, item)
                if call.tool != item.tool or call.target != item.target:
                    return False
        return True

    def tools(self, bodies: Any) -> list[Item]:
        """One for each tool that is in the prompt. A deferred one is not, until a search finds it."""
        items = []
        for body in without_namespaces(bodies):
            tool = read_any_tool(body)
            if tool is None or not tool.deferred:
                items.append(self.item("tool_schema", _json(body), safe_name(tool and tool.name)))
        return items

    def item(
        self,
        kind: Kind,
        text: str,
        tool: str | None = None,
        call_id: str | None = None,
        target: int | None = None,
        tokens: float | None = None,
    ) -> Item:
        data = utf8(text)
        size = TOKENS_A_BYTE * len(data) if tokens is None else tokens
        digest = self._digest(f"{kind} {tool or ''} {call_id or ''}", data)
        return Item(kind, digest, round(size) + FRAMING.get(kind, TEXT_FRAMING), tool, call_id, target)

    def _part(self, part: Part, role: Role) -> list[Item]:
        part = part.acts_as or part
        if _is_media(part):
            return [self._media(part)]
        if part.kind == "text":
            return [self.item(_TEXT_KINDS[role], part.text)] if part.text else []
        if part.kind == "call":
            return [self._call(part)]
        if part.kind == "result":
            return self._result(part)
        if part.kind == "thinking":
            return [self._thinking(part)]
        return self._server_part(part)

    def _server_part(self, part: Part) -> list[Item]:
        block = part.source
        if not part.text:  # The reader could make nothing of it.
            return [self.item("other", _json(block))]
        if part.name == "additional_tools":
            return self.tools(block.get("tools"))
        if part.name in ("compaction", "compaction_summary"):
            return [self.item("compaction", as_text(first(block, "content", "encrypted_content")))]
        if "cachePoint" in block:
            return []
        if part.name not in self._met and part.name not in INSTRUCTION_ITEMS:
            self._met.add(part.name)
            self.unknown_types.append(part.name)
        return [self.item("other", part.text)]

    def _thinking(self, part: Part) -> Item:
        hidden = part.signature or part.encrypted
        tokens = max(TOKENS_A_BYTE * len(part.text), TOKENS_A_SIGNATURE_BYTE * (len(hidden) - 300))
        return self.item("thinking", part.text + hidden, tokens=tokens)

    def _media(self, part: Part, tool: str | None = None, call_id: str | None = None) -> Item:
        source = part.source.get("source")
        is_text = isinstance(source, dict) and source.get("type") in ("text", "content")
        return self.item("media", _json(part.source), tool, call_id, tokens=None if is_text else MEDIA_TOKENS)

    def _call(self, part: Part) -> Item:
        tool = safe_name(part.name)
        call_id = safe_name(part.call_id)
        path = _path(part.arguments)
        target = self._digest("path", utf8(path)) if path else self._digest(tool or "", utf8(part.text))
        item = self.item("tool_call", part.text, tool, call_id, target >> 32)
        self._calls[call_id] = item
        return item

    def _result(self, part: Part) -> list[Item]:
        call_id = safe_name(part.call_id)
        call = self._calls.get(call_id)
        tool = safe_name(part.name) or (call.tool if call else None)
        text = "\n".join([inner.text for inner in part.parts if not _is_media(inner)])
        result = self.item("tool_result", text, tool, call_id, call.target if call else None)
        return [result, *(self._media(inner, tool, call_id) for inner in part.parts if _is_media(inner))]


def _is_media(part: Part) -> bool:
    """A document of plain text is counted as text, and is still an attachment."""
    return part.kind == "media" or (part.kind == "text" and bool(part.name))


def _json(block: Any) -> str:
    try:
        return as_text(unmarked(block))
    except (TypeError, ValueError, RecursionError):
        return ""


def _path(arguments: Any) -> str | None:
    if isinstance(arguments, str) and re.search("path|filename", arguments[:2000], re.IGNORECASE):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return None
    # A search's path is only where it looks.
    if not isinstance(arguments, dict) or arguments.keys() & {"pattern", "query"}:
        return None
    return path if isinstance(path := first(arguments, *_PATHS), str) else None
