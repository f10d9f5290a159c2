"""Scores a policy on a sample of recorded requests, for `tune`."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.whatif.engine import Engine

STARVED_WEIGHT = 0.1


class Score(Struct, frozen=True):
    value: float
    cost: float  # As a multiple of the starting policy's.
    failures: set[str]  # Allocation ids.

    def costs_within(self, other: "Score", max_increase: float | None) -> bool:
        return max_increase is None or self.cost <= other.cost * (1 + max_increase)


class Judge:
    """A policy's value is the mean share of each lane's utility that it sends.

    The share of requests that starve, fail or have their answer cut, and the cost are taken off that.
    """

    def __init__(self, sample: Engine, start: Policy, cost_weight: float) -> None:
        self.sample = sample
        self.requests = sample.allocations
        self._cost_weight = cost_weight
        self._offered = Counter[str]()
        for request in self.requests:
            self._offered.update(_utility(each for each in request.candidates if not each.rejected))
        self._unit_cost = 1.0
        self._unit_cost = max(1.0, self.score(start).cost)

    def score(self, policy: Policy) -> Score:
        tally, outcomes = self.sample.survey(policy)
        sent = Counter[str]()
        failures = set()
        for request, outcome in zip(self.requests, outcomes, strict=True):
            if outcome.error:
                failures.add(request.facts["allocation_id"])
                continue
            fates = zip(request.candidates, outcome.reasons, strict=True)
            sent.update(_utility(candidate for candidate, reason in fates if reason is None))
        totals = tally.totals
        cost = tally.cost / self._unit_cost
        shares = [sent[lane] / offered for lane, offered in self._offered.items()]
        kept = sum(shares) / max(1, len(shares))
        trouble = (
            STARVED_WEIGHT * totals["starved"] + totals["failures"] + totals["truncated_answers"]
        ) / len(self.requests)
        return Score(kept - trouble - self._cost_weight * cost, cost, failures)


def _utility(candidates: Iterable[Candidate]) -> Counter[str]:
    """By lane. A repeat counts once, and a candidate with no utility still counts for a little."""
    distinct = {(each.lane, each.content_sha256): each.utility_microunits for each in candidates}
    by_lane = Counter[str]()
    for (lane, _), utility in distinct.items():
        by_lane[lane] += utility + 1
    return by_lane
