"""Claude Code. Lines form a tree, and an answer takes a line for each block, each of which repeats the usage."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import Item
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
    folder_name,
    label,
    moment,
    sent_at,
)

# These hold no call. Attachments do reach the model, in a form that the log does not show, so they stay unseen.
_OTHER_TYPES = {
    "agent-color", "agent-name", "agent-setting", "ai-title", "attachment", "attribution-snapshot", "custom-title",
    "file-history-snapshot", "last-prompt", "mode", "permission-mode", "pr-link", "progress", "queue-operation",
    "summary", "system", "tag", "worktree-state",
}  # fmt: skip
_CLEARED = "[Old tool result content cleared]"
# How fully each kind of line tells of a call. Progress lines leave out a subagent's text and thinking.
_PROGRESS, _SIDECHAIN, _MAIN = range(3)


class _Step(Struct, eq=False):
    """One answer, with the results of its tool calls. Those of parallel calls hang from different lines of it."""

    key: str
    prompt: Node | None
    start_ns: int
    names: dict[str, str | None]
    source: int
    version: str | None
    model: str | None
    usage: Usage = Usage()
    end_ns: int = 0
    final: bool = False  # Its output count is more than a placeholder.
    blocks: list[Item] = []
    results: list[Item] = []
    results_ns: int = 0


class _Place(Struct):
    """What has been said up to a line."""

    history: Node | _Step | None = None
    time_ns: int = 0

    def tip(self) -> Node | None:
        step = self.history
        return extend(step.prompt, [*step.blocks, *step.results]) if isinstance(step, _Step) else step

    def asked_ns(self) -> int:
        return max(self.time_ns, self.history.results_ns if isinstance(self.history, _Step) else 0)


class ClaudeCodeReader:
    def __init__(self, itemizer: Itemizer) -> None:
        self._itemizer = itemizer
        self._places: dict[str, _Place] = {}
        self._latest: dict[str | None, _Place] = {}  # By subagent.
        self._steps: dict[tuple[str | None, int, str], _Step] = {}
        self._changed: dict[_Step, None] = {}
        self._task: str | None = None

    def read(self, line: Line) -> None:
        kind = line.get("type")
        self._task = self._task or folder_name(line.get("cwd"))
        subagent = str(line.get("agentId") or "sidechain") if line.get("isSidechain") else None
        place = self._place_before(line, subagent)
        try:
            if kind in ("user", "assistant"):
                place = self._message(line, line, place, subagent, _SIDECHAIN if subagent else _MAIN)
            elif kind == "progress" and at(line, "data", "type") == "agent_progress":
                self._progress(line, line["data"])
            elif line.get("subtype") == "microcompact_boundary":
                place = self._cleared(place, at(line, "microcompactMetadata", "compactedToolIds") or [])
            elif line.get("subtype") == "compact_boundary":
                place = _Place()
            elif kind not in _OTHER_TYPES:
                raise UnknownLine
        finally:  # Whatever it was, later lines may name it as their parent.
            if isinstance(uuid := line.get("uuid"), str):
                self._places[uuid] = place
            if kind in ("user", "assistant", "system"):
                self._latest[subagent] = place

    def take(self) -> Iterator[LoggedCall]:
        steps = self._changed
        self._changed = {}
        for step in steps:
            record = call_record(step.usage, provider="anthropic", model=step.model, **step.names)
            reported = record.output_tokens or 0
            estimate = sum(item.tokens for item in step.blocks)
            if not step.final and estimate > reported and record.input_tokens:
                record.output_tokens = estimate
                record.output_estimated = True
            call = LoggedCall(
                key=step.key,
                start_ns=step.start_ns,
                end_ns=step.end_ns,
                record=record,
                tip=step.prompt,
                revision=step.source << 52 | len(step.blocks) << 32 | min(reported, 2**30) << 1 | step.final,
                version=step.version,
            )
            yield call
            for number, extra in enumerate(step.usage.passes):
                yield replace(call, key=f"{step.key}/{number}", record=describe_pass(record, extra), tip=None)

    def _place_before(self, line: Line, subagent: str | None) -> _Place:
        parent = line.get("parentUuid", "")
        if parent is None:
            return _Place()
        # The parent may have been a torn line.
        return self._places.get(str(parent)) or self._latest.get(subagent) or _Place()

    def _progress(self, line: Line, data: Line) -> None:
        subagent = str(data.get("agentId") or line.get("parentToolUseID"))
        inner = data["message"]
        if inner.get("type") in ("user", "assistant"):
            key = f"progress of {subagent}"
            self._latest[key] = self._message(
                inner, line, self._latest.get(key) or _Place(), subagent, _PROGRESS
            )

    def _message(self, entry: Line, line: Line, before: _Place, subagent: str | None, source: int) -> _Place:
        message = entry["message"]
        time_ns = moment(entry.get("timestamp") or line.get("timestamp"))
        if message.get("model") == "<synthetic>":
            return before
        items = self._itemizer.message({"role": entry["type"], "content": message.get("content")})
        if entry["type"] == "user":
            return self._said(entry, items, before, time_ns)
        key = str(message.get("id") or entry.get("requestId") or entry["uuid"])
        usage = Usage.from_response(message, api="anthropic_messages")
        if (step := self._steps.get((subagent, source, key))) is None:
            step = self._steps[subagent, source, key] = _Step(
                key,
                before.tip(),
                sent_at(before.asked_ns(), time_ns),
                self._names(line, subagent),
                source,
                label(line.get("version")),
                label(message.get("model")),
            )
        step.blocks += [item for item in items if item not in step.blocks]
        step.final |= bool(message.get("stop_reason"))
        if (usage.output_tokens or 0) >= (step.usage.output_tokens or 0):
            step.final |= (usage.output_tokens or 0) > (step.usage.output_tokens or 2**48)
            step.usage = usage
        step.end_ns = max(step.end_ns, min(time_ns, step.start_ns + 3600 * 10**9))
        self._changed[step] = None
        return _Place(step, time_ns)

    def _said(self, entry: Line, items: list[Item], before: _Place, time_ns: int) -> _Place:
        if entry.get("isCompactSummary"):
            items = [Item("compaction", item.digest, item.tokens) for item in items]
        if isinstance(step := before.history, _Step) and any(item.kind == "tool_result" for item in items):
            step.results += [item for item in items if item not in step.results]
            step.results_ns = max(step.results_ns, time_ns)
            return before
        return _Place(extend(before.tip(), items), time_ns)

    def _cleared(self, before: _Place, call_ids: list[str]) -> _Place:
        cleared = set(call_ids)
        items = [
            self._itemizer.item("tool_result", _CLEARED, item.tool, item.tool_call_id, item.target)
            if item.kind == "tool_result" and item.tool_call_id in cleared
            else item
            for item in items_of(before.tip())
            if not (item.kind == "media" and item.tool_call_id in cleared)
        ]
        return _Place(extend(None, items), before.asked_ns())

    def _names(self, line: Line, subagent: str | None) -> dict[str, str | None]:
        session = str(line.get("sessionId") or "unknown")
        if subagent is None:
            return {"conversation": session, "task": self._task}
        child = {"conversation": f"{session}/{subagent}", "parent_conversation": session, "agent": "subagent"}
        return {**child, "task": self._task}


def _recognises(line: Line) -> bool:
    if line.get("type") in ("user", "assistant"):
        return isinstance(line.get("message"), dict) and bool(line.keys() & {"uuid", "sessionId"})
    return line.get("type") in _OTHER_TYPES and bool(line.keys() & {"sessionId", "leafUuid", "snapshot"})


def _folders(home: Path, environment: Mapping[str, str]) -> list[Path]:
    given = [
        Path(each.strip()) for each in environment.get("CLAUDE_CONFIG_DIR", "").split(",") if each.strip()
    ]
    return [folder / "projects" for folder in given or (home / ".claude", home / ".config/claude")]


FORMAT = LogFormat(
    service="claude-code",
    title="Claude Code",
    recognises=_recognises,
    reader=ClaudeCodeReader,
    folders=_folders,
)
