"""Scores a policy on a sample of recorded requests, for `tune`."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.recorded import Recorded
from lanescope_collector.analysis.whatif.outcomes import Call, Rerun, Tally

CACHED_PRICE = 0.1  # Of the uncached price, as most providers charge.
STARVED_WEIGHT = 0.1


class Score(Struct, frozen=True):
    value: float
    cost: float  # As a multiple of the starting policy's.
    failures: set[str]  # Allocation ids.

    def costs_within(self, other: "Score", max_increase: float | None) -> bool:
        return max_increase is None or self.cost <= other.cost * (1 + max_increase)


class Judge:
    """A policy's value is the mean share of each lane's utility that it sends.

    The share of requests that starve, the share that fail, and the cost are taken off that.
    """

    def __init__(
        self, requests: list[Recorded], calls: dict[str, Call], start: Policy, cost_weight: float
    ) -> None:
        self.requests, self._calls, self._cost_weight = requests, calls, cost_weight
        self._offered = Counter[str]()
        for request in requests:
            self._offered.update(_utility(each for each in request.candidates if not each.rejected))
        self._unit_cost = 1.0
        self._unit_cost = max(1.0, self.score(start).cost)

    def score(self, policy: Policy) -> Score:
        rerun, tally = Rerun(policy), Tally()
        sent, failures = Counter[str](), set()
        for request in self.requests:
            name, outcome = request.facts["allocation_id"], rerun(request)
            tally.add(request, outcome, self._calls.get(name))
            if outcome.error:
                failures.add(name)
                continue
            fates = zip(request.candidates, outcome.reasons, strict=True)
            sent.update(_utility(candidate for candidate, reason in fates if reason is None))
        totals = tally.totals
        paid_tokens = totals["selected_tokens"] - (1 - CACHED_PRICE) * totals["reusable_tokens"]
        cost = paid_tokens / self._unit_cost
        shares = [sent[lane] / offered for lane, offered in self._offered.items()]
        kept = sum(shares) / max(1, len(shares))
        trouble = (STARVED_WEIGHT * totals["starved"] + totals["failures"]) / len(self.requests)
        return Score(kept - trouble - self._cost_weight * cost, cost, failures)


def _utility(candidates: Iterable[Candidate]) -> Counter[str]:
    """By lane. A repeat counts once, and a candidate with no utility still counts for a little."""
    distinct = {(each.lane, each.content_sha256): each.utility_microunits for each in candidates}
    by_lane = Counter[str]()
    for (lane, _), utility in distinct.items():
        by_lane[lane] += utility + 1
    return by_lane
