"""Reads messages and tools into items, in any provider's, instrumentor's or agent's spelling. It never raises."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lanescope.prompts.digests import Digester, as_text, utf8
from lanescope.prompts.items import MAX_NAME, Item, Kind

# Fitted on real agents' calls. The provider's count corrects the sum later.
TOKENS_A_BYTE = 0.33
TOKENS_A_SIGNATURE_BYTE = 0.18  # Hidden reasoning travels encrypted, and the text beside it is a summary.
FRAMING: dict[Kind, int] = {"tool_call": 40, "tool_result": 35, "tool_schema": 10}
TEXT_FRAMING = 4
MEDIA_TOKENS = 1500

_ROLES: dict[str, Kind] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "toolResult"), "tool_result"),
}
_TEXT = {"text", "input_text", "output_text", "summary_text", "refusal"}
_THINKING = {"thinking", "redacted_thinking", "reasoning"}
_MEDIA = {
    "image", "image_url", "input_image", "audio", "input_audio", "audio_url", "video", "video_url", "file",
    "input_file", "document", "container_upload", "blob", "uri", "binary", "media", "image-data", "file-data",
}  # fmt: skip
_CALL = re.compile(r"(tool_use|[_-]call|toolCall)$").search
_RESULT = re.compile(r"(tool[_-]result|_call_output|_call_response|search_output)$").search
_CALL_ID = ("call_id", "tool_use_id", "tool_call_id", "toolCallId", "toolUseId", "id")
_MARKERS = ("cache_control", "prompt_cache_breakpoint", "providerOptions")
_PATHS = ("file_path", "filePath", "notebook_path", "path", "filename")
_NAME = re.compile(rf"[\w.:|/@$=+-]{{1,{MAX_NAME}}}", re.ASCII).fullmatch
_ODD = (AttributeError, KeyError, TypeError, ValueError, RecursionError)
# Gemini and Bedrock name a block by its only key.
_TYPE_BY_KEY = {
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), "tool_call"),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), "tool_result"),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "image", "document", "video"), "media"),
    "reasoningContent": "reasoning",
    "json": "text",
}


def first(block: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := block.get(key)) is not None:
            return value
    return None


def safe_name(value: Any) -> str | None:
    """A tool's name or a call's id. Anything that could be prose is left out."""
    return value if isinstance(value, str) and _NAME(value) else None


class BlockReader:
    """Use one for a whole prompt or log: it remembers each call, to name the tool of its result."""

    def __init__(self, digester: Digester) -> None:
        self._digest = digester
        self._calls: dict[str | None, Item] = {}
        self.unknown_types: list[str] = []  # Each as it is first met. Take them from here to report them.
        self._met: set[str] = set()

    def message(self, message: Any) -> list[Item]:
        return [item for item, _ in self.marked(message)]

    def marked(self, message: Any) -> list[tuple[Item, Any]]:
        """Each item, with the block that it came from, which may hold a cache marker."""
        try:
            return list(self._message(message))
        except _ODD:
            return [(self.unknown(message), None)]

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

    def tool(self, tool: Any) -> Item:
        try:
            spec = first(tool, "function", "custom", "toolSpec") or tool
            name = safe_name(first(spec, "name", "server_label", "type"))
            return self.item("tool_schema", as_text(_unmarked(tool)), name)
        except _ODD:
            return self.unknown(tool)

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

    def unknown(self, block: Any) -> Item:
        try:
            return self.item("other", as_text(_unmarked(block)))
        except _ODD:
            return self.item("other", "")

    def _message(self, message: dict[str, Any]) -> Iterator[tuple[Item, Any]]:
        role = _ROLES.get(first(message, "role", "type"))
        if role is None and "role" not in message:  # The Responses API keeps blocks beside messages.
            yield from ((item, message) for item in self._block(message, "other"))
            return
        content = first(message, "content", "parts")
        blocks = content if isinstance(content, list) else [] if content in (None, "") else [content]
        if role == "tool_result" and not any(_RESULT(_typed(block)[0]) for block in blocks):
            marked = blocks[-1] if blocks and isinstance(blocks[-1], dict) else message
            yield from ((item, marked) for item in self._result(message, blocks))
            return
        if thought := first(message, "reasoning_content", "reasoning"):
            yield self.item("thinking", as_text(thought)), None
        for block in blocks:
            try:
                items = self._block(block, role or "other")
            except _ODD:
                items = [self.unknown(block)]
            yield from ((item, block) for item in items)
        for call in message.get("tool_calls") or ():
            item = self._call({**call, **(first(call, "function", "custom") or {})})
            if not any(item.tool_call_id == _typed(block)[1].get("id") for block in blocks):
                yield item, call  # Frameworks list a call twice, when the provider's own block is kept too.

    def _block(self, given: Any, role: Kind) -> list[Item]:
        kind, block = _typed(given)
        if kind in _TEXT:
            text = as_text(first(block, "text", "content", "refusal"))
            return [self.item(role, text)] if text else []
        if kind in _THINKING:
            return [self._thinking(block)]
        if kind in _MEDIA:
            return [self._media(block)]
        if _RESULT(kind):
            return self._result(block, first(block, "content", "output", "response", "result", "tools"))
        if _CALL(kind):
            return [self._call(block)]
        if kind.startswith("compaction"):
            return [self.item("compaction", as_text(first(block, "content", "encrypted_content")))]
        if "cachePoint" in block:
            return []
        if kind not in self._met:
            self._met.add(kind)
            self.unknown_types.append(kind)
        return [self.unknown(given)]

    def _thinking(self, block: dict[str, Any]) -> Item:
        text = as_text(first(block, "thinking", "text", "content", "reasoning", "summary", "reasoningText"))
        sealed = as_text(first(block, "signature", "thinkingSignature", "encrypted_content", "data"))
        tokens = max(TOKENS_A_BYTE * len(text), TOKENS_A_SIGNATURE_BYTE * (len(sealed) - 300))
        return self.item("thinking", text + sealed, tokens=tokens)

    def _media(self, block: dict[str, Any], tool: str | None = None, call_id: str | None = None) -> Item:
        source = block.get("source")
        is_text = isinstance(source, dict) and source.get("type") in ("text", "content")
        text = as_text(_unmarked(block))
        return self.item("media", text, tool, call_id, tokens=None if is_text else MEDIA_TOKENS)

    def _call(self, block: dict[str, Any]) -> Item:
        tool = safe_name(first(block, "name", "toolName") or str(block.get("type")).removesuffix("_call"))
        call_id = safe_name(first(block, *_CALL_ID))
        arguments = first(block, "input", "arguments", "args", "action", "operation")
        text = as_text(arguments)
        path = _path(arguments)
        target = self._digest("path", utf8(path)) if path else self._digest(tool or "", utf8(text))
        item = self._calls[call_id] = self.item("tool_call", text, tool, call_id, target >> 32)
        return item

    def _result(self, block: dict[str, Any], content: Any) -> list[Item]:
        call_id = safe_name(first(block, *_CALL_ID))
        call = self._calls.get(call_id)
        tool = safe_name(first(block, "name", "toolName")) or (call.tool if call else None)
        if isinstance(content, dict) and "type" in content and "value" in content:  # Vercel wraps it.
            content = content["value"]
        texts, media = [], []
        for part in content if isinstance(content, list) else [content]:
            kind, inner = _typed(part)
            if kind in _MEDIA:
                media.append(self._media(inner, tool, call_id))
            else:
                texts.append(as_text(first(inner, "text", "content") if kind in _TEXT else _unmarked(part)))
        return [
            self.item("tool_result", "\n".join(texts), tool, call_id, call.target if call else None),
            *media,
        ]


def _typed(block: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(block, dict):
        return "text", {"text": block}
    if isinstance(kind := block.get("type"), str):
        return kind, block
    if "text" in block:
        return "thinking" if block.get("thought") else "text", block
    for key, kind in _TYPE_BY_KEY.items():
        if isinstance(inner := block.get(key), dict):
            return kind, {"text": inner} if kind == "text" else inner
    return "", block


def _unmarked(block: Any) -> Any:
    return {k: v for k, v in block.items() if k not in _MARKERS} if isinstance(block, dict) else block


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
