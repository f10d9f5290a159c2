"""Reads Codex's logs.

The lines hold the items of OpenAI's Responses API in order. After each answer comes a running total of tokens or,
in newer versions, also a usage record. Codex calls a conversation a thread.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from lanescope.prompts.digests import utf8
from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node, extend, items_of
from lanescope.providers.reports import at, tier_of
from lanescope.providers.usage import Usage
from lanescope.telemetry.records import CallRecord
from lanescope_collector.ingest import compression
from lanescope_collector.ingest.files import FileContent
from lanescope_collector.ingest.logs.calls import (
    BAD_FIELD_ERRORS,
    Line,
    LogFormat,
    LoggedCall,
    UnknownLine,
    call_record,
    label,
    sent_at,
    timestamp_ns,
)

_TYPES = {"session_meta", "turn_context", "response_item", "event_msg", "compacted", "token_usage_record"}
_OTHER_TYPES = {
    "world_state", "inter_agent_communication", "inter_agent_communication_metadata", "retained_context",
    "security_risk_score", "realtime_item", "agent_message",
}  # fmt: skip
_NEVER_SENT = {"ghost_snapshot"}
_ANSWER_KINDS = {"assistant", "thinking", "tool_call"}
_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
# Codex cuts a tool's output by this count, and allows a fifth more than its policy says.
_BYTES_PER_TOKEN = 4
_TRUNCATION_MARGIN = 1.2
_LOG_FOLDERS = ("sessions", "archived_sessions")
_MAX_EARLIER_LOGS = 32
_is_rollout_id = re.compile(r"[\w-]{8,80}").fullmatch
_FORK_COPY_NS = 10**9  # A fork copies its parent's lines at once, and no real call ends this soon.


class _Tokens(Struct, frozen=True):
    input: int = 0
    output: int = 0

    @classmethod
    def from_counts(cls, counts: Line) -> "_Tokens":
        return cls(input=int(counts.get("input_tokens") or 0), output=int(counts.get("output_tokens") or 0))

    def __add__(self, other: "_Tokens") -> "_Tokens":
        return _Tokens(input=self.input + other.input, output=self.output + other.output)

    def key_text(self) -> str:
        """Return these counts as they are written in a call's key, which must not change."""
        return f"({self.input}, {self.output})"


class _Request(Struct):
    """The prompt of a call, when it was sent, and when the last item of its answer was logged."""

    prompt: Node | None
    start_ns: int
    end_ns: int


class _Thread:
    """What the log says about its own thread. `meta` is from the first `session_meta` line, and never replaced."""

    def __init__(self) -> None:
        self.meta: Line = {}
        self.start_ns = 0
        self.ancestor_ids: list[str] = []
        self.model: Any = None
        self.tier: str | None = None

    def add_ancestors(self, meta: Line) -> None:
        thread_ids = [meta.get("forked_from_id"), _parent_id(meta)]
        if self.meta:
            # Any `session_meta` line after the first was copied from an ancestor.
            thread_ids.append(meta.get("id"))
        for thread_id in thread_ids:
            if isinstance(thread_id, str) and thread_id != self.meta.get("id"):
                self.ancestor_ids.append(thread_id)

    def possible_callers(self, time_ns: int) -> list[Any]:
        """Return the ids of the threads that may have made a call that was logged at this time, likeliest first."""
        if self.ancestor_ids and time_ns - self.start_ns < _FORK_COPY_NS:
            return self.ancestor_ids
        return [self.meta.get("id"), *self.ancestor_ids]

    def record(self, usage: Usage) -> CallRecord:
        parent_id = _parent_id(self.meta)
        return call_record(
            usage,
            provider=self.meta.get("model_provider") or "openai",
            model=self.model,
            conversation=self.meta.get("id"),
            parent_conversation=parent_id,
            agent="subagent" if parent_id else None,
        )


