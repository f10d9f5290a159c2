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
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.analysis.whatif.rerun import Decisions, Rerun, recorded_decisions
from lanescope_collector.analysis.whatif.sizes import SentForm, Sizes, estimate_sizes
from lanescope_collector.calls.bills import Draft
from lanescope_collector.calls.record import StoredCall

# The target of each tool call, by conversation and tool-call id.
Targets = dict[tuple[str | None, str], int]
# The cache model needs to know only whether a candidate is in the stable prefix.
_STABLE_ITEM = Item(kind="system", digest=0, tokens=0)
_VARIABLE_ITEM = Item(kind="user", digest=0, tokens=0)
_NOTE_LANES = ("memory", "evidence")
_KINDS_BY_LANE = {"instructions": "system", "tools": "tool_schema"}


class SentCandidates(Struct):
    """The candidates of one request that are sent."""

    nodes: list[Node]
    forms: list[SentForm]
    ends: list[int]  # `ends[n]` is the size of the first n, by our own count.
    marks: list[int]  # Cache breakpoints, each as the number of candidates before it.
    utility: int


class PreparedAllocation(Struct):
    """A recorded allocation, with all that can be worked out about it without a new policy."""

    recorded: RecordedAllocation
    decisions: Decisions
    sent: SentCandidates
    sizes: Sizes


class Candidates:
    """Holds what both sides of a replay share.

    Invariant: prompts that begin with the same candidates, in the same forms, begin with the same node objects.
    """

    def __init__(self, targets: Targets, must_keep: frozenset[str]) -> None:
        self.targets = targets
        self.must_keep = must_keep
        self._nodes: dict[Hashable, Node] = {}
        self._sizes: dict[Hashable, Sizes] = {}

    def prepare(self, recorded: RecordedAllocation, call: StoredCall | None) -> PreparedAllocation:
        """Work out what an allocation sent, and the provider's count of each part. Give them in time order."""
        decisions = recorded_decisions(recorded, was_sent=call is not None)
        sent = self.sent(recorded, decisions, call)
        if call is None or not sent.forms:
            return PreparedAllocation(recorded, decisions, sent, Sizes(unseen=0, scale=1, known={}))
        conversation = (call.service, call.known_conversation, call.answered)
        sizes = estimate_sizes(sent.forms, call.input_tokens or 0, self._sizes.get(conversation))
        if call.known_conversation and not call.accumulated:
            self._sizes[conversation] = sizes
        return PreparedAllocation(recorded, decisions, sent, sizes)

    def sent(
        self, recorded: RecordedAllocation, decisions: Decisions, call: StoredCall | None
    ) -> SentCandidates:
        """Return the prompt that `decisions` make of the recorded candidates."""
        thread = call.thread if call else None
        nodes: list[Node] = []
        forms: list[SentForm] = []
        tip: Node | None = None
        utility = 0
        # These are depths in the prompt, which count from 1. Zero means that there is no such candidate.
        last_stable = 0
        last_cleared = 0
        first_note = 0
        # This loop runs for every candidate of every request, so it makes plain tuples and calls no helpers.
        decided = zip(recorded.candidates, decisions.reasons, decisions.tokens, strict=False)
        for position, (candidate, reason, tokens) in enumerate(decided):
            if reason is not None:
                continue
            # A message's digest changes when the application moves its cache marker, so its id is used instead.
            content = (thread, candidate.id) if thread and candidate.step else candidate.content_sha256
            form = (content, tokens)
            is_stable = candidate.placement == "stable_prefix"
            parent = tip
            tip = self._nodes.get((parent, form))
            if tip is None:
                item = _STABLE_ITEM if is_stable else _VARIABLE_ITEM
                tip = Node(parent, item, len(self._nodes) + 1)
                self._nodes[parent, form] = tip
            nodes.append(tip)
            forms.append(form)
            utility += candidate.utility_microunits
            if is_stable:
                last_stable = tip.depth
            elif decisions.cleared and decisions.cleared[position]:
                last_cleared = tip.depth
            elif not first_note and candidate.lane in _NOTE_LANES:
                first_note = tip.depth
        last_step = recorded.candidates[-1].step if recorded.candidates else None
        is_in_tool_loop = bool(last_step and last_step.tools)
        reuse_points = breakpoints.reuse_points(
            last=len(nodes),
            before_notes=[first_note - 1] if first_note else [],
            reads_past_notes=not first_note or is_in_tool_loop,
            settled=[last_cleared],
        )
        return SentCandidates(
            nodes=nodes,
            forms=forms,
            ends=[0, *accumulate([tokens for _, tokens in forms])],
            marks=breakpoints.places(reuse_points, last_stable),
            utility=utility,
        )


