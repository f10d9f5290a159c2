"""Runs recorded requests under a policy, and adds up what happened."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.models.cost import Counts, Rates, input_cost
from lanescope.selection.allocation import check_set, decide, remove
from lanescope.selection.greedy import select
from lanescope.selection.policy import Policy, effective
from lanescope.selection.totals import lane_totals
from lanescope.telemetry.detail import SELECTED
from lanescope.vocabulary import LANES, REASONS
from lanescope_collector.analysis.recorded import Recorded
from lanescope_collector.analysis.whatif.reuse import Prefixes

Call = dict[str, Any]  # A row of replay_calls.sql.
Totals = Counter[Any]


class Outcome(Struct, gc=False):
    policy: Policy
    reasons: list[str | None]  # By position. Empty if the allocation failed.
    tokens: list[int]
    starved: list[str]
    stranded: int
    error: str | None = None


def as_recorded(request: Recorded) -> Outcome:
    facts, columns = request.facts, request.columns
    assert request.policy and columns
    if facts["error"]:
        return Outcome(request.policy, [], [], [], 0, facts["error"])
    reasons: list[str | None] = [None if reason == SELECTED else REASONS[reason] for reason in columns.reason]
    starved: list[str] = [lane for lane in LANES if facts[f"{lane}_starved"]]
    return Outcome(request.policy, reasons, columns.tokens, starved, facts["stranded_by_lanes"] or 0)


class Rerun:
    """Applies a policy as the application would have: with its profiles, its adapted reserve and `fit`'s rules."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._variants: dict[tuple[Any, ...], Policy] = {}

    def policy_for(self, request: Recorded) -> Policy:
        assert request.policy
        facts, profiled = request.facts, self._policy.profiles is not None
        task, tenant = (facts["task"], facts["tenant"]) if profiled else (None, None)
        key = (task, tenant, request.policy.reserves.output, facts["adapter_release"] is not None)
        if key not in self._variants:
            self._variants[key] = effective(
                self._policy.resolve(task=task, tenant=tenant), output=key[2], fitted=key[3]
            )
        return self._variants[key]

    def __call__(self, request: Recorded) -> Outcome:
        policy, candidates, error = self.policy_for(request), request.candidates, request.facts["error"]
        # Preflight needs the content, so its verdict is carried over while the limits that it checked stay.
        same_limits = (
            bool(request.removed or error) and request.policy and _limits(policy) == _limits(request.policy)
        )
        if error == "preflight_failed" and same_limits:
            return Outcome(policy, [], [], [], 0, error)
        try:
            if error:
                check_set(candidates)
            units, _ = select(policy, candidates)
            if same_limits:
                remove(units, set(request.removed))
        except LanescopeError as failure:
            return Outcome(policy, [], [], [], 0, failure.code)
        decisions = decide(candidates, units)
        remaining = policy.input_capacity - sum([each.tokens for each in decisions if each.reason is None])
        lanes = lane_totals(policy, candidates, decisions, remaining)
        return Outcome(
            policy,
            [each.reason for each in decisions],
            [each.tokens for each in decisions],
            [name for name, lane in lanes.items() if lane.starved],
            sum([lane.stranded_tokens for lane in lanes.values()]),
        )


def _limits(policy: Policy) -> tuple[int | None, ...]:
    return policy.input_limit, policy.input_capacity, policy.max_tools, policy.max_request_bytes


