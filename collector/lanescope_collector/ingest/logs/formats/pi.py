"""Reads pi's logs.

From version 2 each entry names its parent, so the entries form a tree. Before that they form a list.
"""

import zlib
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import Struct

from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node, extend
from lanescope.providers.overflows import is_overflow
from lanescope.providers.reports import at
from lanescope.providers.usage import Usage
from lanescope_collector.ingest.logs.calls import (
    Line,
    LogFormat,
    LoggedCall,
    UnknownLine,
    call_record,
    label,
    sent_at,
    timestamp_ns,
)

_OTHER_TYPES = {"label", "session_info", "custom", "usage"}
# The items of these sections of the instructions are named, so that costs can be split by them.
_NAMED_SECTIONS = {"skills": "skills", "project_context": "memory_files"}
_ERROR_BY_STOP_REASON = {"aborted": "cancelled", "error": "provider_error"}


class _Entry(Struct, eq=False, kw_only=True):
    """One line of the log. `items` is what it adds to the history, and `tip` is the history's end after it."""

    id: Any
    index: int
    parent: "_Entry | None"
    tip: Node | None
    items: list[Item] = []
    envelope: Line = {}  # A message's role and tool call, which an edit of its content keeps.
    edits: Any = None  # For an edit, the id of the entry whose items `replacement` takes the place of.
    replacement: list[Item] = []
    # For a compaction, the items that the history now starts with, and the oldest entry that it keeps.
    restart: list[Item] | None = None
    first_kept: "_Entry | None" = None

    def ancestry(self) -> Iterator["_Entry"]:
        entry: _Entry | None = self
        while entry:
            yield entry
            entry = entry.parent


class PiReader:
    """Makes a call of each usage in the log. Every line becomes an entry, even if it cannot be read."""

    def __init__(self, itemizer: Itemizer, path: Path | None) -> None:
        self._itemizer = itemizer
        self._labels: Line = {}
        self._folder: str | None = None
        self._route: Line = {}  # The provider and the model that are in use.
        self._thinking_level = "off"
        # A change of thinking level takes effect at the next user message.
        self._next_thinking_level = "off"
        self._entries: dict[str, _Entry] = {}
        self._latest: _Entry | None = None
        self._latest_prompt: Node | None = None
        self._calls: list[LoggedCall] = []

    def read(self, line: Line) -> None:
        kind = line.get("type")
        entry = self._add_entry(line)
        if kind == "session":
            self._labels = {"conversation": line.get("id")}
            self._folder = label(line.get("cwd"))
            self._next_thinking_level = str(line.get("thinkingLevel", "off"))
        elif kind == "thinking_level_change":
            self._next_thinking_level = str(line.get("thinkingLevel"))
        elif kind == "model_change":
            self._route = {"provider": line.get("provider"), "model": line.get("modelId")}
        elif kind == "message":
            self._read_message(line, entry)
        elif kind in ("branch_summary", "custom_message"):
            entry.envelope = {"role": "user"}
            entry.items = self._itemizer.message(
                {"role": "user", "content": line.get("summary", line.get("content"))}
            )
        elif kind == "compaction":
            self._read_compaction(line, entry)
        elif kind == "context_edit":
            self._read_edit(line, entry)
        elif kind not in _OTHER_TYPES:
            raise UnknownLine
        entry.tip = extend(entry.tip, entry.items)
        if line.get("usage"):
            self._add_side_call(line, str(line.get("kind") or kind), timestamp_ns(line.get("timestamp")))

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
        entry = _Entry(id=line.get("id"), index=index, parent=parent, tip=parent.tip if parent else None)
        self._latest = entry
        if isinstance(entry.id, str):
            self._entries[entry.id] = entry
        return entry

    def _read_message(self, line: Line, entry: _Entry) -> None:
        """Give the entry its message's items, and add a call if the message has a usage."""
        message = line["message"]
        role = message.get("role")
        time_ns = timestamp_ns(line.get("timestamp"))
        if role == "bashExecution":
            if not message.get("excludeFromContext"):
                entry.items = [
                    self._itemizer.item("user", f"{message.get('command')}\n{message.get('output')}")
                ]
            return
        if role == "system":
            entry.envelope = {"role": "system"}
            entry.items = self._system_items(message)
            return
        if role == "user":
            self._thinking_level = self._next_thinking_level
        if role == "assistant":
            self._add_call(message, entry.tip, time_ns)
        elif role == "toolResult" and message.get("usage"):
            self._add_side_call(message, "tool", time_ns)
        if role not in ("assistant", "toolResult"):
            message = {**message, "role": "user"}
        entry.envelope = {key: message[key] for key in ("role", "toolCallId", "toolName") if key in message}
        entry.items = self._itemizer.message(message)

    def _system_items(self, message: Line) -> list[Item]:
        items = self._itemizer.tools(message.get("toolsAdded") or [])
        items += self._itemizer.message({"role": "system", "content": message.get("content") or ""})
        for name, text in (message.get("sections") or {}).items():
            if text:
                items.append(self._itemizer.item("system", str(text), tool=_NAMED_SECTIONS.get(name)))
        return items

    def _read_compaction(self, line: Line, entry: _Entry) -> None:
        first_id = line.get("firstKeptEntryId")
        instructions: list[Item] = []
        for earlier in entry.ancestry():
            is_first_kept = (
                (earlier.id == first_id) if first_id else (earlier.index == line.get("firstKeptEntryIndex"))
            )
            if is_first_kept:
                entry.first_kept = earlier
            if earlier.envelope.get("role") == "system":
                instructions[:0] = earlier.items
        if checkpoint := line.get("systemMessage"):
            instructions = self._system_items(checkpoint)
        entry.restart = [*instructions, self._itemizer.item("compaction", str(line.get("summary", "")))]
        entry.tip = extend(None, _context_items(entry))

    def _read_edit(self, line: Line, entry: _Entry) -> None:
        target = self._entries.get(line["targetId"])
        if target is None:
            return
        entry.edits = target.id
        if replacement := line.get("replacement"):
            entry.replacement = self._itemizer.message(target.envelope | {"content": replacement["content"]})
        entry.tip = extend(None, _context_items(entry))

    def _add_call(self, message: Line, prompt: Node | None, end_ns: int) -> None:
        self._route = {"provider": message.get("provider"), "model": message.get("model")}
        self._latest_prompt = prompt
        usage = _usage_of(message)
        stop_reason = message.get("stopReason")
        record = call_record(usage, **self._route, **self._labels)
        record.error = _ERROR_BY_STOP_REASON.get(str(stop_reason))
        if stop_reason == "error" and is_overflow(message.get("errorMessage")):
            record.error = "context_overflow"
        start_ns = timestamp_ns(message.get("timestamp"))
        if end_ns:
            start_ns = sent_at(start_ns, end_ns)
        # A branched session copies its parent's entries with their times, so a copy gets the same key.
        tokens = f"{usage.input_tokens or 0} {at(message, 'usage', 'output')}"
        key = f"{start_ns} {end_ns} {record.model} {tokens} {usage.response_id}"
        call = LoggedCall(
            key=key,
            start_ns=start_ns,
            end_ns=end_ns,
            record=record,
            tip=prompt,
            settings=self._settings,
            folder=self._folder,
        )
        self._calls.append(call)

    def _add_side_call(self, source: Line, purpose: str, time_ns: int) -> None:
        """Add a call whose answer is not a message: a summary, a tool's own call, or one that keeps the cache warm."""
        usage = _usage_of(source)
        if not usage.input_tokens:
            return
        route = {key: source.get(key) or self._route.get(key) for key in ("provider", "model")}
        call = LoggedCall(
            key=f"{purpose} {time_ns} {source.get('toolCallId')} {usage.input_tokens} {usage.output_tokens}",
            start_ns=time_ns,
            end_ns=time_ns,
            record=call_record(usage, **route, **self._labels),
            tip=self._latest_prompt if purpose == "cache_warm" else None,
            settings=self._settings,
            folder=self._folder,
        )
        self._calls.append(call)

    @property
    def _settings(self) -> int:
        return zlib.crc32(self._thinking_level.encode(errors="replace"))


