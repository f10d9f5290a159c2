"""This module explains one request: what became of each candidate, and why."""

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
    """An explanation holds all that is known about one request, for `explain` and the dashboard."""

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
        """Return the candidate's fate, and a sentence that explains it.

        The fate is never_offered, rejected, dropped, cleared, shortened, sent or not_sent. A tool-call
        id stands for that call's result.
        """
        fate, sentence = self._allocator_decision(candidate_id)
        if not self.unapplied or fate in ("never_offered", "rejected"):
            return fate, sentence
        if fate != "dropped" and not self.request["shadow"]:
            # The allocator kept the candidate, but the request never reached the model.
            fate = "not_sent"
        return fate, f"{sentence} {self.unapplied}"

    def _allocator_decision(self, candidate_id: str) -> tuple[str, str]:
        applied = not self.unapplied
        if item := self.tool_result(candidate_id):
            return item.fate, item.sentence(applied=applied)
        if self.items and self.policy is None:
            return (
                "never_offered",
                f"No tool call {candidate_id!r} had been made in this conversation by then.",
            )
        policy = self._recorded_policy()
        offered = next((candidate for candidate in self.candidates if candidate.id == candidate_id), None)
        if offered is None:
            sentence = f"{candidate_id!r} was never offered. Look at retrieval, not at the budget."
            return "never_offered", sentence
        if self.failure:
            if self.calls:
                return "sent", f"The request went out as it was given, since {self.failure}"
            return "dropped", f"Nothing was sent: {self.failure}"
        return describe(policy, offered, self.steps, applied=applied)

    def tool_result(self, call_id: str) -> ItemHistory | None:
        """Return the item that holds the result of a tool call. If several do, return the largest."""
        found = [item for item in self.items if call_id in item.tool_call_ids]
        return max(found, key=lambda item: (item.kind == "tool_result", item.tokens), default=None)

    def changes_since(self, earlier: "Explanation") -> list[dict[str, Any]]:
        """Return a row for each candidate whose presence, content, order or outcome differs."""
        new = self._candidates_by_id()
        old = earlier._candidates_by_id()
        after = {step.id: step.outcome for step in self.steps}
        before = {step.id: step.outcome for step in earlier.steps}
        old_order = [name for name in old if name in new]
        new_order = [name for name in new if name in old]
        moved = _moved(old_order, new_order)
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
        """Return the parts of the window from left to right: prefix, body, free space and reserves."""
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
        return [segment for segment in parts if segment["tokens"]]

    def files(self) -> dict[str, str]:
        """Return the files that `lanescope allocate` and `verify` take, as text by file name."""
        candidates = msgspec.json.format(msgspec.json.encode(self.candidates)).decode()
        files = {"policy.toml": to_toml(self._recorded_policy()), "candidates.json": candidates + "\n"}
        if self.manifest:
            files["manifest.json"] = self.manifest.to_json() + "\n"
        return files

    def export(self, folder: Path) -> list[Path]:
        """Write those files to a folder, for a regression test, and return their paths."""
        files = {folder / name: text for name, text in self.files().items()}
        if taken := [path for path in files if path.exists()]:
            raise LanescopeError("file_exists", f"{taken[0]} exists. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
        return list(files)

    def _candidates_by_id(self) -> dict[str, Candidate]:
        # This raises an error if the candidates were not recorded.
        self._recorded_policy()
        return {candidate.id: candidate for candidate in self.candidates}

    def _recorded_policy(self) -> Policy:
        if self.policy is None:
            raise LanescopeError(
                "not_replayable",
                f"request {self.id} has no record of its candidates. It had no allocation, or its detail was lost "
                "to sampling, max_detail_bytes or the SDK's attribute length limit.",
            )
        return self.policy


def _moved(old: list[str], new: list[str]) -> set[str]:
    """Return the ids that changed place, without those that only shifted to make room for them."""
    matches = SequenceMatcher(a=old, b=new, autojunk=False).get_matching_blocks()
    stayed: set[str] = set()
    for match in matches:
        stayed.update(old[match.a : match.a + match.size])
    return set(old) - stayed


def explain(reader: Reader, identifier: str, *, near: datetime | None = None) -> Explanation:
    """Explain the latest request that matches an identifier.

    The identifier is a trace, allocation, call, response, tool-call or conversation id, or a manifest digest. A
    tool-call or conversation id gives the conversation's last request.
    """
    matches = find(reader, identifier, near) or reader.rows(
        render("find_conversation", id=identifier.strip())
    )
    if not matches:
        kinds = "trace, allocation, call, response, tool-call or conversation id, or manifest digest"
        raise LanescopeError("not_found", f"no request has {identifier[:80]!r} as its {kinds}.")
    latest = matches[0]
    request_id = latest["id"]
    others = [match["id"] for match in matches[1:] if match["kind"] == latest["kind"]]
    time_range = {"first": latest["time"] - CALL_DELAY, "last": latest["time"] + CALL_DELAY}
    calls = reader.rows(render("request_calls", id=request_id, **time_range))

    has_id = Sql(f"allocation_id = {literal(request_id)}")
    requests = []
    if latest["kind"] == "allocation":
        requests = reader.rows(render("request", condition=has_id, **time_range))
    if not requests:
        items = item_history.from_call(reader, calls[-1]) if calls else []
        return Explanation(
            id=request_id, request={}, calls=calls, lanes=[], other_matches=others, items=items
        )

    request = requests[0]
    time = request["time"]
    has_time_and_id = Sql(f"time = {literal(time)} AND {has_id}")

    def query(sql_name: str) -> str:
        return render(sql_name, condition=has_time_and_id, first=time, last=time, more=Sql(""))

    lanes = reader.rows(query("request_lanes"))
    refusals = reader.rows(render("request_refusals", id=request_id, **time_range))
    explanation = Explanation(
        id=request_id,
        request=request,
        calls=calls,
        lanes=lanes,
        other_matches=others,
        unapplied=_why_unapplied(request, calls, refusals),
    )
    recorded = next(read_recorded(reader.table(query("recorded"))))
    explanation = _allocate_again(explanation, recorded)
    if request["error"] and calls:
        # The request went out as it was given, so its call has the items.
        return replace(explanation, items=item_history.from_call(reader, calls[-1]))
    if not explanation.steps:
        return explanation
    items = item_history.from_allocation(reader, request, explanation.candidates, explanation.steps)
    return replace(explanation, items=items)


def _why_unapplied(
    request: dict[str, Any], calls: list[dict[str, Any]], refusals: list[dict[str, Any]]
) -> str | None:
    """Return why the model was not sent the selection, or None if it was or if the allocation failed."""
    if request["error"]:
        return None
    if request["shadow"]:
        return "The policy was in shadow, so the request went out as it was given."
    if request["superseded"]:
        return "Nothing was sent, since another allocation replaced this one."
    if refusals and not calls:
        return f"Nothing was sent, since the {refusals[0]['scope']} budget refused the call."
    if calls and all(call["error"] and call["input_tokens"] is None for call in calls):
        return f"The call failed with {calls[-1]['error']}, and the provider reported no input tokens."
    return None


def _allocate_again(explanation: Explanation, recorded: RecordedAllocation) -> Explanation:
    """Run the allocator on the recorded candidates, and add the result to the explanation."""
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
    """Explain the conversation's previous replayable request, if there is one."""
    request = explanation.request
    if not request.get("conversation"):
        return None
    since = request["time"] - CONVERSATION_GAP
    before = Sql(f"start_ns < {request['start_ns']} AND time >= {literal(since)} AND replayable")
    query = render(
        "conversation",
        condition=before,
        first=since,
        last=request["time"],
        conversation=request["conversation"],
        service=request["service"],
        limit=1,
    )
    rows = reader.rows(query)
    if not rows:
        return None
    return explain(reader, rows[0]["id"], near=rows[0]["time"])
