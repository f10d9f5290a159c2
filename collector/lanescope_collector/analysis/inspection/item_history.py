"""What a conversation has lost by one of its calls, and since when."""

from collections import Counter
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any

from msgspec import Struct

from lanescope.prompts.tree import items_of
from lanescope.selection.candidate import Candidate
from lanescope_collector.analysis.inspection.candidate_outcomes import CandidateOutcome
from lanescope_collector.analysis.queries import render
from lanescope_collector.store.reader import Reader

MOST_GROUPS = 12
LOOK_BACK = timedelta(days=7)  # How far back the allocations of a conversation are looked for.
_LANE_KINDS = {"instructions": "system", "tools": "tool_schema"}


class ItemHistory(Struct, frozen=True):
    """A candidate or an observed item, at one call."""

    id: str
    kind: str
    tool: str | None
    tool_call_ids: tuple[str, ...]
    tokens: int  # Whole.
    fate: str  # sent, shortened, cleared or dropped; for an observed item, sent, replaced, compacted or gone.
    since_call: int | None = None  # Counted from 1 in its conversation.
    since: datetime | None = None

    def sentence(self, *, applied: bool = True) -> str:
        what = (
            f"The {self.kind.replace('_', ' ')}"
            + f" of {self.tool}" * bool(self.tool)
            + f" ({self.tokens:,} tokens)"
        )
        if not applied:
            return f"{what} would have been {'sent whole' if self.fate == 'sent' else self.fate}."
        if self.fate == "sent":
            return f"{what} was sent whole. The model had it."
        when = f" at call {self.since_call:,}, {self.since:%Y-%m-%d %H:%M:%S} UTC" if self.since else ""
        how = {
            "compacted": "lost in a compaction",
            "gone": "left out by the agent",
            "replaced": "replaced by the agent",
        }
        return f"{what} was {how.get(self.fate, self.fate)}{when}. The model did not have it whole."


def allocated(
    reader: Reader, request: dict[str, Any], candidates: list[Candidate], steps: list[CandidateOutcome]
) -> list[ItemHistory]:
    outcomes = {step.id: step.outcome for step in steps}
    losses = {}
    if request["conversation"] and any(outcome != "sent" for outcome in outcomes.values()):
        names = {name: request[name] for name in ("service", "conversation", "start_ns", "shadow")}
        rows = reader.rows(
            render("first_losses", first=request["time"] - LOOK_BACK, last=request["time"], **names)
        )
        losses = {(row["candidate_id"], row["dropped"]): (row["number"], row["time"]) for row in rows}
    held = []
    for each in candidates:
        fate = outcomes[each.id] if outcomes[each.id] in ("sent", "shortened", "cleared") else "dropped"
        step = each.step
        kind = step.kind if step else _LANE_KINDS.get(each.lane, each.lane)
        tool = (
            ", ".join(dict.fromkeys(step.tools))
            if step
            else each.id.removeprefix("tool:") * (each.lane == "tools")
        )
        since = losses.get((each.id, fate == "dropped"), ()) if fate != "sent" else ()
        held.append(
            ItemHistory(
                each.id,
                kind,
                tool or None,
                step.call_ids if step else (),
                each.token_count.tokens,
                fate,
                *since,
            )
        )
    return held


def observed(reader: Reader, call: dict[str, Any]) -> list[ItemHistory]:
    calls = reader.rows(
        render("thread_calls", at=call["time"], id=call["call_id"], start_ns=call["start_ns"])
    )
    if not calls or (node := calls[-1]["prompt_node"]) is None:
        return []
    prompt = items_of(reader.store.nodes.load([node]).get(node))
    digests = {item.digest for item in prompt}
    slots = {(item.kind, item.tool_call_id) for item in prompt}
    numbers = {row["time"]: number for number, row in enumerate(calls)}
    held = []
    for index, row in enumerate(
        reader.rows(render("thread_items", thread=calls[-1]["thread"], at=call["time"]))
    ):
        name = row["tool_call_id"]
        fate = "sent"
        since = list[Any]()
        if row["digest"] not in digests:
            number = min(numbers.get(row["last_time"], len(calls)) + 1, len(calls) - 1)
            replaced = name and (row["kind"], name) in slots
            fate = "replaced" if replaced else "compacted" if calls[number]["compacted"] else "gone"
            since = [number + 1, calls[number]["time"]]
        held.append(
            ItemHistory(
                f"item:{index + 1}",
                row["kind"],
                row["tool"],
                (name,) if name else (),
                row["tokens"],
                fate,
                *since,
            )
        )
    return held


def grouped(items: list[ItemHistory]) -> list[dict[str, Any]]:
    """A screenful: what was lost at each call, oldest first, and then what was sent."""

    def key(item: ItemHistory) -> tuple[bool, int, str]:
        return item.fate == "sent", item.since_call or 0, item.fate

    groups = [list(members) for _, members in groupby(sorted(items, key=key), key)]
    older = [item for group in groups[:-MOST_GROUPS] for item in group]
    groups = groups[-MOST_GROUPS:]
    merged = [
        [item for item in older if item.fate == fate] for fate in dict.fromkeys(item.fate for item in older)
    ]
    return [_row(group) for group in merged + groups]


def _row(items: list[ItemHistory]) -> dict[str, Any]:
    first = items[0]
    last = items[-1]
    sizes = Counter[str]()
    counts = Counter[str]()
    for item in items:
        name = " ".join(
            filter(None, (item.tool if item.kind != "tool_schema" else None, item.kind.removeprefix("tool_")))
        )
        sizes[name] += item.tokens
        counts[name] += 1
    named = [f"{name} ×{counts[name]}" if counts[name] > 1 else name for name, _ in sizes.most_common(3)]
    calls = first.since_call and f"{first.since_call}" + f" to {last.since_call}" * (
        first.since_call != last.since_call
    )
    return {
        "fate": first.fate,
        "since_call": calls,
        "since": first.since,
        "items": len(items),
        "tokens": sizes.total(),
        "largest": ", ".join(named) + ", …" * (len(sizes) > 3),
    }
