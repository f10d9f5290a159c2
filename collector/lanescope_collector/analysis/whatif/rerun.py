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
from lanescope.selection.allocation import check_set, decide, drop_for_repair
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

MAX_HISTORY_ALLOWANCE = 2**31 - 1


class Decisions(Struct, gc=False):
    """What one allocation decided. The first three lists have an entry for each candidate, in order."""

    policy: Policy
    reasons: list[str | None] = []  # Why it was dropped, or None. Empty if the allocation failed.
    tokens: list[int] = []
    cleared: list[bool] = []  # Empty if nothing was cleared.
    starved_lanes: list[str] = []
    stranded_tokens: int = 0
    error: str | None = None
    # In shadow or after a failure, the request goes out as the application made it.
    sent_unchanged: bool = False


class _LastCut(Struct, frozen=True, gc=False):
    """A conversation's latest cut, and how many messages its history had then."""

    messages: int
    cut: HistoryCut


def recorded_decisions(request: RecordedAllocation, *, was_sent: bool) -> Decisions:
    """Return what really happened to each candidate of a recorded allocation."""
    facts = request.facts
    columns = request.columns
    assert request.policy
    assert columns
    if facts["shadow"] or (facts["error"] and was_sent):
        return Decisions(
            policy=request.policy,
            reasons=["rejected" if candidate.rejected else None for candidate in request.candidates],
            tokens=[candidate.token_count.tokens for candidate in request.candidates],
            error=None if facts["shadow"] else facts["error"],
            sent_unchanged=True,
        )
    if facts["error"]:
        return Decisions(request.policy, error=facts["error"])
    cleared = []
    if columns.cleared and any(columns.cleared):
        cleared = list(map(bool, columns.cleared))
    return Decisions(
        policy=request.policy,
        reasons=[None if reason == SELECTED else REASONS[reason] for reason in columns.reason],
        tokens=columns.tokens,
        cleared=cleared,
        starved_lanes=[lane for lane in LANES if facts[f"{lane}_starved"]],
        stranded_tokens=facts["stranded_by_lanes"] or 0,
    )


class Rerun:
    """Applies a policy as the application would have: with its profiles, its adapted reserve and `fit`'s rules.

    Invariant: `_last_cuts` holds each conversation's latest cut under this policy. A cut never moves back, so requests
    must be given in time order.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._variants: dict[Hashable, Policy] = {}
        self._last_cuts: dict[Hashable, _LastCut] = {}

    def __call__(self, request: RecordedAllocation, call: StoredCall | None = None) -> Decisions:
        """Return what the allocator would decide on the request's candidates."""
        recorded_policy = request.policy
        recorded_error = request.facts["error"]
        removed = request.extras.removed
        assert recorded_policy
        policy = self._policy
        candidates = request.candidates
        if recorded_error and not candidates:
            # The request failed before any policy was applied, so it fails under every policy.
            return Decisions(policy, error=recorded_error)
        history = [candidate for candidate in candidates if candidate.step]
        thread = (request.facts["conversation"], history[0].content_sha256) if history else None
        try:
            policy = self._variant(request, recorded_policy)
            if policy == _without_learned(recorded_policy):
                policy = recorded_policy
            else:
                policy = self._with_learned(policy, recorded_policy, thread, len(history))
                if history:
                    candidates = _offered_under(policy, recorded_policy, candidates)
            # Preflight needs the content, so its verdict is carried over while the limits that it checked stay.
            keeps_verdict = bool(removed or recorded_error) and _limits(policy) == _limits(recorded_policy)
            if recorded_error == "preflight_failed" and keeps_verdict:
                return Decisions(policy, error=recorded_error)
            changes_output_cap = policy.output_cap != recorded_policy.output_cap
            if call and changes_output_cap and call.is_refused_at(policy.output_cap):
                return Decisions(policy, error="output_below_thinking_budget")
            if recorded_error:
                check_set(candidates)
            units, cut = select(policy, candidates)
            if keeps_verdict:
                drop_for_repair(units, set(removed))
        except LanescopeError as failure:
            return Decisions(policy, error=failure.code)
        if cut and request.facts["conversation"]:
            self._last_cuts[thread] = _LastCut(messages=len(history), cut=cut)
        decisions = decide(candidates, units)
        selected_tokens = sum([decision.tokens for decision in decisions if decision.reason is None])
        lanes = lane_totals(policy, candidates, decisions, policy.input_capacity - selected_tokens)
        cleared = [decision.cleared for decision in decisions] if policy.clear else []
        return Decisions(
            policy=policy,
            reasons=[decision.reason for decision in decisions],
            tokens=[decision.tokens for decision in decisions],
            cleared=cleared if any(cleared) else [],
            starved_lanes=[name for name, lane in lanes.items() if lane.starved],
            stranded_tokens=sum([lane.stranded_tokens for lane in lanes.values()]),
        )

    def _variant(self, request: RecordedAllocation, recorded_policy: Policy) -> Policy:
        """Return the policy as resolved for the request's task, tenant, output reserve and model."""
        facts = request.facts
        extras = request.extras
        task = facts["task"] if self._policy.profiles else None
        tenant = facts["tenant"] if self._policy.profiles else None
        output = recorded_policy.reserves.output
        fitted = facts["adapter_release"] is not None
        key = (task, tenant, output, fitted, extras.model, extras.output_cap)
        if key not in self._variants:
            policy = self._policy.resolve(task=task, tenant=tenant)
            policy = effective(policy, output=output, fitted=fitted)
            # Recorded policies are read in the same way, so that the two can be equal.
            policy = replace(policy, keep_first_user=bool(policy.keep_first_user))
            if fitted:
                policy = for_route(policy, None, extras.model, extras.output_cap)
            self._variants[key] = policy
        return self._variants[key]

    def _with_learned(
        self, policy: Policy, recorded_policy: Policy, thread: Hashable, messages: int
    ) -> Policy:
        """Return `policy` with what the application had learned at the time, scaled to this policy's limits."""
        recorded = recorded_policy.learned or Learned()
        correction = recorded.correction * policy.input_limit // recorded_policy.input_limit

        stand_in_tokens = recorded.stand_in_tokens
        if not stand_in_tokens and messages and marks_cuts(policy):
            stand_in_tokens = layout.STAND_IN.tokens

        cut = 0
        shrunk = 0
        is_calibrated = bool(policy.counter or recorded.correction)
        last = self._last_cuts.get(thread)
        if keeps_cuts(policy, calibrated=is_calibrated) and last and last.messages <= messages:
            cut = last.cut.cut
            shrunk = last.cut.shrunk

        lane_tokens = policy.lanes["conversation"].max_tokens
        recorded_lane_tokens = recorded_policy.lanes["conversation"].max_tokens
        allowance = recorded.history_allowance * lane_tokens // max(1, recorded_lane_tokens)
        learned = Learned(
            correction=correction,
            stand_in_tokens=stand_in_tokens,
            cut=cut,
            shrunk=shrunk,
            history_allowance=min(allowance, MAX_HISTORY_ALLOWANCE),
        )
        return policy if learned == Learned() else replace(policy, learned=learned)


