"""Reads Claude Code's logs.

Each line names its parent, so the lines form a tree. An answer takes one line for each of its blocks, and each of
those lines repeats the usage. A subagent's lines are called a sidechain.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lanescope.prompts.digests import as_text
from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import Item, Kind
from lanescope.prompts.tree import Node, extend, items_of
from lanescope.providers.reports import at
from lanescope.providers.usage import Usage
from lanescope.telemetry.summaries import describe_pass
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

# These hold no call.
_OTHER_TYPES = {
    "agent-color", "agent-name", "agent-setting", "ai-title", "atis-latch", "attachment", "attribution-snapshot",
    "bridge-session", "custom-title", "file-history-snapshot", "frame-link", "last-prompt", "mode", "permission-mode",
    "pr-link", "progress", "queue-operation", "relocated", "summary", "system", "tag", "worktree-state",
}  # fmt: skip


class _Attachment(Struct, frozen=True):
    """How one type of attachment reaches the model."""

    field: str  # It holds the text.
    kind: Kind
    name: str | None = None  # It is stored in the item's `tool`, so that costs can be split by it.


# The log does not show the text that any other attachment becomes, so those stay unseen.
_ATTACHMENTS = {
    "skill_listing": _Attachment("content", "system", "skills"),
    "invoked_skills": _Attachment("skills", "system", "skills"),
    "agent_listing_delta": _Attachment("addedLines", "system", "agents"),
    "deferred_tools_delta": _Attachment("addedLines", "system", "deferred_tools"),
    "mcp_instructions_delta": _Attachment("addedBlocks", "system", "mcp_instructions"),
    "nested_memory": _Attachment("content", "system", "memory_files"),
    "hook_additional_context": _Attachment("content", "other", "hooks"),
    "edited_text_file": _Attachment("snippet", "other", "edited_files"),
    "file": _Attachment("content", "other", "attached_files"),
    "queued_command": _Attachment("prompt", "user"),
}
# Blocks of these types change nothing in how a call's usage is read.
_ORDINARY_BLOCKS = {"text", "tool_use"}
_CLEARED_TEXT = "[Old tool result content cleared]"
_MAX_CALL_NS = 3600 * 10**9

# These are the kinds of line that describe a call, from the least complete to the most. Progress lines leave out a
# subagent's text and thinking. The numbers are part of the stored revision.
_FROM_PROGRESS = 0
_FROM_SIDECHAIN = 1
_FROM_MAIN = 2

# These give the layout of a revision number. Revisions are stored, so it must not change.
_SOURCE_SHIFT = 52
_BLOCKS_SHIFT = 32
_OUTPUT_SHIFT = 1
_MAX_OUTPUT_IN_REVISION = 2**30


class _Step(Struct, eq=False, kw_only=True):
    """One answer, with the results of its tool calls.

    The results of parallel tool calls each name a different line of the answer as their parent, so they are
    gathered here and not along one branch of the tree.
    """

    key: str
    prompt: Node | None
    start_ns: int
    labels: dict[str, str | None]
    source: int  # One of the _FROM_ constants.
    version: str | None
    model: str | None
    usage: Usage = Usage()
    end_ns: int = 0
    output_is_final: bool = False  # Until it is, the logged output count may be a placeholder.
    blocks: list[Item] = []
    special_block_types: frozenset[str] = frozenset()  # Of all its lines, without the _ORDINARY_BLOCKS.
    results: list[Item] = []
    results_ns: int = 0

    def add_answer_line(self, items: list[Item], usage: Usage, time_ns: int, *, has_stopped: bool) -> None:
        self.blocks += [item for item in items if item not in self.blocks]
        known_output = self.usage.output_tokens or 0
        new_output = usage.output_tokens or 0
        # Every line repeats the same placeholder, so a count that has grown is the real one.
        if has_stopped or 0 < known_output < new_output:
            self.output_is_final = True
        if new_output >= known_output:
            self.usage = usage
        latest_end_ns = self.start_ns + _MAX_CALL_NS
        self.end_ns = max(self.end_ns, min(time_ns, latest_end_ns))

    def revision(self, reported_output: int) -> int:
        """Return a number by which a fuller account of a call sorts higher.

        The source counts most, then the number of blocks, then the output count, and last whether that is final.
        """
        source = self.source << _SOURCE_SHIFT
        blocks = len(self.blocks) << _BLOCKS_SHIFT
        output = min(reported_output, _MAX_OUTPUT_IN_REVISION) << _OUTPUT_SHIFT
        return source | blocks | output | int(self.output_is_final)


class _History(Struct):
    """The conversation up to and including one line."""

    # After an answer this is its step, to which later lines can still add blocks and results.
    last: Node | _Step | None = None
    time_ns: int = 0

    def tip(self) -> Node | None:
        """Return the last item of the prompt that would be sent next."""
        if isinstance(self.last, _Step):
            return extend(self.last.prompt, [*self.last.blocks, *self.last.results])
        return self.last

    def asked_ns(self) -> int:
        """Return the time of the latest input, which is about when the next request is sent."""
        results_ns = self.last.results_ns if isinstance(self.last, _Step) else 0
        return max(self.time_ns, results_ns)


class _Content(Struct):
    """What one line adds to the history."""

    parent_uuid: str
    items: list[Item] = []


class ClaudeCodeReader:
    """Rebuilds each call's prompt from the tree. Every line with a uuid has a history, even if it was unreadable."""

    def __init__(self, itemizer: Itemizer, path: Path | None) -> None:
        self._itemizer = itemizer
        self._history_by_uuid: dict[str, _History] = {}
        self._contents_by_uuid: dict[str, _Content] = {}
        # These are the messages that a compaction kept. The key is the uuid of the line that they are sent after.
        self._preserved: dict[str, list[str]] = {}
        # The key is the subagent, or None for the main conversation.
        self._latest_history: dict[str | None, _History] = {}
        # The key is the subagent, the source and the call's key.
        self._steps: dict[tuple[str | None, int, str], _Step] = {}
        # This dict serves as an ordered set.
        self._changed_steps: dict[_Step, None] = {}
        self._folder: str | None = None
        self._last_outline: Line | None = None
        self._last_usage = Usage()

    def read(self, line: Line) -> None:
        kind = line.get("type")
        if not self._folder:
            self._folder = label(line.get("cwd"))
        subagent = None
        if line.get("isSidechain"):
            subagent = str(line.get("agentId") or "sidechain")
        history = self._history_before(line, subagent)
        uuid = line.get("uuid")
        if isinstance(uuid, str):
            self._contents_by_uuid[uuid] = _Content(str(line.get("parentUuid")))
        try:
            if kind in ("user", "assistant"):
                source = _FROM_SIDECHAIN if subagent else _FROM_MAIN
                history = self._read_message(line, history, line=line, subagent=subagent, source=source)
            elif kind == "progress" and at(line, "data", "type") == "agent_progress":
                self._read_progress(line)
            elif kind == "attachment":
                history = self._read_attachment(line, history)
            elif line.get("subtype") == "microcompact_boundary":
                call_ids = at(line, "microcompactMetadata", "compactedToolIds") or []
                history = self._clear_results(history, call_ids)
            elif line.get("subtype") == "compact_boundary":
                history = _History()
                self._note_preserved(line.get("compactMetadata"))
            elif kind not in _OTHER_TYPES:
                raise UnknownLine
        finally:
            # Later lines may name this one as their parent, even if it could not be read.
            if isinstance(uuid, str):
                history = self._with_preserved(uuid, history)
                self._history_by_uuid[uuid] = history
            if kind in ("user", "assistant", "system", "attachment"):
                self._latest_history[subagent] = history

    def take(self) -> Iterator[LoggedCall]:
        steps = self._changed_steps
        self._changed_steps = {}
        for step in steps:
            record = call_record(step.usage, provider="anthropic", model=step.model, **step.labels)
            reported_output = record.output_tokens or 0
            estimated_output = sum(item.tokens for item in step.blocks)
            is_placeholder = not step.output_is_final and estimated_output > reported_output
            if is_placeholder and record.input_tokens:
                record.output_tokens = estimated_output
                record.output_estimated = True
            call = LoggedCall(
                key=step.key,
                start_ns=step.start_ns,
                end_ns=step.end_ns,
                record=record,
                tip=step.prompt,
                revision=step.revision(reported_output),
                version=step.version,
                folder=self._folder,
            )
            yield call
            for number, extra_pass in enumerate(step.usage.passes):
                pass_record = describe_pass(record, extra_pass)
                yield replace(call, key=f"{step.key}/{number}", record=pass_record, tip=None)

    def _history_before(self, line: Line, subagent: str | None) -> _History:
        parent = line.get("parentUuid", "")
        if parent is None:
            return _History()
        if history := self._history_by_uuid.get(str(parent)):
            return history
        # The parent may have been a torn line, so continue from the latest line that was read.
        return self._latest_history.get(subagent) or _History()

    def _read_attachment(self, line: Line, before: _History) -> _History:
        attachment = _ATTACHMENTS.get(at(line, "attachment", "type"))
        content = line["attachment"].get(attachment.field) if attachment else None
        if attachment is None or not content:
            return before
        is_lines = isinstance(content, list) and all(isinstance(entry, str) for entry in content)
        text = "\n".join(content) if is_lines else as_text(content)
        item = self._itemizer.item(attachment.kind, text, tool=attachment.name)
        self._remember(line, [item])
        if isinstance(before.last, _Step):
            before.last.results.append(item)
            return before
        return _History(extend(before.tip(), [item]), before.time_ns)

    def _remember(self, line: Line, items: list[Item]) -> None:
        if content := self._contents_by_uuid.get(str(line.get("uuid"))):
            content.items = items

    def _note_preserved(self, metadata: Any) -> None:
        """Note which messages a compaction kept. They are not logged again, and are listed or else given as a range."""
        if listed := at(metadata, "preservedMessages"):
            self._preserved[listed["anchorUuid"]] = list(map(str, listed["uuids"]))
        elif segment := at(metadata, "preservedSegment"):
            # This dict serves as an ordered set, which ends the walk if the parents form a loop.
            uuids: dict[str, None] = {}
            uuid = segment["tailUuid"]
            while uuid in self._contents_by_uuid and uuid not in uuids:
                uuids[uuid] = None
                if uuid == segment["headUuid"]:
                    self._preserved[segment["anchorUuid"]] = list(reversed(uuids))
                    return
                uuid = self._contents_by_uuid[uuid].parent_uuid

    def _with_preserved(self, uuid: str, history: _History) -> _History:
        """Return the history after a line, followed by any messages that a compaction kept after it."""
        uuids = self._preserved.pop(uuid, None)
        if not uuids:
            return history
        items = []
        for kept in uuids:
            if content := self._contents_by_uuid.get(kept):
                items += content.items
        extended = _History(extend(history.tip(), items), history.time_ns)
        # The next line may name the last kept message as its parent.
        self._history_by_uuid[uuids[-1]] = extended
        return extended

    def _read_progress(self, line: Line) -> None:
        """Read a subagent's message that is wrapped in a progress line of its parent's log."""
        data = line["data"]
        subagent = str(data.get("agentId") or line.get("parentToolUseID"))
        entry = data["message"]
        if entry.get("type") in ("user", "assistant"):
            # The same subagent may also have sidechain lines, whose history must be kept apart.
            key = f"progress of {subagent}"
            before = self._latest_history.get(key) or _History()
            self._latest_history[key] = self._read_message(
                entry, before, line=line, subagent=subagent, source=_FROM_PROGRESS
            )

    def _read_message(
        self, entry: Line, before: _History, *, line: Line, subagent: str | None, source: int
    ) -> _History:
        """Return the history after a message. `entry` is the line itself, or what a progress line wraps."""
        message = entry["message"]
        time_ns = timestamp_ns(entry.get("timestamp") or line.get("timestamp"))
        if message.get("model") == "<synthetic>":  # Claude Code wrote this answer itself, with no call.
            return before
        items = self._itemizer.message({"role": entry["type"], "content": message.get("content")})
        self._remember(entry, items)
        if entry["type"] == "user":
            return self._add_user_items(entry, items, before, time_ns)
        key = str(message.get("id") or entry.get("requestId") or entry["uuid"])
        step = self._steps.get((subagent, source, key))
        block_types = _special_block_types(message, source)
        if step:
            block_types |= step.special_block_types
        usage = self._read_usage(message, block_types)
        if step is None:
            step = _Step(
                key=key,
                prompt=before.tip(),
                start_ns=sent_at(before.asked_ns(), time_ns),
                labels=self._labels(line, subagent),
                source=source,
                version=label(line.get("version")),
                model=label(message.get("model")),
            )
            self._steps[subagent, source, key] = step
        step.special_block_types = block_types
        step.add_answer_line(items, usage, time_ns, has_stopped=bool(message.get("stop_reason")))
        self._changed_steps[step] = None
        return _History(step, time_ns)

    def _read_usage(self, message: Line, block_types: frozenset[str]) -> Usage:
        """Return the usage of an answer that has blocks of these types, though this line holds only one of them."""
        outline = message | {"content": [{"type": block_type} for block_type in block_types]}
        # About half of all answer lines have the same outline as the one before.
        if outline != self._last_outline:
            self._last_usage = Usage.from_response(outline, api="anthropic_messages")
            self._last_outline = outline
        return self._last_usage

    def _add_user_items(self, entry: Line, items: list[Item], before: _History, time_ns: int) -> _History:
        """Return the history after a user line. Tool results join the step that asked for them."""
        if entry.get("isCompactSummary"):
            items = [Item("compaction", item.digest, item.tokens) for item in items]
        step = before.last
        if isinstance(step, _Step) and any(item.kind == "tool_result" for item in items):
            step.results += [item for item in items if item not in step.results]
            step.results_ns = max(step.results_ns, time_ns)
            return before
        return _History(extend(before.tip(), items), time_ns)

    def _clear_results(self, before: _History, call_ids: list[str]) -> _History:
        """Return the history with these tool calls' results replaced by a note, and their media removed."""
        cleared_ids = set(call_ids)
        items = []
        for item in items_of(before.tip()):
            if item.kind not in ("tool_result", "media") or item.tool_call_id not in cleared_ids:
                items.append(item)
            elif item.kind == "tool_result":
                note = self._itemizer.item(
                    "tool_result",
                    _CLEARED_TEXT,
                    tool=item.tool,
                    call_id=item.tool_call_id,
                    target=item.target,
                )
                items.append(note)
        return _History(extend(None, items), before.asked_ns())

    def _labels(self, line: Line, subagent: str | None) -> dict[str, str | None]:
        session = str(line.get("sessionId") or "unknown")
        if subagent is None:
            return {"conversation": session}
        return {
            "conversation": f"{session}/{subagent}",
            "parent_conversation": session,
            "agent": "subagent",
        }


def _special_block_types(message: Line, source: int) -> frozenset[str]:
    block_types = {at(block, "type") for block in message.get("content") or ()}
    if source == _FROM_PROGRESS:
        block_types.add("thinking")  # These lines leave it out, so the answer may have had some.
    return frozenset(block_types - _ORDINARY_BLOCKS)


def _recognises(line: Line) -> bool:
    kind = line.get("type")
    if kind in ("user", "assistant"):
        has_id = "uuid" in line or "sessionId" in line
        return has_id and isinstance(line.get("message"), dict)
    return kind in _OTHER_TYPES and any(key in line for key in ("sessionId", "leafUuid", "snapshot"))


def _folders(home: Path, environment: Mapping[str, str]) -> list[Path]:
    names = [name.strip() for name in environment.get("CLAUDE_CONFIG_DIR", "").split(",")]
    config_folders = [Path(name) for name in names if name]
    if not config_folders:
        config_folders = [home / ".claude", home / ".config/claude"]
    return [folder / "projects" for folder in config_folders]


FORMAT = LogFormat(
    service="claude-code",
    title="Claude Code",
    recognises=_recognises,
    reader=ClaudeCodeReader,
    folders=_folders,
)
