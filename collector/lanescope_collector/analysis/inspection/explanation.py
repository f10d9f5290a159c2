"""One request: each candidate in the order considered, and why it met its fate."""

from datetime import datetime, timedelta
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.allocation import allocate
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.inspection import item_history
from lanescope_collector.analysis.inspection.candidate_outcomes import CandidateOutcome, describe, list_steps
from lanescope_collector.analysis.inspection.item_history import ItemHistory
from lanescope_collector.analysis.inspection.requests import CALL_DELAY, find
from lanescope_collector.analysis.queries import Sql, render
from lanescope_collector.analysis.recorded import RecordedAllocation, read_recorded
from lanescope_collector.analysis.whatif.policy_text import to_toml
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

CONVERSATION_GAP = timedelta(days=1)  # How far back a conversation's previous request is looked for.


class Explanation(Struct, frozen=True, kw_only=True):
    id: str
    request: dict[str, Any]  # Its row of `allocations`; empty for a call that had none.
    calls: list[dict[str, Any]]
    lanes: list[dict[str, Any]]
    verified: bool | None = None  # None if there is no detail to allocate again from.
    failure: str | None = None
    steps: list[CandidateOutcome] = []
    policy: Policy | None = None
    candidates: list[Candidate] = []
    manifest: Manifest | None = None
    other_matches: list[str] = []
    items: list[ItemHistory] = []
    unapplied: str | None = None  # Why the model was not sent this selection, if it was not.

    def why(self, candidate_id: str) -> tuple[str, str]:
        """The candidate's fate (never_offered, rejected, dropped, cleared, shortened, sent or not_sent), and a sentence on it.

        A tool-call id stands for that call's result.
        """
        fate, sentence = self._decision_on(candidate_id)
        if not self.unapplied or fate in ("never_offered", "rejected"):
            return fate, sentence
        was_refused = fate != "dropped" and not self.request["shadow"]
        return "not_sent" if was_refused else fate, f"{sentence} {self.unapplied}"

    def _decision_on(self, candidate_id: str) -> tuple[str, str]:
        applied = not self.unapplied
        if item := self.tool_result(candidate_id):
            return item.fate, item.sentence(applied=applied)
        if self.items and self.policy is None:
            return (
                "never_offered",
                f"No tool call {candidate_id!r} had been made in this conversation by then.",
            )
        policy = self._recorded_policy()
        offered = next((each for each in self.candidates if each.id == candidate_id), None)
        if offered is None:
            sentence = f"{candidate_id!r} was never offered. Look at retrieval, not at the budget."
            return "never_offered", sentence
        if self.failure:
            if self.calls:
                return "sent", f"The request went out as it was given, since {self.failure}"
            return "dropped", f"Nothing was sent: {self.failure}"
        return describe(policy, offered, self.steps, applied=applied)

    def tool_result(self, call_id: str) -> ItemHistory | None:
        """Of several forms of it, the largest."""
        found = [item for item in self.items if call_id in item.tool_call_ids]
        return max(found, key=lambda item: (item.kind == "tool_result", item.tokens), default=None)

    def changes_since(self, earlier: "Explanation") -> list[dict[str, Any]]:
        """The candidates whose presence, content, order or fate differs."""
        new, after = self._by_id()
        old, before = earlier._by_id()
        moved = _moved([name for name in old if name in new], [name for name in new if name in old])
        rows = []
        for name, candidate in (old | new).items():
            outcomes = {"before": before.get(name), "after": after.get(name)}
            if name not in old:
                change = "new"
            elif name not in new:
                change = "no longer offered"
            elif old[name].content_sha256 != candidate.content_sha256:
                change = "content changed"
            elif outcomes["before"] != outcomes["after"]:
                change = "outcome changed"
            elif name in moved:
                change = "moved"
            else:
                continue
            rows.append({"id": name, "lane": candidate.lane, "change": change, **outcomes})
        return rows

    def window(self) -> list[dict[str, Any]]:
        """The whole window from left to right: prefix, body, free room and reserves."""
        reserves = self._recorded_policy().reserves
        if not self.manifest:
            return []
        parts: list[dict[str, Any]] = []
        for candidate, decision in zip(self.candidates, self.manifest.decisions, strict=True):
            if decision.reason is None:
                part = "prefix" if candidate.placement == "stable_prefix" else "body"
                parts.append(
                    {"part": part, "lane": decision.lane, "id": decision.id, "tokens": decision.tokens}
                )
        parts.append({"part": "free", "lane": None, "id": "free", "tokens": self.manifest.remaining_tokens})
        for name in ("protocol", "safety", "reasoning", "output"):
            parts.append({"part": "reserve", "lane": None, "id": name, "tokens": getattr(reserves, name)})
        return [each for each in parts if each["tokens"]]

    def files(self) -> dict[str, str]:
        """What `lanescope allocate` and `verify` take, for a regression test."""
        candidates = msgspec.json.format(msgspec.json.encode(self.candidates)).decode()
        files = {"policy.toml": to_toml(self._recorded_policy()), "candidates.json": candidates + "\n"}
        if self.manifest:
            files["manifest.json"] = self.manifest.to_json() + "\n"
        return files

    def export(self, folder: Path) -> list[Path]:
        files = {folder / name: text for name, text in self.files().items()}
        if taken := [path for path in files if path.exists()]:
            raise LanescopeError("file_exists", f"{taken[0]} exists. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
        return list(files)

    def _by_id(self) -> tuple[dict[str, Candidate], dict[str, str]]:
        """The candidates, and their outcomes."""
        self._recorded_policy()
        return {each.id: each for each in self.candidates}, {step.id: step.outcome for step in self.steps}

    def _recorded_policy(self) -> Policy:
        if self.policy is None:
            raise LanescopeError(
                "not_replayable",
                f"request {self.id} has no record of its candidates. It had no allocation, or its detail was lost "
                "to sampling, max_detail_bytes or the SDK's attribute length limit.",
            )
        return self.policy


def _moved(old: list[str], new: list[str]) -> set[str]:
    """The ids that changed place, without those that only shifted to make room for them."""
    matches = SequenceMatcher(a=old, b=new, autojunk=False).get_matching_blocks()
    stayed = {name for match in matches for name in old[match.a : match.a + match.size]}
    return set(old) - stayed


def explain(reader: Reader, identifier: str, *, near: datetime | None = None) -> Explanation:
    """By trace, allocation, call, response or tool-call id, or manifest digest. Of several matches, the latest is taken.

    A tool-call id gives the last request of its conversation.
    """
    if not (found := find(reader, identifier, near)):
        kinds = "trace, allocation, call, response or tool-call id, or manifest digest"
        raise LanescopeError("not_found", f"no request has {identifier[:80]!r} as its {kinds}.")
    name = found[0]["id"]
    time = found[0]["time"]
    others = [row["id"] for row in found[1:] if row["kind"] == found[0]["kind"]]
    this = Sql(f"allocation_id = {literal(name)}")
    around = {"first": time - CALL_DELAY, "last": time + CALL_DELAY}
    calls = reader.rows(render("request_calls", id=name, **around))
    requests = (
        reader.rows(render("request", condition=this, **around)) if found[0]["kind"] == "allocation" else []
    )
    if not requests:
        items = item_history.observed(reader, calls[-1]) if calls else []
        return Explanation(id=name, request={}, calls=calls, lanes=[], other_matches=others, items=items)
    time = requests[0]["time"]
    this = Sql(f"time = {literal(time)} AND {this}")

    def query(sql_name: str) -> str:
        return render(sql_name, condition=this, first=time, last=time, more=Sql(""))

    explanation = Explanation(
        id=name,
        request=requests[0],
        calls=calls,
        lanes=reader.rows(query("request_lanes")),
        other_matches=others,
        unapplied=_why_unapplied(
            requests[0], calls, reader.rows(render("request_refusals", id=name, **around))
        ),
    )
    explanation = _allocate_again(explanation, next(read_recorded(reader.table(query("recorded")))))
    if requests[0]["error"] and calls:  # The request went out as it was given, so its call has the items.
        return replace(explanation, items=item_history.observed(reader, calls[-1]))
    if not explanation.steps:
        return explanation
    return replace(
        explanation,
        items=item_history.allocated(reader, requests[0], explanation.candidates, explanation.steps),
    )


def _why_unapplied(
    request: dict[str, Any], calls: list[dict[str, Any]], refusals: list[dict[str, Any]]
) -> str | None:
    if request["error"]:
        return None
    if request["shadow"]:
        return "The policy was in shadow, so the request went out as it was given."
    if request["superseded"]:
        return "Nothing was sent, since another allocation replaced this one."
    if refusals and not calls:
        return f"Nothing was sent, since the {refusals[0]['scope']} budget refused the call."
    if calls and all(call["error"] and call["input_tokens"] is None for call in calls):
        return f"The call failed with {calls[-1]['error']}, and the model counted none of it."
    return None


def _allocate_again(explanation: Explanation, recorded: RecordedAllocation) -> Explanation:
    policy = recorded.policy
    candidates = recorded.candidates
    if policy is None:
        return explanation
    explanation = replace(explanation, policy=policy, candidates=candidates)
    try:
        manifest = allocate(policy, candidates, removed=recorded.extras.removed)
    except LanescopeError as error:
        return replace(explanation, verified=error.code == recorded.facts["error"], failure=str(error))
    if recorded.facts["error"]:
        failure = "the compiled request was over the route's limit, even after a repair."
        return replace(explanation, failure=failure)
    verified = manifest.manifest_sha256 == recorded.facts["manifest_sha256"]
    steps = list_steps(policy, candidates, manifest)
    return replace(explanation, verified=verified, steps=steps, manifest=manifest)


def previous_in_conversation(reader: Reader, explanation: Explanation) -> Explanation | None:
    request = explanation.request
    if not request.get("conversation"):
        return None
    since = request["time"] - CONVERSATION_GAP
    before = Sql(f"start_ns < {request['start_ns']} AND time >= {literal(since)} AND replayable")
    values = {"conversation": request["conversation"], "service": request["service"], "limit": 1}
    rows = reader.rows(render("conversation", condition=before, first=since, last=request["time"], **values))
    return explain(reader, rows[0]["id"], near=rows[0]["time"]) if rows else None