def _without_learned(policy: Policy) -> Policy:
    return replace(policy, learned=None) if policy.learned else policy


def _limits(policy: Policy) -> tuple[int | None, ...]:
    """Return the limits that preflight checks."""
    return policy.input_limit, policy.input_capacity, policy.max_tools, policy.max_request_bytes


def _offered_under(policy: Policy, recorded_policy: Policy, candidates: list[Candidate]) -> list[Candidate]:
    """Return the candidates as `fit` would offer them under `policy`.

    It offers cleared forms, and pins the task, only where its policy asks for that.
    """
    if _clearing_rules(policy.clear) != _clearing_rules(recorded_policy.clear):
        candidates = list(candidates)
        for index, candidate in enumerate(candidates):
            if candidate.step and candidate.step.tools:
                candidates[index] = _with_cleared_form(candidate, policy.clear)
    if policy.keep_first_user and not recorded_policy.keep_first_user:
        for index, candidate in enumerate(candidates):
            if candidate.step and candidate.step.kind == "user":
                pinned = replace(candidate, required=True, step=replace(candidate.step, pinned=True))
                return [*candidates[:index], pinned, *candidates[index + 1 :]]
    return candidates


def _clearing_rules(clear: Clear | None) -> Hashable:
    """Return the settings that decide which items have a cleared form."""
    if clear is None:
        return None
    return clear.min_tokens, clear.tool_inputs, clear.except_tools


@lru_cache(maxsize=32_768)
def _with_cleared_form(candidate: Candidate, clear: Clear | None) -> Candidate:
    """Return a message of tool calls or results with the cleared form that `clear` gives it, or with none."""
    step = candidate.step
    count = candidate.token_count
    assert step
    if step.pinned or step.when_old == "summary":
        return candidate
    # Only the message's total is recorded, so its calls or results are taken to be of one size.
    item_tokens = count.tokens // len(step.tools)
    tokens = count.tokens
    for tool, call_id in zip(step.tools, step.call_ids, strict=False):
        if is_clearable(clear, tool, item_tokens, is_arguments=step.kind == "tool_call"):
            left = layout.cleared_tokens(tool, call_id, is_result=step.kind == "tool_result")
            tokens -= max(0, item_tokens - left)
    # The form for an old step, where there is one, is the last fallback.
    other_forms = candidate.fallbacks[:-1] if step.when_old else candidate.fallbacks
    if tokens == count.tokens:
        if step.when_old == "cleared":
            return replace(candidate, fallbacks=other_forms, step=replace(step, when_old=None))
        return candidate
    cleared_digest = digest([candidate.content_sha256, tokens])
    cleared_count = replace(count, tokens=tokens, counted_content_sha256=cleared_digest)
    form = Form(cleared_digest, candidate.content_sha256, cleared_count)
    return replace(candidate, fallbacks=(*other_forms, form), step=replace(step, when_old="cleared"))