def _usage_of(source: Line) -> Usage:
    counts = source.get("usage") or {}
    response_id = label(source.get("responseId"))
    cache_read = counts.get("cacheRead") or 0
    cache_write = counts.get("cacheWrite") or 0
    # pi's own input count leaves out the cache.
    input_tokens = (counts.get("input") or 0) + cache_read + cache_write
    if not input_tokens:
        # An aborted call often logs only zeros, which mean that its usage is unknown.
        return Usage(response_id=response_id)
    return Usage(
        input_tokens=input_tokens,
        output_tokens=counts.get("output"),
        cache_read_tokens=cache_read,
        cache_write_tokens=cache_write,
        cache_write_1h_tokens=counts.get("cacheWrite1h") or None,
        reasoning_tokens=counts.get("reasoning"),
        output_truncated=source.get("stopReason") == "length",
        response_id=response_id,
        model=label(source.get("responseModel")),
    )


def _context_items(leaf: _Entry) -> list[Item]:
    """Return the history at an entry: what the latest compaction left, and all since, with the latest edits."""
    compaction: _Entry | None = None
    replacements: dict[Any, list[Item]] = {}
    newest_first: list[list[Item]] = []
    for entry in leaf.ancestry():
        if entry.edits:
            replacements.setdefault(entry.edits, entry.replacement)
        # A compaction restates the instructions that came before it.
        if not (compaction and entry.envelope.get("role") == "system"):
            newest_first.append(
                replacements.get(entry.id, entry.items) if isinstance(entry.id, str) else entry.items
            )
        if compaction is None and entry.restart is not None:
            compaction = entry
        if compaction and compaction.first_kept in (entry, None):
            break
    start = compaction.restart if compaction else None
    return [*(start or ()), *chain.from_iterable(reversed(newest_first))]


def _recognises(line: Line) -> bool:
    kind = line.get("type")
    if kind == "session":
        return "id" in line and any(key in line for key in ("cwd", "version", "timestamp"))
    message = line.get("message")
    return kind == "message" and isinstance(message, dict) and "role" in message


def _folders(home: Path, environment: Mapping[str, str]) -> list[Path]:
    agent_folder = Path(environment.get("PI_CODING_AGENT_DIR") or home / ".pi/agent").expanduser()
    folders = [agent_folder / "sessions"]
    if session_folder := environment.get("PI_CODING_AGENT_SESSION_DIR"):
        folders.append(Path(session_folder).expanduser())
    return folders


FORMAT = LogFormat(
    service="pi",
    title="pi",
    recognises=_recognises,
    reader=PiReader,
    folders=_folders,
)
