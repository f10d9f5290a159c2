"""Outcomes for a request that was allocated. Its candidates add what items cannot show: what was not sent."""

from collections import Counter
from collections.abc import Hashable
from itertools import accumulate

from msgspec import Struct

from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node
from lanescope.providers import breakpoints
from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.recorded import RecordedAllocation
from lanescope_collector.analysis.whatif.bills import Draft
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.analysis.whatif.rerun import Decisions, Rerun, as_recorded
from lanescope_collector.analysis.whatif.sizes import Form, Sizes, measure
from lanescope_collector.calls.record import StoredCall

Targets = dict[tuple[str | None, str], int]  # By conversation and tool-call id.
_STABLE = Item("system", 0, 0)
_VARIABLE = Item("user", 0, 0)


class Selection(Struct):
    """The candidates that are sent."""

    nodes: list[Node]
    forms: list[Form]
    ends: list[int]  # By our own count.
    marks: list[int]
    utility: int


class Allocation(Struct):
    """One as it was recorded."""

    recorded: RecordedAllocation
    decisions: Decisions
    selection: Selection
    sizes: Sizes


class Candidates:
    """What both sides of a replay share."""

    def __init__(self, targets: Targets, must_keep: frozenset[str]) -> None:
        self.targets = targets
        self.must_keep = must_keep
        self._nodes: dict[Hashable, Node] = {}
        self._sizes: dict[Hashable, Sizes] = {}

    def read(self, recorded: RecordedAllocation, call: StoredCall | None) -> Allocation:
        decisions = as_recorded(recorded, was_sent=call is not None)
        selection = self.select(recorded, decisions, call)
        if call is None or not selection.forms:
            return Allocation(recorded, decisions, selection, Sizes(0, 1, {}))
        conversation = (call.service, call.known_conversation, call.answered)
        sizes = measure(selection.forms, call.input_tokens or 0, self._sizes.get(conversation))
        if call.known_conversation and not call.accumulated:
            self._sizes[conversation] = sizes
        return Allocation(recorded, decisions, selection, sizes)

    def select(
        self, recorded: RecordedAllocation, decisions: Decisions, call: StoredCall | None
    ) -> Selection:
        thread = call and call.thread
        nodes: list[Node] = []
        forms: list[Form] = []
        tip: Node | None = None
        prefix = frontier = first_note = utility = 0
        fates = zip(recorded.candidates, decisions.reasons, decisions.tokens, strict=False)
        for place, (each, reason, tokens) in enumerate(fates):
            if reason is not None:
                continue
            # A message's digest changes when the application moves its cache marker, so its place stands in for it.
            form = ((thread, each.id) if thread and each.step else each.content_sha256, tokens)
            key = (tip, form)
            is_stable = each.placement == "stable_prefix"
            if (tip := self._nodes.get(key)) is None:
                tip = self._nodes[key] = Node(
                    key[0], _STABLE if is_stable else _VARIABLE, len(self._nodes) + 1
                )
            nodes.append(tip)
            forms.append(form)
            utility += each.utility_microunits
            if is_stable:
                prefix = tip.depth
            elif decisions.cleared and decisions.cleared[place]:
                frontier = tip.depth
            elif not first_note and each.lane in ("memory", "evidence"):
                first_note = tip.depth
        last_step = recorded.candidates[-1].step if recorded.candidates else None
        ends = breakpoints.ends_of(
            last=len(nodes),
            before_notes=[first_note - 1] if first_note else [],
            reads_past_notes=not first_note or bool(last_step and last_step.tools),
            settled=[frontier],
        )
        return Selection(
            nodes=nodes,
            forms=forms,
            ends=[0, *accumulate([tokens for _, tokens in forms])],
            marks=breakpoints.places(ends, prefix),
            utility=utility,
        )


