"""Turns messages and tools into items, which keep a size and a digest but no text. It never raises."""

import json
import re
from typing import Any

from lanescope.prompts.blocks import first, unmarked
from lanescope.prompts.digests import Digester, as_text, utf8
from lanescope.prompts.items import MAX_NAME, Item, Kind
from lanescope.prompts.messages import INSTRUCTION_ITEMS, read_any, read_any_tool, without_namespaces
from lanescope.prompts.parts import Message, Part, Role

# These estimates were fitted on real agents' calls. The provider's count corrects the sum later.
TOKENS_PER_BYTE = 0.33
# Hidden reasoning travels encrypted in a signature, and the text beside it is only a summary.
TOKENS_PER_SIGNATURE_BYTE = 0.18
SIGNATURE_OVERHEAD_BYTES = 300
# The tokens that a provider adds around an item.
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
_PATH_KEYS = ("file_path", "filePath", "notebook_path", "path", "filename")
_is_name = re.compile(rf"[\w.:|/@$=+-]{{1,{MAX_NAME}}}", re.ASCII).fullmatch


def safe_name(value: Any) -> str | None:
    """Return a tool's name or a call's id, or None if it could be prose, which must not be stored."""
    return value if isinstance(value, str) and _is_name(value) else None


class Itemizer:
    """Turns the messages of one prompt or log into items. Give it them in order.

    Invariant: `_calls` holds the latest tool call with each id, so that a result can be given its call's tool.
    """

    def __init__(self, digester: Digester) -> None:
        self._digest = digester
        self._calls: dict[str | None, Item] = {}
        # Each unknown block type is added once, when first met. The caller takes them from here to report them.
        self.unknown_types: list[str] = []
        self._unknown_seen: set[str] = set()

    def message(self, body: Any) -> list[Item]:
        """Return the items of a raw message."""
        return self.items(read_any(body))

    def items(self, message: Message) -> list[Item]:
        """Return the items of a message that has been read."""
        return [item for part in message.parts for item in self._part(part, message.role)]

    def items_with_blocks(self, body: Any) -> list[tuple[Item, Any]]:
        """Return each item of a raw message with the block that it came from, which may hold a cache marker."""
        message = read_any(body)
        return [(item, part.source) for part in message.parts for item in self._part(part, message.role)]

    def can_reuse(self, items: list[Item]) -> bool:
        """Return whether items from another prompt are valid in this one too, and remember their tool calls.

        They are not valid if one of their results would answer a different call here.
        """
        for item in items:
            if item.kind == "tool_call":
                self._calls[item.tool_call_id] = item
            elif item.kind == "tool_result":
                call = self._calls.get(item.tool_call_id, item)
                if call.tool != item.tool or call.target != item.target:
                    return False
        return True

    def tools(self, bodies: Any) -> list[Item]:
        """Return an item for each tool in the prompt. A deferred tool is not in it until a search finds it."""
        items = []
        for body in without_namespaces(bodies):
            tool = read_any_tool(body)
            if tool is None or not tool.deferred:
                name = safe_name(tool.name) if tool else None
                items.append(self.item("tool_schema", _json(body), tool=name))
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
        """Return the item for this text. Its size is estimated from its bytes, unless `tokens` is given."""
        data = utf8(text)
        size = TOKENS_PER_BYTE * len(data) if tokens is None else tokens
        digest = self._digest(f"{kind} {tool or ''} {call_id or ''}", data)
        framing = FRAMING.get(kind, TEXT_FRAMING)
        return Item(kind, digest, round(size) + framing, tool, call_id, target)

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
        # Bedrock's cache marker is not content, and neither is Anthropic's note that another model took over.
        if "cachePoint" in block or part.name == "fallback":
            return []
        if part.name not in self._unknown_seen and part.name not in INSTRUCTION_ITEMS:
            self._unknown_seen.add(part.name)
            self.unknown_types.append(part.name)
        return [self.item("other", part.text)]

    def _thinking(self, part: Part) -> Item:
        hidden = part.signature or part.encrypted
        visible_tokens = TOKENS_PER_BYTE * len(part.text)
        hidden_tokens = TOKENS_PER_SIGNATURE_BYTE * (len(hidden) - SIGNATURE_OVERHEAD_BYTES)
        return self.item("thinking", part.text + hidden, tokens=max(visible_tokens, hidden_tokens))

    def _media(self, part: Part, tool: str | None = None, call_id: str | None = None) -> Item:
        source = part.source.get("source")
        is_text = isinstance(source, dict) and source.get("type") in ("text", "content")
        tokens = None if is_text else MEDIA_TOKENS
        return self.item("media", _json(part.source), tool, call_id, tokens=tokens)

    def _call(self, part: Part) -> Item:
        tool = safe_name(part.name)
        call_id = safe_name(part.call_id)
        path = named_file(part.arguments)
        target = self._digest("path", utf8(path)) if path else self._digest(tool or "", utf8(part.text))
        # A target is stored in 32 bits.
        item = self.item("tool_call", part.text, tool, call_id, target=target >> 32)
        self._calls[call_id] = item
        return item

    def _result(self, part: Part) -> list[Item]:
        """Return an item for the result's text, and one for each attachment in it."""
        call_id = safe_name(part.call_id)
        tool = safe_name(part.name)
        target = None
        if call := self._calls.get(call_id):
            tool = tool or call.tool
            target = call.target
        text = "\n".join([inner.text for inner in part.parts if not _is_media(inner)])
        result = self.item("tool_result", text, tool, call_id, target)
        attachments = [self._media(inner, tool, call_id) for inner in part.parts if _is_media(inner)]
        return [result, *attachments]


def _is_media(part: Part) -> bool:
    """Return whether the part is an attachment. That includes a plain-text document, which is sized as text."""
    return part.kind == "media" or (part.kind == "text" and bool(part.name))


def _json(block: Any) -> str:
    try:
        return as_text(unmarked(block))
    except (TypeError, ValueError, RecursionError):
        return ""


def named_file(arguments: Any) -> str | None:
    """Return the file that a tool call's arguments name, if there is one."""
    # Parsing is slow, so JSON is parsed only if its start mentions a path.
    if isinstance(arguments, str) and re.search("path|filename", arguments[:2000], re.IGNORECASE):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return None
    # A search's path is only where it looks.
    if not isinstance(arguments, dict) or arguments.keys() & {"pattern", "query"}:
        return None
    path = first(arguments, *_PATH_KEYS)
    return path if isinstance(path, str) else None
