"""Reads pi's logs.

From version 2 each entry names its parent, so the entries form a tree. Before that they form a list.
"""

import zlib
from itertools import chain

from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node, extend
from lanescope.providers.reports import is_overflow
from lanescope.providers.usage import Usage
from lanescope_collector.ingest.logs.calls import (
    Line,
    LogFormat,
    LoggedCall,
    UnknownLine,
    call_record,
    folder_name,
    label,
    sent_at,
    timestamp_ns,
)

_OTHER_TYPES = {"model_change", "label", "session_info", "custom"}
_ERROR_BY_STOP_REASON = {"aborted": "cancelled", "error": "provider_error"}


class _Entry:
    """One line of the log. `items` is what it adds to the history, and `tip` is the history's end after it."""

    __slots__ = ("id", "index", "items", "parent", "tip")

    def __init__(self, line: Line, index: int, parent: "_Entry | None") -> None:
        self.id = line.get("id")
        self.index = index
        self.parent = parent
        self.items: list[Item] = []
        self.tip: Node | None = parent.tip if parent else None


class PiReader:
    """Makes a call of each assistant message. Every line becomes an entry, even if it cannot be read."""

    def __init__(self, itemizer: Itemizer) -> None:
        self._itemizer = itemizer
        self._labels: Line = {}
        self._thinking_level = "off"
        # A change of thinking level takes effect at the next user message.
        self._next_thinking_level = "off"
        self._entries: dict[str, _Entry] = {}
        self._latest: _Entry | None = None
        self._calls: list[LoggedCall] = []

    def read(self, line: Line) -> None:
        kind = line.get("type")
        entry = self._add_entry(line)
        if kind == "session":
            self._labels = {"conversation": line.get("id"), "task": folder_name(line.get("cwd"))}
            self._next_thinking_level = str(line.get("thinkingLevel", "off"))
        elif kind == "thinking_level_change":
            self._next_thinking_level = str(line.get("thinkingLevel"))
        elif kind == "message":
            entry.items = self._read_message(line, entry.tip)
        elif kind in ("branch_summary", "custom_message"):
            content = line.get("summary", line.get("content"))
            entry.items = self._itemizer.message({"role": "user", "content": content})
        elif kind == "compaction":
            summary = self._itemizer.item("compaction", str(line.get("summary", "")))
            entry.tip = extend(None, [summary, *_kept_items(line, entry.parent)])
        elif kind not in _OTHER_TYPES:
            raise UnknownLine
        entry.tip = extend(entry.tip, entry.items)

    def take(self) -> list[LoggedCall]:
        calls = self._calls
        self._calls = []
        return calls

    def _add_entry(self, line: Line) -> _Entry:
        parent_id = line.get("parentId", "")
        parent = None
        if parent_id is not None:
            # An entry with no parent id, or an unknown one, follows the line before it.
            parent = self._entries.get(str(parent_id), self._latest)
        index = self._latest.index + 1 if self._latest else 0
        entry = _Entry(line, index, parent)
        self._latest = entry
        if isinstance(entry.id, str):
            self._entries[entry.id] = entry
        return entry

    def _read_message(self, line: Line, prompt: Node | None) -> list[Item]:
        """Return the items that a message adds to the history, and add a call if it is an answer."""
        message = line["message"]
        role = message.get("role")
        if role == "bashExecution":
            if message.get("excludeFromContext"):
                return []
            transcript = f"{message.get('command')}\n{message.get('output')}"
            return [self._itemizer.item("user", transcript)]
        if role == "user":
            self._thinking_level = self._next_thinking_level
        if role == "assistant":
            self._add_call(message, prompt, timestamp_ns(line.get("timestamp")))
        if role not in ("assistant", "toolResult"):
            message = {**message, "role": "user"}
        return self._itemizer.message(message)

    def _add_call(self, message: Line, prompt: Node | None, end_ns: int) -> None:
        counts = message.get("usage") or {}
        stop_reason = message.get("stopReason")
        response_id = label(message.get("responseId"))
        cache_read = counts.get("cacheRead") or 0
        cache_write = counts.get("cacheWrite") or 0
        # pi's own input count leaves out the cache.
        input_tokens = (counts.get("input") or 0) + cache_read + cache_write
        if input_tokens:
            usage = Usage(
                input_tokens=input_tokens,
                output_tokens=counts.get("output"),
                cache_read_tokens=cache_read,
                cache_write_tokens=cache_write,
                cache_write_1h_tokens=counts.get("cacheWrite1h") or None,
                output_truncated=stop_reason == "length",
                response_id=response_id,
                model=label(message.get("responseModel")),
            )
        else:
            # An aborted call often logs only zeros, which mean that its usage is unknown.
            usage = Usage(response_id=response_id)
        record = call_record(
            usage, provider=message.get("provider"), model=message.get("model"), **self._labels
        )
        record.error = _ERROR_BY_STOP_REASON.get(str(stop_reason))
        if stop_reason == "error" and is_overflow(message.get("errorMessage")):
            record.error = "context_overflow"
        start_ns = timestamp_ns(message.get("timestamp"))
        if end_ns:
            start_ns = sent_at(start_ns, end_ns)
        # A branched session copies its parent's entries with their times, so a copy gets the same key.
        key = f"{start_ns} {end_ns} {record.model} {input_tokens} {counts.get('output')} {usage.response_id}"
        settings = zlib.crc32(self._thinking_level.encode(errors="replace"))
        self._calls.append(
            LoggedCall(
                key=key, start_ns=start_ns, end_ns=end_ns, record=record, tip=prompt, settings=settings
            )
        )


def _kept_items(compaction: Line, entry: _Entry | None) -> list[Item]:
    """Return the items that a compaction keeps: those from its first kept entry up to `entry`."""
    first_id = compaction.get("firstKeptEntryId")
    first_index = compaction.get("firstKeptEntryIndex")
    kept: list[list[Item]] = []
    while entry:
        kept.append(entry.items)
        is_first_kept = (entry.id == first_id) if first_id else (entry.index == first_index)
        if is_first_kept:
            return list(chain.from_iterable(reversed(kept)))
        entry = entry.parent
    return []


def _recognises(line: Line) -> bool:
    kind = line.get("type")
    if kind == "session":
        return "id" in line and any(key in line for key in ("cwd", "version", "timestamp"))
    message = line.get("message")
    return kind == "message" and isinstance(message, dict) and "role" in message


FORMAT = LogFormat(
    service="pi",
    title="pi",
    recognises=_recognises,
    reader=PiReader,
    folders=lambda home, environment: [home / ".pi/agent/sessions"],
)