class _PreviousRequest(Struct, frozen=True):
    candidates: list[Candidate]
    decisions: Decisions


class Reallocated:
    """Gives the outcomes on one side of a replay: under `policy` or, with none, as recorded.

    Invariant: `_previous` holds each conversation's latest request, and `_cleared` all that has been counted as
    cleared. So requests must be given in time order.
    """

    def __init__(self, shared: Candidates, policy: Policy | None) -> None:
        self._shared = shared
        self._rerun = Rerun(policy) if policy else None
        self._cleared: set[Hashable] = set()
        self._previous: dict[str, _PreviousRequest] = {}

    def send(self, call: StoredCall | None, allocation: PreparedAllocation) -> Outcome:
        """Return the request's outcome on this side."""
        recorded = allocation.recorded
        original = allocation.decisions
        decisions = self._rerun(recorded, call) if self._rerun else original
        policy = None if decisions.sent_unchanged else decisions.policy
        if decisions.error and not decisions.sent_unchanged:
            return Outcome(
                policy=policy, error=decisions.error, counts={"allocations": 1}, decisions=decisions
            )
        identity = (decisions.reasons, decisions.tokens)
        sent = allocation.sent
        if identity != (original.reasons, original.tokens):
            sent = self._shared.sent(recorded, decisions, call)
        cache_lifetime = None
        if original.sent_unchanged or decisions.policy.cache_lifetime != original.policy.cache_lifetime:
            cache_lifetime = decisions.policy.cache_lifetime
        revisits = []
        if call and call.known_conversation:
            revisits = self._find_revisits(call.known_conversation, recorded.candidates, decisions)
        return Outcome(
            policy=policy,
            error=decisions.error,
            draft=_draft(allocation, decisions, sent) if sent.nodes else None,
            identity=identity,
            selected_tokens=sent.ends.__getitem__,
            counts=self._counts(recorded, decisions, sent),
            revisits=revisits,
            cache_lifetime=cache_lifetime,
            decisions=decisions,
        )

    def _counts(
        self, recorded: RecordedAllocation, decisions: Decisions, sent: SentCandidates
    ) -> dict[Hashable, int]:
        """Return what the request adds to a tally."""
        unused_tokens = decisions.policy.input_capacity - sent.ends[-1]
        counts = Counter[Hashable]()
        counts["allocations"] = 1
        counts["candidates"] = len(decisions.reasons)
        counts["utility"] = sent.utility
        counts["stranded_tokens"] = max(0, min(decisions.stranded_tokens, unused_tokens))
        counts["history_tokens"] = recorded.history_tokens
        if drops := len(decisions.reasons) - len(sent.nodes):
            counts["drops"] = drops
            _count_drops(counts, recorded.candidates, decisions)
        if decisions.starved_lanes:
            counts["starved"] = 1
            for lane in decisions.starved_lanes:
                counts[lane, "starved"] += 1
        for candidate, is_cleared in zip(recorded.candidates, decisions.cleared, strict=False):
            if not is_cleared:
                continue
            key = (recorded.facts["conversation"], candidate.content_sha256)
            if key not in self._cleared:
                self._cleared.add(key)
                counts["cleared"] += 1
        if self._shared.must_keep:
            _count_must_keep(counts, recorded.candidates, decisions, self._shared.must_keep)
        return counts

    def _find_revisits(
        self, conversation: str, candidates: list[Candidate], decisions: Decisions
    ) -> list[int]:
        """Return the tokens to read again for each new tool call whose target the previous request had lost."""
        if not self._shared.targets:
            return []
        previous = self._previous.get(conversation)
        self._previous[conversation] = _PreviousRequest(candidates, decisions)
        if previous is None or not previous.candidates:
            return []
        last_step = previous.candidates[-1].step
        if not last_step:
            return []

        wanted: set[int | None] = set()
        for candidate in candidates:
            step = candidate.step
            if step and step.number > last_step.number and step.kind == "tool_call":
                wanted |= self._targets_of(conversation, candidate)
        wanted.discard(None)

        # Only the latest message about each target counts, so the search runs backwards.
        sizes = []
        for position in reversed(range(len(previous.candidates))):
            if not wanted:
                break
            candidate = previous.candidates[position]
            found = wanted & self._targets_of(conversation, candidate)
            wanted -= found
            if found and _is_lost(candidate, previous.decisions, position):
                sizes += [candidate.token_count.tokens] * len(found)
        return sizes

    def _targets_of(self, conversation: str, candidate: Candidate) -> set[int | None]:
        call_ids = candidate.step.call_ids if candidate.step else ()
        return {self._shared.targets.get((conversation, call_id)) for call_id in call_ids}