class Reallocated:
    """One side of a replay: under `policy` or, with none, as recorded. Give it requests in time order."""

    def __init__(self, shared: Candidates, policy: Policy | None) -> None:
        self._shared = shared
        self._rerun = Rerun(policy) if policy else None
        self._cleared: set[Hashable] = set()
        self._previous: dict[str, tuple[list[Candidate], Decisions]] = {}

    def send(self, call: StoredCall | None, allocation: Allocation) -> Outcome:
        recorded = allocation.recorded
        decisions = self._rerun(recorded, call) if self._rerun else allocation.decisions
        policy = None if decisions.as_given else decisions.policy
        if decisions.error and not decisions.as_given:
            return Outcome(
                policy=policy, error=decisions.error, counts={"allocations": 1}, decisions=decisions
            )
        identity = (decisions.reasons, decisions.tokens)
        chosen = allocation.selection
        if identity != (allocation.decisions.reasons, allocation.decisions.tokens):
            chosen = self._shared.select(recorded, decisions, call)
        was = allocation.decisions
        changes_lifetime = was.as_given or decisions.policy.cache_lifetime != was.policy.cache_lifetime
        conversation = call and call.known_conversation
        return Outcome(
            policy=policy,
            error=decisions.error,
            draft=_draft(allocation, decisions, chosen) if chosen.nodes else None,
            identity=identity,
            selected=chosen.ends.__getitem__,
            counts=self._counts(recorded, decisions, chosen),
            revisits=self._revisits(conversation, recorded.candidates, decisions) if conversation else [],
            cache_lifetime=decisions.policy.cache_lifetime if changes_lifetime else None,
            decisions=decisions,
        )

    def _counts(
        self, recorded: RecordedAllocation, decisions: Decisions, chosen: Selection
    ) -> dict[Hashable, int]:
        unused = decisions.policy.input_capacity - chosen.ends[-1]
        counts = Counter[Hashable]()
        counts["allocations"] = 1
        counts["candidates"] = len(decisions.reasons)
        counts["utility"] = chosen.utility
        counts["stranded_tokens"] = max(0, min(decisions.stranded, unused))
        counts["history_tokens"] = recorded.history_tokens
        if drops := len(decisions.reasons) - len(chosen.nodes):
            counts["drops"] = drops
            for each, reason in zip(recorded.candidates, decisions.reasons, strict=True):
                if reason:
                    counts[each.lane, reason] += 1
                    if each.lane == "conversation" and reason != "rejected":
                        counts["dropped_history_tokens"] += each.token_count.tokens
        if decisions.starved:
            counts.update(["starved", *((lane, "starved") for lane in decisions.starved)])
        for each, cleared in zip(recorded.candidates, decisions.cleared, strict=False):
            if (
                cleared
                and (key := (recorded.facts["conversation"], each.content_sha256)) not in self._cleared
            ):
                self._cleared.add(key)
                counts["cleared"] += 1
        for place, each in enumerate(recorded.candidates if self._shared.must_keep else ()):
            for name in self._shared.must_keep.intersection(_names(each)):
                counts["matched", name] = 1
                if _is_lost(each, decisions, place) and decisions.reasons[place] not in (
                    "duplicate",
                    "rejected",
                ):
                    counts["must_keep_lost"] = 1
        return counts

    def _revisits(self, conversation: str, candidates: list[Candidate], decisions: Decisions) -> list[int]:
        if not self._shared.targets:
            return []

        def targets(each: Candidate) -> set[int | None]:
            call_ids = each.step.call_ids if each.step else ()
            return {self._shared.targets.get((conversation, name)) for name in call_ids}

        earlier, was = self._previous.get(conversation, ([], decisions))
        self._previous[conversation] = (candidates, decisions)
        last = max((each.step.number for each in earlier[-1:] if each.step), default=2**31)
        new = [
            each
            for each in candidates
            if each.step and each.step.number > last and each.step.kind == "tool_call"
        ]
        wanted = set[int | None]().union(*map(targets, new)) - {None}
        sizes = []
        for place in reversed(range(len(earlier) if wanted else 0)):
            if found := wanted & targets(earlier[place]):
                wanted -= found
                if _is_lost(earlier[place], was, place):
                    sizes += [earlier[place].token_count.tokens] * len(found)
        return sizes


def _draft(allocation: Allocation, decisions: Decisions, chosen: Selection) -> Draft:
    sent = allocation.selection
    ends = allocation.sizes.ends(chosen.forms)

    def tokens_before(items: int) -> int:
        return round(ends[items])

    same = len(chosen.nodes)
    if chosen is not sent:
        same = sum(new is old for new, old in zip(chosen.nodes, sent.nodes, strict=False))
    is_rendered_by_us = allocation.recorded.facts["adapter_release"] is not None and not decisions.as_given
    return Draft(
        tip=chosen.nodes[-1],
        tokens=tokens_before(-1),
        tokens_before=tokens_before,
        is_recorded=chosen is sent,
        marks=chosen.marks if is_rendered_by_us else None,
        unchanged=tokens_before(same),
    )


def _is_lost(candidate: Candidate, decisions: Decisions, place: int) -> bool:
    return decisions.reasons[place] is not None or decisions.tokens[place] < candidate.token_count.tokens


def _names(candidate: Candidate) -> tuple[str, ...]:
    """What `must_keep` can call it."""
    if step := candidate.step:
        return candidate.id, candidate.lane, step.kind, *step.tools, *step.call_ids
    kind = {"instructions": "system", "tools": "tool_schema"}.get(candidate.lane, candidate.lane)
    return candidate.id, candidate.lane, kind, candidate.id.removeprefix("tool:")
