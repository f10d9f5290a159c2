"""Scores a policy on a sample of recorded requests, for `tune`."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.whatif.engine import Engine

STARVED_WEIGHT = 0.1


class Score(Struct, frozen=True):
    value: float  # Higher is better.
    cost: float  # As a multiple of the starting policy's cost.
    failures: set[str]  # The ids of the allocations that fail.

    def costs_within(self, other: "Score", max_increase: float | None) -> bool:
        return max_increase is None or self.cost <= other.cost * (1 + max_increase)


class Judge:
    """Scores policies on one sample of allocations.

    value = mean over lanes of (utility sent / utility offered)
            - (STARVED_WEIGHT * starved + failures + truncated answers) / requests
            - cost_weight * cost
    """

    def __init__(self, sample: Engine, start: Policy, cost_weight: float) -> None:
        self.requests = sample.allocations
        self._sample = sample
        self._cost_weight = cost_weight
        self._offered = Counter[str]()
        for request in self.requests:
            offered = [candidate for candidate in request.candidates if not candidate.rejected]
            self._offered.update(_utility_by_lane(offered))
        start_tally, _ = sample.survey(start)
        self._start_cost = max(1.0, start_tally.cost)

    def score(self, policy: Policy) -> Score:
        tally, all_decisions = self._sample.survey(policy)
        sent = Counter[str]()
        failures = set()
        for request, decisions in zip(self.requests, all_decisions, strict=True):
            if decisions.error:
                failures.add(request.facts["allocation_id"])
                continue
            decided = zip(request.candidates, decisions.reasons, strict=True)
            sent.update(_utility_by_lane(candidate for candidate, reason in decided if reason is None))
        totals = tally.totals
        cost = tally.cost / self._start_cost
        shares = [sent[lane] / offered for lane, offered in self._offered.items()]
        mean_share = sum(shares) / max(1, len(shares))
        problems = STARVED_WEIGHT * totals["starved"] + totals["failures"] + totals["truncated_answers"]
        value = mean_share - problems / len(self.requests) - self._cost_weight * cost
        return Score(value=value, cost=cost, failures=failures)


def _utility_by_lane(candidates: Iterable[Candidate]) -> Counter[str]:
    """Return each lane's utility. A repeat counts once, and a candidate with no utility still counts for a little."""
    distinct = {
        (candidate.lane, candidate.content_sha256): candidate.utility_microunits for candidate in candidates
    }
    by_lane = Counter[str]()
    for (lane, _), utility in distinct.items():
        by_lane[lane] += utility + 1
    return by_lane