class _History:
    """The items that Codex would send next.

    `awaiting_usage` is the request behind the latest answer, from the answer's first item until its usage is logged.
    """

    def __init__(self) -> None:
        self.awaiting_usage: _Request | None = None
        self._tip: Node | None = None
        self._asked_ns = 0
        self._instructions: Node | None = None
        # Until a line shows where the instructions are sent, they are assumed to come first.
        self._instructions_assumed_first = False
        self._tips_before_turns: list[Node | None] = []

    def set_instructions(self, item: Item) -> None:
        self._instructions = Node(None, item)
        self._restart([])

    def add(self, items: list[Item], time_ns: int) -> None:
        is_answer = any(item.kind in _ANSWER_KINDS for item in items)
        if not is_answer:
            self._asked_ns = time_ns
        else:
            self.awaiting_usage = self.request_answered_at(time_ns)
            self.awaiting_usage.end_ns = time_ns
        self._extend(items)

    def request_answered_at(self, time_ns: int) -> _Request:
        return self.awaiting_usage or _Request(self._tip, sent_at(self._asked_ns, time_ns), time_ns)

    def compact(self, items: list[Item], time_ns: int) -> None:
        self._restart(items)
        self._asked_ns = time_ns
        self.awaiting_usage = None
        self._tips_before_turns = []

    def start_turn(self) -> None:
        self._tips_before_turns.append(self._tip)
        self.awaiting_usage = None  # An answer that was cut off never gets its usage.

    def roll_back(self, turns: int) -> None:
        if 0 < turns <= len(self._tips_before_turns):
            self._tip = self._tips_before_turns[-turns]
            del self._tips_before_turns[-turns:]

    def _restart(self, items: list[Item]) -> None:
        self._tip = self._instructions
        self._instructions_assumed_first = self._instructions is not None
        self._extend(items)

    def _extend(self, items: list[Item]) -> None:
        instructions = self._instructions
        if instructions and self._instructions_assumed_first and instructions.item in items:
            # Newer versions log the instructions again, as a developer message in the place where they are sent.
            self._instructions_assumed_first = False
            others = [item for item in items_of(self._tip) if item != instructions.item]
            self._tip = extend(None, others)
        self._tip = extend(self._tip, items)


