"""Runs the allocator again on a recorded allocation's candidates."""

from collections.abc import Hashable
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.forms import is_clearable
from lanescope.content.stand_ins import marks_cuts
from lanescope.errors import LanescopeError
from lanescope.learning.learner import keeps_cuts
from lanescope.models.routes import for_route
from lanescope.selection.allocation import check_set, decide, remove
from lanescope.selection.candidate import Candidate, Form
from lanescope.selection.digests import digest
from lanescope.selection.greedy import select
from lanescope.selection.manifest import HistoryCut
from lanescope.selection.policy import Clear, Learned, Policy, effective
from lanescope.selection.totals import lane_totals
from lanescope.telemetry.detail import SELECTED
from lanescope.vocabulary import LANES, REASONS
from lanescope_collector.analysis.recorded import RecordedAllocation
from lanescope_collector.analysis.whatif import layout
from lanescope_collector.calls.record import StoredCall


class Decisions(Struct, gc=False):
    policy: Policy
    reasons: list[str | None] = []  # By position. Empty if the allocation failed.
    tokens: list[int] = []
    cleared: list[bool] = []  # Empty if none is.
    starved: list[str] = []
    stranded: int = 0
    error: str | None = None
    as_given: bool = False  # In shadow or after a failure, the request goes out as the application made it.


def as_recorded(request: RecordedAllocation, *, was_sent: bool) -> Decisions:
    facts = request.facts
    columns = request.columns
    assert request.policy
    assert columns
    if facts["shadow"] or (facts["error"] and was_sent):
        reasons: list[str | None] = ["rejected" if each.rejected else None for each in request.candidates]
        tokens = [each.token_count.tokens for each in request.candidates]
        error = None if facts["shadow"] else facts["error"]
        return Decisions(request.policy, reasons, tokens, error=error, as_given=True)
    if facts["error"]:
        return Decisions(request.policy, error=facts["error"])
    reasons = [None if reason == SELECTED else REASONS[reason] for reason in columns.reason]
    starved: list[str] = [lane for lane in LANES if facts[f"{lane}_starved"]]
    cleared = list(map(bool, columns.cleared)) if columns.cleared and any(columns.cleared) else []
    return Decisions(
        request.policy, reasons, columns.tokens, cleared, starved, facts["stranded_by_lanes"] or 0
    )


