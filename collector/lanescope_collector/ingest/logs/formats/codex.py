"""Codex. Its lines hold Responses items in order, and after each answer a running total of tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node, extend, items_of
from lanescope.providers.reports import at, tier_of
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

_TYPES = {"session_meta", "turn_context", "response_item", "event_msg", "compacted", "token_usage_record"}
_OTHER_TYPES = {"world_state", "inter_agent_communication", "inter_agent_communication_metadata"}
_NEVER_SENT = {"ghost_snapshot"}
_ANSWERS = {"assistant", "thinking", "tool_call"}
_REPLAY_NS = 10**9  # A fork copies its parent's lines at once, and no real call ends this soon.


class CodexReader:
    def __init__(self, itemizer: Itemizer) -> None:
        self._itemizer = itemizer
        self._meta: Line = {}
        self._began_ns = 0
        self._ancestors: list[str] = []
        self._model: Any = None
        self._tier: str | None = None
        self._system: Node | None = None  # The instructions in the log's first line.
        self._system_is_assumed = False  # They lead the history only because no line has placed them.
        self._tip: Node | None = None
        self._asked_ns = 0
        self._open: tuple[Node | None, int] | None = (
            None  # The prompt and start of an answer not yet counted.
        )
        self._turns: list[Node | None] = []  # The history before each of the user's turns.
        self._total = (0, 0)
        self._has_records = False
        self._responses: set[str] = set()
        self._last: LoggedCall | None = None
        self._calls: list[LoggedCall] = []

    def read(self, line: Line) -> None:
        kind = line.get("type")
        payload = line.get("payload")
        time_ns = moment(line.get("timestamp"))
        if kind in _OTHER_TYPES:
            return
        if kind not in _TYPES or not isinstance(payload, dict):
            raise UnknownLine
        if kind == "session_meta":
            self._session(payload, time_ns)
        elif kind == "turn_context":
            self._model = payload.get("model") or self._model
        elif kind == "response_item" and payload.get("type") not in _NEVER_SENT:
            self._add(self._itemizer.message(payload), time_ns)
        elif kind == "compacted":
            self._compact(payload, time_ns)
        elif kind == "token_usage_record":
            self._record(payload, time_ns)
        elif kind == "event_msg":
            self._event(payload, time_ns)

    def take(self) -> list[LoggedCall]:
        calls = self._calls
        self._calls = []
        return calls

    def _session(self, payload: Line, time_ns: int) -> None:
        named = [payload.get("forked_from_id"), _parent(payload), payload.get("id") if self._meta else None]
        self._ancestors += [each for each in named if isinstance(each, str) and each != self._meta.get("id")]
        if self._meta:  # A fork repeats its ancestors' first lines.
            return
        self._meta = payload
        self._began_ns = time_ns
        text = at(payload, "base_instructions", "text") or payload.get("base_instructions")
        if isinstance(text, str):
            self._system = Node(None, self._itemizer.item("system", text))
            self._start_history([])

    def _add(self, items: list[Item], time_ns: int) -> None:
        if not any(item.kind in _ANSWERS for item in items):
            self._asked_ns = time_ns
        elif self._open is None:
            self._open = (self._tip, sent_at(self._asked_ns, time_ns))
        self._extend_history(items)

    def _start_history(self, items: list[Item]) -> None:
        self._tip = self._system
        self._system_is_assumed = self._system is not None
        self._extend_history(items)

    def _extend_history(self, items: list[Item]) -> None:
        if self._system and self._system_is_assumed and self._system.item in items:
            # Newer versions log the instructions again, as a developer message in the place where they are sent.
            self._system_is_assumed = False
            self._tip = extend(None, [item for item in items_of(self._tip) if item != self._system.item])
        self._tip = extend(self._tip, items)

    def _compact(self, payload: Line, time_ns: int) -> None:
        summary = payload.get("message")
        items = [
            item for each in payload.get("replacement_history") or () for item in self._itemizer.message(each)
        ]
        if not any(item.kind == "compaction" for item in items):
            # A local compaction ends its history with the summary, as a message of the user's.
            last = items.pop() if items and summary else self._itemizer.item("compaction", str(summary or ""))
            items.append(Item("compaction", last.digest, last.tokens))
        self._start_history(items)
        self._asked_ns = time_ns
        self._open = None
        self._turns = []

    def _event(self, payload: Line, time_ns: int) -> None:
        kind = payload.get("type")
        if kind == "token_count" and at(payload, "info", "total_token_usage"):
            before = self._total
            self._total = _totals(payload["info"]["total_token_usage"])
            if self._total != before and not self._has_records:
                self._count(payload["info"].get("last_token_usage") or {}, time_ns)
        elif kind == "thread_settings_applied":
            self._tier = tier_of(at(payload, "thread_settings", "service_tier"))
        elif kind == "task_started":
            self._turns.append(self._tip)
            self._open = None  # An answer that was cut off is never counted.
        elif kind == "thread_rolled_back" and 0 < (turns := payload.get("num_turns", 0)) <= len(self._turns):
            self._tip, self._turns = self._turns[-turns], self._turns[:-turns]

    def _record(self, payload: Line, time_ns: int) -> None:
        counts = payload.get("usage")
        response = label(payload.get("response_id"))
        if not counts or response in self._responses:
            return
        if response:
            self._responses.add(response)
        last = self._last
        first = not self._has_records
        self._has_records = True
        if (
            first
            and last
            and not self._open
            and _totals(counts) == (last.record.input_tokens, last.record.output_tokens)
        ):
            return  # Its running total came first, and has been counted.
        self._total = (self._total[0] + _totals(counts)[0], self._total[1] + _totals(counts)[1])
        self._count(counts, time_ns, response)

    def _count(self, counts: Line, time_ns: int, response: str | None = None) -> None:
        if not counts.get("input_tokens"):
            return
        usage = Usage(
            input_tokens=counts["input_tokens"],
            output_tokens=counts.get("output_tokens"),
            cache_read_tokens=counts.get("cached_input_tokens"),
            cache_write_tokens=counts.get("cache_write_input_tokens") or 0,
            reasoning_tokens=counts.get("reasoning_output_tokens"),
            response_id=response,
            service_tier=self._tier,
        )
        own = self._meta.get("id")
        parent = _parent(self._meta)
        record = call_record(
            usage,
            provider=self._meta.get("model_provider") or "openai",
            model=self._model,
            conversation=own,
            parent_conversation=parent,
            agent=parent and "subagent",
            task=folder_name(self._meta.get("cwd")),
        )
        # A copied call has a new time and no id, so it is known by its thread and the running total after it.
        keys = [f"{thread} {self._total} {_totals(counts)}" for thread in (own, *self._ancestors)]
        if self._ancestors and time_ns - self._began_ns < _REPLAY_NS:
            del keys[0]
        tip, start_ns = self._open or (self._tip, sent_at(self._asked_ns, time_ns))
        self._last = LoggedCall(
            key=keys[0],
            copy_of=tuple(keys[1:]),
            start_ns=start_ns,
            end_ns=time_ns,
            record=record,
            tip=tip,
            version=label(self._meta.get("cli_version")),
        )
        self._calls.append(self._last)
        self._open = None


def _totals(counts: Line) -> tuple[int, int]:
    return int(counts.get("input_tokens") or 0), int(counts.get("output_tokens") or 0)


def _parent(meta: Line) -> Any:
    return at(meta, "source", "subagent", "thread_spawn", "parent_thread_id") or meta.get("parent_thread_id")


def _folders(home: Path, environment: Mapping[str, str]) -> list[Path]:
    root = Path(environment.get("CODEX_HOME") or home / ".codex")
    return [root / "sessions", root / "archived_sessions"]


FORMAT = LogFormat(
    service="codex",
    title="Codex",
    recognises=lambda line: line.get("type") in _TYPES and isinstance(line.get("payload"), dict),
    reader=CodexReader,
    folders=_folders,
)