def _count_drops(counts: Counter[Hashable], candidates: list[Candidate], decisions: Decisions) -> None:
    for candidate, reason in zip(candidates, decisions.reasons, strict=True):
        if not reason:
            continue
        counts[candidate.lane, reason] += 1
        if candidate.lane == "conversation" and reason != "rejected":
            counts["dropped_history_tokens"] += candidate.token_count.tokens


def _count_must_keep(
    counts: Counter[Hashable], candidates: list[Candidate], decisions: Decisions, must_keep: frozenset[str]
) -> None:
    for position, candidate in enumerate(candidates):
        for name in must_keep.intersection(_names(candidate)):
            counts["matched", name] = 1
            is_screened_out = decisions.reasons[position] in ("duplicate", "rejected")
            if _is_lost(candidate, decisions, position) and not is_screened_out:
                counts["must_keep_lost"] = 1


def _draft(allocation: PreparedAllocation, decisions: Decisions, sent: SentCandidates) -> Draft:
    """Describe the prompt for billing, in the provider's tokens."""
    ends = allocation.sizes.ends(sent.forms)

    def tokens_before(items: int) -> int:
        return round(ends[items])

    is_recorded = sent is allocation.sent
    unchanged_items = len(sent.nodes)
    if not is_recorded:
        pairs = zip(sent.nodes, allocation.sent.nodes, strict=False)
        unchanged_items = sum(new is old for new, old in pairs)
    was_fitted = allocation.recorded.facts["adapter_release"] is not None
    is_rendered_by_us = was_fitted and not decisions.sent_unchanged
    return Draft(
        tip=sent.nodes[-1],
        tokens=round(ends[-1]),
        tokens_before=tokens_before,
        is_recorded=is_recorded,
        marks=sent.marks if is_rendered_by_us else None,
        unchanged=tokens_before(unchanged_items),
    )


def _is_lost(candidate: Candidate, decisions: Decisions, position: int) -> bool:
    """Return whether the candidate is dropped, or sent in a smaller form."""
    return (
        decisions.reasons[position] is not None or decisions.tokens[position] < candidate.token_count.tokens
    )


def _names(candidate: Candidate) -> tuple[str, ...]:
    """Return the names by which `must_keep` can refer to the candidate."""
    if step := candidate.step:
        return candidate.id, candidate.lane, step.kind, *step.tools, *step.call_ids
    kind = _KINDS_BY_LANE.get(candidate.lane, candidate.lane)
    return candidate.id, candidate.lane, kind, candidate.id.removeprefix("tool:")