class CodexReader:
    """Makes a call of each answer's usage.

    Calls come from running totals until the first usage record, and only from usage records after it.
    """

    def __init__(self, itemizer: Itemizer, path: Path | None, later_logs: int = 0) -> None:
        """`later_logs` counts the logs that continue this one, for which it is being read."""
        self._itemizer = itemizer
        self._path = path
        self._later_logs = later_logs
        self._output_limit_bytes: int | None = None
        self._thread = _Thread()
        self._history = _History()
        self._running_total = _Tokens()
        self._has_usage_records = False
        self._response_ids: set[str] = set()
        self._last_call: LoggedCall | None = None
        self._calls: list[LoggedCall] = []

    def read(self, line: Line) -> None:
        kind = line.get("type")
        payload = line.get("payload")
        time_ns = timestamp_ns(line.get("timestamp"))
        if kind in _OTHER_TYPES:
            return
        if kind not in _TYPES or not isinstance(payload, dict):
            raise UnknownLine
        if kind == "session_meta":
            self._read_session(payload, time_ns)
        elif kind == "turn_context":
            self._thread.model = payload.get("model") or self._thread.model
            self._output_limit_bytes = _limit_bytes(payload.get("truncation_policy"))
        elif kind == "response_item" and payload.get("type") not in _NEVER_SENT:
            self._history.add(self._itemizer.message(self._as_sent(line)), time_ns)
        elif kind == "compacted":
            self._history.compact(self._compacted_items(payload), time_ns)
        elif kind == "token_usage_record":
            self._read_usage_record(payload, time_ns)
        elif kind == "event_msg":
            self._read_event(payload, time_ns)

    def take(self) -> list[LoggedCall]:
        calls = self._calls
        self._calls = []
        return calls

    def _read_session(self, payload: Line, time_ns: int) -> None:
        self._thread.add_ancestors(payload)
        if self._thread.meta:  # A fork repeats its ancestors' first lines.
            return
        self._thread.meta = payload
        self._thread.start_ns = time_ns
        text = at(payload, "base_instructions", "text") or payload.get("base_instructions")
        if isinstance(text, str):
            self._history.set_instructions(self._itemizer.item("system", text))
        if base := payload.get("history_base"):
            self._continue_earlier_log(base)

    def _continue_earlier_log(self, base: Line) -> None:
        """Take over the history of the log that this one continues, after a revert or a fork that copied nothing."""
        path = _find_log(self._path, base["thread_id"])
        if path is None or self._later_logs >= _MAX_EARLIER_LOGS:
            return
        earlier = CodexReader(self._itemizer, path, self._later_logs + 1)
        unread_bytes = base["end_byte_offset"]
        # Its own calls and problems are reported when it is read for itself.
        with suppress(*compression.ERRORS), path.open("rb") as file:
            stream = FileContent(file).buffered()
            while unread_bytes > 0 and (text := stream.readline(unread_bytes)):
                unread_bytes -= len(text)
                with suppress(UnknownLine, *BAD_FIELD_ERRORS):
                    earlier.read(json.loads(text))
        self._history = earlier._history
        self._history.awaiting_usage = None
        self._thread.model = earlier._thread.model
        self._output_limit_bytes = earlier._output_limit_bytes

    def _as_sent(self, line: Line) -> Line:
        """Return a line's item as the model got it. The log has a tool's whole output, whose middle is cut out."""
        item: Line = line["payload"]
        limit_bytes = self._output_limit_bytes
        if own_limit := at(line, "metadata", "fallback_token_limit_override"):
            limit_bytes = _BYTES_PER_TOKEN * int(own_limit)
        if item.get("type") not in _OUTPUT_TYPES or not limit_bytes:
            return item
        return item | {"output": _cut_output(item.get("output"), limit_bytes)}

    def _compacted_items(self, payload: Line) -> list[Item]:
        """Return the history that a compaction leaves, with its summary as a `compaction` item."""
        items: list[Item] = []
        for message in payload.get("replacement_history") or ():
            items += self._itemizer.message(message)
        if any(item.kind == "compaction" for item in items):
            return items
        summary_text = payload.get("message")
        if items and summary_text:
            # A local compaction ends its history with the summary, as a user message.
            summary = items.pop()
        else:
            text = str(summary_text or "")
            summary = self._itemizer.item("compaction", text)
        return [*items, Item("compaction", summary.digest, summary.tokens)]

    def _read_event(self, payload: Line, time_ns: int) -> None:
        kind = payload.get("type")
        if kind == "token_count" and at(payload, "info", "total_token_usage"):
            self._read_running_total(payload["info"], time_ns)
        elif kind == "thread_settings_applied":
            self._thread.tier = tier_of(at(payload, "thread_settings", "service_tier"))
        elif kind == "task_started":
            self._history.start_turn()
        elif (
            kind == "task_complete" and at(payload, "error", "codex_error_info") == "context_window_exceeded"
        ):
            self._add_overflow(time_ns)
        elif kind == "thread_rolled_back":
            self._history.roll_back(payload.get("num_turns", 0))

    def _read_running_total(self, info: Line, time_ns: int) -> None:
        previous_total = self._running_total
        self._running_total = _Tokens.from_counts(info["total_token_usage"])
        # Codex also repeats an unchanged total when no call was made.
        if self._running_total != previous_total and not self._has_usage_records:
            self._add_call(info.get("last_token_usage") or {}, time_ns)

    def _read_usage_record(self, payload: Line, time_ns: int) -> None:
        counts = payload.get("usage")
        response_id = label(payload.get("response_id"))
        if not counts or response_id in self._response_ids:
            return
        if response_id:
            self._response_ids.add(response_id)
        is_first_record = not self._has_usage_records
        self._has_usage_records = True
        tokens = _Tokens.from_counts(counts)
        if is_first_record and self._repeats_last_call(tokens):
            return  # This call's running total came before its record, so the call has been added already.
        self._running_total += tokens
        self._add_call(counts, time_ns, response_id)

    def _repeats_last_call(self, tokens: _Tokens) -> bool:
        if self._last_call is None or self._history.awaiting_usage:
            return False
        record = self._last_call.record
        return tokens.input == record.input_tokens and tokens.output == record.output_tokens

    def _add_overflow(self, time_ns: int) -> None:
        is_copied = self._thread.possible_callers(time_ns)[0] != self._thread.meta.get("id")
        if is_copied:
            return
        record = self._thread.record(Usage())
        record.error = "context_overflow"
        request = self._history.request_answered_at(time_ns)
        call = LoggedCall(
            key=f"{self._thread.meta.get('id')} overflow {time_ns}",
            start_ns=request.start_ns,
            end_ns=time_ns,
            record=record,
            tip=request.prompt,
            version=label(self._thread.meta.get("cli_version")),
            folder=label(self._thread.meta.get("cwd")),
        )
        self._calls.append(call)

    def _add_call(self, counts: Line, time_ns: int, response_id: str | None = None) -> None:
        if not counts.get("input_tokens"):
            return
        usage = Usage(
            input_tokens=counts["input_tokens"],
            output_tokens=counts.get("output_tokens"),
            cache_read_tokens=counts.get("cached_input_tokens"),
            cache_write_tokens=counts.get("cache_write_input_tokens") or 0,
            reasoning_tokens=counts.get("reasoning_output_tokens"),
            response_id=response_id,
            service_tier=self._thread.tier,
        )
        record = self._thread.record(usage)
        # A copied call has a new time and no id, so its key is its thread, the running total and its own tokens.
        tokens_text = f"{self._running_total.key_text()} {_Tokens.from_counts(counts).key_text()}"
        keys = [f"{thread_id} {tokens_text}" for thread_id in self._thread.possible_callers(time_ns)]
        request = self._history.request_answered_at(time_ns)
        self._last_call = LoggedCall(
            key=keys[0],
            copy_of=tuple(keys[1:]),
            start_ns=request.start_ns,
            # The usage may be logged only after the answer's tools have run.
            end_ns=request.end_ns,
            record=record,
            tip=request.prompt,
            version=label(self._thread.meta.get("cli_version")),
            folder=label(self._thread.meta.get("cwd")),
        )
        self._calls.append(self._last_call)
        self._history.awaiting_usage = None