class Rerun:
    """Applies a policy as the application would have: with its profiles, its adapted reserve and `fit`'s rules.

    Give it requests in time order, since a conversation's cut never moves back.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._variants: dict[Hashable, Policy] = {}
        self._cuts: dict[Hashable, tuple[int, HistoryCut]] = {}

    def __call__(self, request: RecordedAllocation, call: StoredCall | None = None) -> Decisions:
        recorded = request.policy
        error = request.facts["error"]
        removed = request.extras.removed
        assert recorded
        policy = self._policy
        if error and not request.candidates:  # It failed before any policy had a say.
            return Decisions(policy, error=error)
        try:
            policy = self._variant(request, recorded)
            candidates = request.candidates
            steps = [each for each in candidates if each.step]
            thread = (request.facts["conversation"], steps[0].content_sha256) if steps else None
            if policy == (replace(recorded, learned=None) if recorded.learned else recorded):
                policy = recorded
            else:
                policy = self._with_learned(policy, recorded, thread, len(steps))
                candidates = _offered_under(policy, recorded, candidates) if steps else candidates
            # Preflight needs the content, so its verdict is carried over while the limits that it checked stay.
            same_limits = bool(removed or error) and _limits(policy) == _limits(recorded)
            if error == "preflight_failed" and same_limits:
                return Decisions(policy, error=error)
            if call and policy.output_cap != recorded.output_cap and call.is_refused_at(policy.output_cap):
                return Decisions(policy, error="output_below_thinking_budget")
            if error:
                check_set(candidates)
            units, cut = select(policy, candidates)
            if same_limits:
                remove(units, set(removed))
        except LanescopeError as failure:
            return Decisions(policy, error=failure.code)
        if cut and request.facts["conversation"]:
            self._cuts[thread] = (len(steps), cut)
        decisions = decide(candidates, units)
        remaining = policy.input_capacity - sum([each.tokens for each in decisions if each.reason is None])
        lanes = lane_totals(policy, candidates, decisions, remaining)
        cleared = [each.cleared for each in decisions] if policy.clear else []
        return Decisions(
            policy,
            [each.reason for each in decisions],
            [each.tokens for each in decisions],
            cleared if any(cleared) else [],
            [name for name, lane in lanes.items() if lane.starved],
            sum([lane.stranded_tokens for lane in lanes.values()]),
        )

    def _variant(self, request: RecordedAllocation, recorded: Policy) -> Policy:
        facts = request.facts
        extras = request.extras
        task, tenant = (facts["task"], facts["tenant"]) if self._policy.profiles else (None, None)
        output = recorded.reserves.output
        fitted = facts["adapter_release"] is not None
        key = (task, tenant, output, fitted, extras.model, extras.output_cap)
        if key not in self._variants:
            policy = effective(self._policy.resolve(task=task, tenant=tenant), output=output, fitted=fitted)
            # Recorded policies are read in the same way, so that the two can be equal.
            policy = replace(policy, keep_first_user=bool(policy.keep_first_user))
            self._variants[key] = (
                for_route(policy, None, extras.model, extras.output_cap) if fitted else policy
            )
        return self._variants[key]

    def _with_learned(self, policy: Policy, recorded: Policy, thread: Hashable, messages: int) -> Policy:
        was = recorded.learned or Learned()
        correction = was.correction * policy.input_limit // recorded.input_limit
        stand_in = was.stand_in_tokens or layout.STAND_IN.tokens * bool(messages and marks_cuts(policy))
        steady = keeps_cuts(policy, calibrated=bool(policy.counter or was.correction))
        earlier, cut = self._cuts.get(thread, (0, None))
        marks = (cut.cut, cut.shrunk) if steady and cut and earlier <= messages else (0, 0)
        most, recorded_most = (each.lanes["conversation"].max_tokens for each in (policy, recorded))
        allowance = min(was.history_allowance * most // max(1, recorded_most), 2**31 - 1)
        learned = Learned(correction, stand_in, *marks, history_allowance=allowance)
        return policy if learned == Learned() else replace(policy, learned=learned)


def _limits(policy: Policy) -> tuple[int | None, ...]:
    return policy.input_limit, policy.input_capacity, policy.max_tools, policy.max_request_bytes


def _offered_under(policy: Policy, recorded: Policy, candidates: list[Candidate]) -> list[Candidate]:
    """`fit` offers cleared forms, and pins the task, only where its policy asks."""
    if _clears(policy.clear) != _clears(recorded.clear):
        candidates = [
            _reformed(each, policy.clear) if each.step and each.step.tools else each for each in candidates
        ]
    if policy.keep_first_user and not recorded.keep_first_user:
        for index, each in enumerate(candidates):
            if each.step and each.step.kind == "user":
                pinned = replace(each, required=True, step=replace(each.step, pinned=True))
                return [*candidates[:index], pinned, *candidates[index + 1 :]]
    return candidates


def _clears(clear: Clear | None) -> Hashable:
    return clear and (clear.min_tokens, clear.tool_inputs, clear.except_tools)


@lru_cache(maxsize=32_768)
def _reformed(candidate: Candidate, clear: Clear | None) -> Candidate:
    """The results in one message are taken to be of one size."""
    step = candidate.step
    count = candidate.token_count
    assert step
    if step.pinned or step.when_old == "summary":
        return candidate
    each = count.tokens // len(step.tools)
    tokens = count.tokens - sum(
        max(0, each - layout.cleared_tokens(step.kind == "tool_result", tool, name))
        for tool, name in zip(step.tools, step.call_ids, strict=False)
        if is_clearable(clear, tool, each, is_arguments=step.kind == "tool_call")
    )
    others = candidate.fallbacks[:-1] if step.when_old else candidate.fallbacks
    if tokens == count.tokens:
        was_cleared = step.when_old == "cleared"
        return (
            replace(candidate, fallbacks=others, step=replace(step, when_old=None))
            if was_cleared
            else candidate
        )
    content = digest([candidate.content_sha256, tokens])
    form = Form(
        content, candidate.content_sha256, replace(count, tokens=tokens, counted_content_sha256=content)
    )
    return replace(candidate, fallbacks=(*others, form), step=replace(step, when_old="cleared"))
