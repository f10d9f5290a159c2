"""pi. Entries form a tree from version 2, and a list before that. Its input count leaves out the cache."""

import zlib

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
    moment,
    sent_at,
)

_OTHER_TYPES = {"model_change", "label", "session_info", "custom"}
_ERRORS = {"aborted": "cancelled", "error": "provider_error"}


class _Entry:
    __slots__ = ("id", "index", "items", "parent", "tip")

    def __init__(self, line: Line, index: int, parent: "_Entry | None") -> None:
        self.id = line.get("id")
        self.index = index
        self.parent = parent
        self.items: list[Item] = []
        self.tip: Node | None = parent.tip if parent else None


class PiReader:
    def __init__(self, itemizer: Itemizer) -> None:
        self._itemizer = itemizer
        self._session: Line = {}
        self._chosen_level = self._level = (
            "off"  # A change of thinking level takes effect at the next prompt.
        )
        self._entries: dict[str, _Entry] = {}
        self._latest: _Entry | None = None
        self._calls: list[LoggedCall] = []

    def read(self, line: Line) -> None:
        kind = line.get("type")
        parent = line.get("parentId", "")
        before = None if parent is None else self._entries.get(str(parent), self._latest)
        entry = self._latest = _Entry(line, self._latest.index + 1 if self._latest else 0, before)
        if isinstance(entry.id, str):
            self._entries[entry.id] = entry
        if kind == "session":
            self._session = {"conversation": line.get("id"), "task": folder_name(line.get("cwd"))}
            self._chosen_level = str(line.get("thinkingLevel", "off"))
        elif kind == "thinking_level_change":
            self._chosen_level = str(line.get("thinkingLevel"))
        elif kind == "message":
            entry.items = self._message(line, entry.tip)
        elif kind in ("branch_summary", "custom_message"):
            entry.items = self._itemizer.message(
                {"role": "user", "content": line.get("summary", line.get("content"))}
            )
        elif kind == "compaction":
            summary = self._itemizer.item("compaction", str(line.get("summary", "")))
            entry.tip = extend(None, [summary, *_kept(line, before)])
        elif kind not in _OTHER_TYPES:
            raise UnknownLine
        entry.tip = extend(entry.tip, entry.items)

    def take(self) -> list[LoggedCall]:
        calls = self._calls
        self._calls = []
        return calls

    def _message(self, line: Line, prompt: Node | None) -> list[Item]:
        message = line["message"]
        role = message.get("role")
        if role == "bashExecution":
            ran = f"{message.get('command')}\n{message.get('output')}"
            return [] if message.get("excludeFromContext") else [self._itemizer.item("user", ran)]
        if role == "user":
            self._level = self._chosen_level
        if role == "assistant":
            self._count(message, prompt, moment(line.get("timestamp")))
        return self._itemizer.message(
            message if role in ("assistant", "toolResult") else {**message, "role": "user"}
        )

    def _count(self, message: Line, prompt: Node | None, end_ns: int) -> None:
        counts = message.get("usage") or {}
        stop = message.get("stopReason")
        read = counts.get("cacheRead") or 0
        written = counts.get("cacheWrite") or 0
        usage = Usage(response_id=label(message.get("responseId")))
        if total := (counts.get("input") or 0) + read + written:  # An aborted call often has only zeros.
            usage = Usage(
                input_tokens=total,
                output_tokens=counts.get("output"),
                cache_read_tokens=read,
                cache_write_tokens=written,
                cache_write_1h_tokens=counts.get("cacheWrite1h") or None,
                output_truncated=stop == "length",
                response_id=usage.response_id,
                model=label(message.get("responseModel")),
            )
        record = call_record(
            usage, provider=message.get("provider"), model=message.get("model"), **self._session
        )
        record.error = _ERRORS.get(str(stop))
        if stop == "error" and is_overflow(message.get("errorMessage")):
            record.error = "context_overflow"
        start_ns = moment(message.get("timestamp"))
        start_ns = sent_at(start_ns, end_ns) if end_ns else start_ns
        # A branched session copies its parent's entries, times and all.
        key = f"{start_ns} {end_ns} {record.model} {total} {counts.get('output')} {usage.response_id}"
        level = zlib.crc32(self._level.encode(errors="replace"))
        self._calls.append(
            LoggedCall(key=key, start_ns=start_ns, end_ns=end_ns, record=record, tip=prompt, settings=level)
        )


def _kept(compaction: Line, entry: _Entry | None) -> list[Item]:
    """The items of the entries that a compaction leaves as they are."""
    first_id = compaction.get("firstKeptEntryId")
    first_index = compaction.get("firstKeptEntryIndex")
    kept: list[list[Item]] = []
    while entry:
        kept.append(entry.items)
        if entry.id == first_id if first_id else entry.index == first_index:
            return [item for items in reversed(kept) for item in items]
        entry = entry.parent
    return []


def _recognises(line: Line) -> bool:
    if line.get("type") == "session":
        return "id" in line and bool(line.keys() & {"cwd", "version", "timestamp"})
    return (
        line.get("type") == "message" and isinstance(line.get("message"), dict) and "role" in line["message"]
    )


FORMAT = LogFormat(
    service="pi",
    title="pi",
    recognises=_recognises,
    reader=PiReader,
    folders=lambda home, environment: [home / ".pi/agent/sessions"],
)
