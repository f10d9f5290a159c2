"""This module works out which items a conversation had lost by one of its calls, and when."""

from collections import Counter
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from msgspec import Struct

from lanescope.prompts.tree import items_of
from lanescope.selection.candidate import Candidate
from lanescope_collector.analysis.inspection.candidate_outcomes import KEPT_OUTCOMES, CandidateOutcome
from lanescope_collector.analysis.queries import render
from lanescope_collector.store.reader import Reader
from lanescope_collector.wording import timestamp

MAX_GROUPS = 12
LOOK_BACK = timedelta(days=7)  # How far back the allocations of a conversation are looked for.
_LANE_KINDS = {"instructions": "system", "tools": "tool_schema"}
_MAX_KINDS_NAMED = 3
_FATE_PHRASES = {
    "compacted": "lost in a compaction",
    "gone": "left out by the agent",
    "replaced": "replaced by the agent",
}


class ItemHistory(Struct, frozen=True):
    """This records what had become of a candidate or an observed item by one call."""

    id: str
    kind: str
    tool: str | None
    tool_call_ids: tuple[str, ...]
    tokens: int  # Its full size.
    # A candidate is sent, shortened, cleared or dropped. An observed item is sent, replaced, compacted or gone.
    fate: str
    since_call: int | None = None  # The call that first lacked the full item, counted from 1.
    since: datetime | None = None

    def sentence(self, *, applied: bool = True) -> str:
        """Describe the item's fate. `applied` says whether the model was really sent this selection."""
        subject = "The " + self.kind.replace("_", " ")
        if self.tool:
            subject += f" of {self.tool}"
        subject += f" ({self.tokens:,} tokens)"
        if not applied:
            fate = "sent whole" if self.fate == "sent" else self.fate
            return f"{subject} would have been {fate}."
        if self.fate == "sent":
            return f"{subject} was sent whole. The model had it."
        fate = _FATE_PHRASES.get(self.fate, self.fate)
        if self.since:
            fate += f" at call {self.since_call:,}, {timestamp(self.since)}"
        return f"{subject} was {fate}. The model did not have it whole."


def from_allocation(
    reader: Reader, request: dict[str, Any], candidates: list[Candidate], steps: list[CandidateOutcome]
) -> list[ItemHistory]:
    """Return the history of each candidate that an allocation was offered."""
    outcomes = {step.id: step.outcome for step in steps}
    first_losses = {}
    if request["conversation"] and any(outcome != "sent" for outcome in outcomes.values()):
        query = render(
            "first_losses",
            first=request["time"] - LOOK_BACK,
            last=request["time"],
            service=request["service"],
            conversation=request["conversation"],
            start_ns=request["start_ns"],
            shadow=request["shadow"],
        )
        first_losses = {(row["candidate_id"], row["dropped"]): row for row in reader.rows(query)}

    histories = []
    for candidate in candidates:
        outcome = outcomes[candidate.id]
        fate = outcome if outcome in KEPT_OUTCOMES else "dropped"
        loss = None
        if fate != "sent":
            loss = first_losses.get((candidate.id, fate == "dropped"))
        step = candidate.step
        histories.append(
            ItemHistory(
                id=candidate.id,
                kind=step.kind if step else _LANE_KINDS.get(candidate.lane, candidate.lane),
                tool=_tool_names(candidate) or None,
                tool_call_ids=step.call_ids if step else (),
                tokens=candidate.token_count.tokens,
                fate=fate,
                since_call=loss["number"] if loss else None,
                since=loss["time"] if loss else None,
            )
        )
    return histories


def _tool_names(candidate: Candidate) -> str:
    """Return the tools that a candidate calls or defines, separated by commas."""
    if candidate.step:
        return ", ".join(dict.fromkeys(candidate.step.tools))
    if candidate.lane == "tools":
        return candidate.id.removeprefix("tool:")
    return ""


def from_call(reader: Reader, call: dict[str, Any]) -> list[ItemHistory]:
    """Return the history of each item that the conversation had held up to this call."""
    calls = reader.rows(
        render("thread_calls", at=call["time"], id=call["call_id"], start_ns=call["start_ns"])
    )
    if not calls:
        return []
    node = calls[-1]["prompt_node"]
    if node is None:
        return []
    prompt = items_of(reader.store.nodes.load([node]).get(node))
    sent_digests = {item.digest for item in prompt}
    sent_tool_items = {(item.kind, item.tool_call_id) for item in prompt}
    call_index_by_time = {row["time"]: index for index, row in enumerate(calls)}
    last_index = len(calls) - 1

    rows = reader.rows(render("thread_items", thread=calls[-1]["thread"], at=call["time"]))
    histories = []
    for number, row in enumerate(rows, start=1):
        tool_call_id = row["tool_call_id"]
        fate = "sent"
        since_call = None
        since = None
        if row["digest"] not in sent_digests:
            # The item was lost at the call after the last one that held it, and at this call at the latest.
            last_held_index = call_index_by_time.get(row["last_time"], last_index)
            lost_index = min(last_held_index + 1, last_index)
            since_call = lost_index + 1
            since = calls[lost_index]["time"]
            if tool_call_id and (row["kind"], tool_call_id) in sent_tool_items:
                fate = "replaced"
            elif calls[lost_index]["compacted"]:
                fate = "compacted"
            else:
                fate = "gone"
        histories.append(
            ItemHistory(
                id=f"item:{number}",
                kind=row["kind"],
                tool=row["tool"],
                tool_call_ids=(tool_call_id,) if tool_call_id else (),
                tokens=row["tokens"],
                fate=fate,
                since_call=since_call,
                since=since,
            )
        )
    return histories


def summarise_by_call(items: list[ItemHistory]) -> list[dict[str, Any]]:
    """Summarize the items in a few rows: what was lost at each call, oldest first, then what was sent."""

    def key(item: ItemHistory) -> tuple[bool, int, str]:
        return item.fate == "sent", item.since_call or 0, item.fate

    groups = [list(members) for _, members in groupby(sorted(items, key=key), key)]
    # To keep the table short, the oldest groups merge into one for each fate.
    older_by_fate: dict[str, list[ItemHistory]] = {}
    for group in groups[:-MAX_GROUPS]:
        older_by_fate.setdefault(group[0].fate, []).extend(group)
    shown = [*older_by_fate.values(), *groups[-MAX_GROUPS:]]
    return [_summarize_group(group) for group in shown]


def _summarize_group(items: list[ItemHistory]) -> dict[str, Any]:
    first = items[0]
    last = items[-1]
    sizes = Counter[str]()
    counts = Counter[str]()
    for item in items:
        words = [item.kind.removeprefix("tool_")]
        if item.tool and item.kind != "tool_schema":
            words.insert(0, item.tool)
        name = " ".join(word for word in words if word)
        sizes[name] += item.tokens
        counts[name] += 1

    largest = []
    for name, _ in sizes.most_common(_MAX_KINDS_NAMED):
        largest.append(f"{name} ×{counts[name]}" if counts[name] > 1 else name)
    if len(sizes) > _MAX_KINDS_NAMED:
        largest.append("…")

    calls = None
    if first.since_call:
        calls = str(first.since_call)
        if last.since_call != first.since_call:
            calls += f" to {last.since_call}"
    return {
        "fate": first.fate,
        "since_call": calls,
        "since": first.since,
        "items": len(items),
        "tokens": sizes.total(),
        "largest": ", ".join(largest),
    }