def _limit_bytes(policy: Any) -> int | None:
    """Return the most of a tool's output that a turn's truncation policy lets the model see."""
    limit = at(policy, "limit")
    if not limit:
        return None
    bytes_per_unit = _BYTES_PER_TOKEN if policy.get("mode") == "tokens" else 1
    return round(_TRUNCATION_MARGIN * bytes_per_unit * int(limit))


def _cut_output(output: Any, limit_bytes: int) -> Any:
    """Return a tool's output, which is a text or a list of parts, with no more than `limit_bytes` of text."""
    if isinstance(output, str):
        return _cut_middle(output, limit_bytes)
    if not isinstance(output, list):
        return output
    parts = []
    for part in output:
        text = at(part, "text")
        if isinstance(text, str):
            part = part | {"text": _cut_middle(text, limit_bytes)}
            limit_bytes = max(0, limit_bytes - len(utf8(text)))
        parts.append(part)
    return parts


def _cut_middle(text: str, limit_bytes: int) -> str:
    data = utf8(text)
    if len(data) <= limit_bytes:
        return text
    half = limit_bytes // 2
    return (data[:half] + data[len(data) - half :]).decode(errors="ignore")


def _find_log(near: Path | None, rollout_id: str) -> Path | None:
    """Return the log with this id in its name: in Codex's folders, if `near` is in one, and otherwise beside `near`."""
    if near is None or not _is_rollout_id(rollout_id):
        return None
    pattern = f"*{rollout_id}.jsonl*"
    found = list(near.parent.glob(pattern))
    for parent in near.absolute().parents:
        if parent.name in _LOG_FOLDERS and not found:
            for name in _LOG_FOLDERS:
                found += parent.with_name(name).rglob(pattern)
    return next((path for path in found if path.is_file() and path != near), None)


def _parent_id(meta: Line) -> Any:
    """Return the id of the thread that started this one as a subagent, if any did."""
    spawned_by = at(meta, "source", "subagent", "thread_spawn", "parent_thread_id")
    return spawned_by or meta.get("parent_thread_id")


def _recognises(line: Line) -> bool:
    return line.get("type") in _TYPES and isinstance(line.get("payload"), dict)


def _folders(home: Path, environment: Mapping[str, str]) -> list[Path]:
    root = Path(environment.get("CODEX_HOME") or home / ".codex")
    return [root / name for name in _LOG_FOLDERS]


FORMAT = LogFormat(
    service="codex",
    title="Codex",
    recognises=_recognises,
    reader=CodexReader,
    folders=_folders,
)