class Tally:
    """Sums for one policy. Add requests in time order."""

    def __init__(self) -> None:
        self.totals: Totals = Counter()
        self._prefixes = Prefixes()

    def add(self, request: Recorded, outcome: Outcome, call: Call | None) -> int:
        """Returns the utility that was selected."""
        totals, columns = self.totals, request.columns
        assert columns
        totals["requests"] += 1
        if outcome.error:
            totals["failures"] += 1
            return 0
        items, sizes, utility = [], [], 0
        for candidate, reason, tokens in zip(
            request.candidates, outcome.reasons, outcome.tokens, strict=True
        ):
            if reason is None:
                items.append((candidate.id, candidate.content_sha256, tokens))
                sizes.append(tokens)
                utility += candidate.utility_microunits
            else:
                totals[candidate.lane, reason] += 1
        selected = sum(sizes)
        reusable = self._prefixes.observe((call["provider"], call["model"]) if call else None, items, sizes)
        totals["candidates"] += len(outcome.reasons)
        totals["drops"] += len(outcome.reasons) - len(items)
        totals["selected_tokens"] += selected
        totals["reusable_tokens"] += reusable
        totals["utility"] += utility
        totals["stranded_tokens"] += min(outcome.stranded, outcome.policy.input_capacity - selected)
        if outcome.starved:
            totals["starved"] += 1
            for lane in outcome.starved:
                totals[lane, "starved"] += 1
        if call:
            self._add_call(call, outcome, selected - (request.facts["selected_tokens"] or 0), reusable)
        return utility

    def _add_call(self, call: Call, outcome: Outcome, growth: int, reusable: int) -> None:
        totals, given = self.totals, max(0, call["input_tokens"] + growth)
        if (call["output_tokens"] or 0) > outcome.policy.output_cap:
            totals["truncated_answers"] += 1
        if call["cache_read_tokens"] is not None:
            totals["billed_tokens"] += given
            totals["billed_reusable"] += reusable
            totals["recorded_reads"] += call["cache_read_tokens"]
        if call["input_price"] is not None:
            totals["priced_calls"] += 1
            uncached, cached = _input_cost(call, given, 0), _input_cost(call, given, min(given, reusable))
            totals["nanousd_uncached"] += round(1e9 * uncached)
            totals["nanousd_reusable"] += round(1e9 * (uncached - cached))


def _input_cost(call: Call, tokens: int, read: int) -> float:
    """What is not read is taken to be written in the same shares as on the recorded call."""
    scale = (tokens - read) / max(1, call["input_tokens"] - (call["cache_read_tokens"] or 0))
    written = (scale * (call[name] or 0) for name in ("cache_write_tokens", "cache_write_1h_tokens"))
    return float(
        input_cost(
            Counts(tokens, 0, read, *written), Rates._make(call[f"{name}_price"] for name in Rates._fields)
        )
    )


def figures(totals: Totals, recorded: Totals) -> dict[str, float | None]:
    """The cache is assumed to serve the same share of reusable tokens as it did in `recorded`."""

    def ratio(top: float, bottom: float) -> float | None:
        return top / bottom if bottom else None

    served = ratio(recorded["recorded_reads"], recorded["billed_reusable"]) or 0
    hit_rate = ratio(served * totals["billed_reusable"], totals["billed_tokens"])
    cost = max(0, totals["nanousd_uncached"] - served * totals["nanousd_reusable"]) / 1e9
    return {
        "failures": totals["failures"],
        "drops": totals["drops"],
        "drop_rate": ratio(totals["drops"], totals["candidates"]),
        "starved_rate": ratio(totals["starved"], totals["requests"]),
        "utility": ratio(totals["utility"] / 1e6, totals["requests"]),
        "selected_tokens": ratio(totals["selected_tokens"], totals["requests"]),
        "stranded_tokens": ratio(totals["stranded_tokens"], totals["requests"]),
        "reusable_rate": ratio(totals["reusable_tokens"], totals["selected_tokens"]),
        "token_hit_rate": hit_rate and min(1.0, hit_rate),
        "truncated_answers": totals["truncated_answers"],
        "input_cost_usd": cost if totals["priced_calls"] else None,
    }


def by_lane(before: Totals, after: Totals) -> Iterable[dict[str, Any]]:
    for lane in LANES:
        for what in ("starved", *REASONS):
            if before[lane, what] or after[lane, what]:
                yield {"lane": lane, "event": what, "before": before[lane, what], "after": after[lane, what]}
