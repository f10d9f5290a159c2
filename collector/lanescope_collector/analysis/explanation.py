"""One request: each candidate in the order considered, and why it met its fate."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import tomlkit
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.selection.allocation import allocate
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.queries import Sql, render
from lanescope_collector.analysis.recorded import read_recorded
from lanescope_collector.analysis.requests import CALL_DELAY, find
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

_WHY = {
    "optional_item_limit": "max_optional_items had been reached",
    "item_too_large": "it is {shortfall:,} tokens over lanes.{lane}.max_item_tokens",
    "history_gap": "a newer turn did not fit, and the {lane} lane keeps an unbroken run",
    "below_min_utility": "its utility is under lanes.{lane}.min_utility",
    "duplicate": "the same content had already been offered",
    "overlap": "it overlaps a chunk that was already selected",
    "preflight_repair": "the compiled request was over a limit, and the repair removed it",
    "total_budget": "it needed {shortfall:,} more tokens than the window had left",
    "lane_budget": "it needed {shortfall:,} more tokens than the {lane} lane had left",
}


class Step(Struct, frozen=True):
    """A candidate at the moment that it was considered."""

    turn: int
    id: str
    lane: str
    required: bool
    priority: int
    tokens: int
    outcome: str  # sent, shortened, or the drop reason.
    total_left: int
    lane_left: int
    shortfall: int


class Explanation(Struct, frozen=True, kw_only=True):
    id: str
    request: dict[str, Any]  # Its row of `allocations`; empty for a call that had none.
    calls: list[dict[str, Any]]
    lanes: list[dict[str, Any]]
    verified: bool | None = None  # None if there is no detail to allocate again from.
    failure: str | None = None
    steps: list[Step] = []
    policy: Policy | None = None
    candidates: list[Candidate] = []
    manifest: Manifest | None = None
    other_matches: list[str] = []

    def why(self, candidate_id: str) -> tuple[str, str]:
        """The candidate's fate (never_offered, rejected, dropped, shortened or sent), and a sentence on it."""
        self._need_detail()
        offered = next((each for each in self.candidates if each.id == candidate_id), None)
        if offered is None:
            return (
                "never_offered",
                f"{candidate_id!r} was never offered. Look at retrieval, not at the budget.",
            )
        if self.failure:
            return "dropped", f"Nothing was sent: {self.failure}"
        step = next(step for step in self.steps if step.id == candidate_id)
        if step.outcome == "sent":
            return "sent", f"{candidate_id!r} was sent whole ({step.tokens:,} tokens). The model had it."
        if step.outcome == "shortened":
            sizes = f"{offered.token_count.tokens:,} tokens to {step.tokens:,}"
            return (
                "shortened",
                f"{candidate_id!r} was shortened from {sizes}. {self._took_the_room(step, 'total_budget')}",
            )
        if step.outcome == "rejected":
            return "rejected", f"{candidate_id!r} was rejected by the application before selection."
        return (
            "dropped",
            f"{candidate_id!r} ({step.tokens:,} tokens) was dropped, {step.outcome}: {self._cause(step)}",
        )

    def _cause(self, step: Step) -> str:
        assert self.policy
        cause = _WHY[step.outcome].format(lane=step.lane, shortfall=step.shortfall) + "."
        if step.outcome not in ("total_budget", "lane_budget"):
            return cause
        if step.tokens > (limit := self.policy.lanes[step.lane].max_tokens):
            return f"{cause} It is too big for even the empty lane ({limit:,})."
        if not step.shortfall:
            cause = "the history's cut was rounded up to its eviction_step."
        return f"{cause} {self._took_the_room(step, step.outcome)}".strip()

    def _took_the_room(self, step: Step, limit: str) -> str:
        earlier = [s for s in self.steps if s.turn < step.turn and s.outcome in ("sent", "shortened")]
        rivals = sorted(
            (s for s in earlier if limit == "total_budget" or s.lane == step.lane), key=lambda s: -s.tokens
        )
        named = ", ".join(f"{s.id!r} ({s.tokens:,})" for s in rivals[:4])
        return (
            f"The room went to {named}{f' and {len(rivals) - 4} more' * (len(rivals) > 4)}." if rivals else ""
        )

    def changes_since(self, earlier: "Explanation") -> list[dict[str, Any]]:
        """The candidates whose presence, content, order or fate differs."""
        for side in (self, earlier):
            side._need_detail()
        old, new = ({each.id: each for each in side.candidates} for side in (earlier, self))
        before, after = ({step.id: step.outcome for step in side.steps} for side in (earlier, self))
        old_order, new_order = [name for name in old if name in new], [name for name in new if name in old]
        moved = {a for a, b in zip(new_order, old_order, strict=True) if a != b}
        rows = []
        for name, candidate in (old | new).items():
            if name not in old or name not in new:
                change = "new" if name in new else "no longer offered"
            elif old[name].content_sha256 != candidate.content_sha256:
                change = "content changed"
            elif before.get(name) != after.get(name):
                change = "outcome changed"
            elif name in moved:
                change = "moved"
            else:
                continue
            rows.append(
                {
                    "id": name,
                    "lane": candidate.lane,
                    "change": change,
                    "before": before.get(name),
                    "after": after.get(name),
                }
            )
        return rows

    def window(self) -> list[dict[str, Any]]:
        """The whole window from left to right: prefix, body, free room and reserves."""
        self._need_detail()
        assert self.policy
        if not self.manifest:
            return []
        parts: list[dict[str, Any]] = [
            {
                "part": "prefix" if each.placement == "stable_prefix" else "body",
                "lane": each.lane,
                "id": each.id,
                "tokens": d.tokens,
            }
            for each, d in zip(self.candidates, self.manifest.decisions, strict=True)
            if d.reason is None
        ]
        parts.append({"part": "free", "lane": None, "id": "free", "tokens": self.manifest.remaining_tokens})
        for name in ("protocol", "safety", "reasoning", "output"):
            parts.append(
                {"part": "reserve", "lane": None, "id": name, "tokens": getattr(self.policy.reserves, name)}
            )
        return [part for part in parts if part["tokens"]]

    def files(self) -> dict[str, str]:
        """What `lanescope allocate` and `verify` take, for a regression test."""
        self._need_detail()
        assert self.policy
        candidates = msgspec.json.format(msgspec.json.encode(self.candidates)).decode()
        files = {"policy.toml": tomlkit.dumps(self.policy.to_dict()), "candidates.json": candidates + "\n"}
        return files | ({"manifest.json": self.manifest.to_json() + "\n"} if self.manifest else {})

    def export(self, folder: Path) -> list[Path]:
        files = {folder / name: text for name, text in self.files().items()}
        if taken := [path for path in files if path.exists()]:
            raise LanescopeError("file_exists", f"{taken[0]} exists. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
        return list(files)

    def _need_detail(self) -> None:
        if self.policy is None:
            raise LanescopeError(
                "not_replayable",
                f"request {self.id} has no record of its candidates. It had no allocation, or its detail was lost "
                "to sampling, max_detail_bytes or the SDK's attribute length limit.",
            )


def explain(reader: Reader, identifier: str, *, near: datetime | None = None) -> Explanation:
    """By trace id, allocation id or manifest digest. Of several matches, the latest allocation is taken."""
    if not (found := find(reader, identifier, near)):
        raise LanescopeError(
            "not_found", f"no request has the trace id, allocation id or digest {identifier[:80]!r}."
        )
    name, time = found[0]["id"], found[0]["time"]
    calls = reader.rows(render("request_calls", id=name, first=time, last=time + CALL_DELAY))
    others = [row["id"] for row in found[1:] if row["kind"] == found[0]["kind"]]
    if found[0]["kind"] != "allocation":
        return Explanation(id=name, request={}, calls=calls, lanes=[], other_matches=others)
    this = Sql(f"time = {literal(time)} AND allocation_id = {literal(name)}")
    explanation = Explanation(
        id=name,
        request=reader.rows(f"SELECT * FROM allocations WHERE {this}")[0],
        calls=calls,
        lanes=reader.rows(render("request_lanes", id=name, time=time)),
        other_matches=others,
    )
    recorded = next(read_recorded(reader.table(render("recorded", condition=this, more=Sql("")))))
    if (policy := recorded.policy) is None:
        return explanation
    known: dict[str, Any] = {"policy": policy, "candidates": recorded.candidates}
    try:
        manifest = allocate(policy, recorded.candidates, removed=recorded.removed)
    except LanescopeError as error:
        return msgspec.structs.replace(
            explanation, verified=error.code == recorded.facts["error"], failure=str(error), **known
        )
    if recorded.facts["error"]:
        failure = "the compiled request was over the route's limit, even after a repair."
        return msgspec.structs.replace(explanation, failure=failure, **known)
    verified = manifest.manifest_sha256 == recorded.facts["manifest_sha256"]
    steps = _steps(policy, recorded.candidates, manifest)
    return msgspec.structs.replace(explanation, verified=verified, steps=steps, manifest=manifest, **known)


def previous_in_conversation(reader: Reader, explanation: Explanation) -> Explanation | None:
    request = explanation.request
    if not request.get("conversation"):
        return None
    before = Sql(
        f"start_ns < {request['start_ns']} AND time >= {literal(request['time'] - 24 * CALL_DELAY)} AND replayable"
    )
    values = {"conversation": request["conversation"], "service": request["service"], "limit": 1}
    rows = reader.rows(render("conversation", condition=before, **values))
    return explain(reader, rows[0]["id"], near=rows[0]["time"]) if rows else None


def _steps(policy: Policy, candidates: list[Candidate], manifest: Manifest) -> list[Step]:
    steps, used = [], Counter[str]()
    for candidate, decision in sorted(
        zip(candidates, manifest.decisions, strict=True), key=lambda pair: pair[1].turn
    ):
        steps.append(
            Step(
                turn=decision.turn + 1,
                id=decision.id,
                lane=decision.lane,
                required=candidate.required,
                priority=candidate.priority,
                tokens=decision.tokens,
                outcome=decision.reason or ("shortened" if decision.form else "sent"),
                total_left=manifest.input_capacity - used.total(),
                lane_left=policy.lanes[decision.lane].max_tokens - used[decision.lane],
                shortfall=decision.shortfall,
            )
        )
        if decision.reason in (None, "preflight_repair"):  # A repaired item held its room during selection.
            used[decision.lane] += decision.tokens
    return steps
