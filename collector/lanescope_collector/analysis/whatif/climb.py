"""Coordinate ascent over lanes and reserves: for each setting in turn, take the value that gains most."""

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.whatif import policy_text
from lanescope_collector.analysis.whatif.judge import Judge
from lanescope_collector.analysis.whatif.moves import Alternatives
from lanescope_collector.analysis.whatif.policy_text import value_at

ROUNDS = 3
MIN_GAIN = 0.005  # A change must earn its place in the diff.


class Climb:
    def __init__(self, judge: Judge, start: Policy, kept: set[str], max_cost_increase: float | None) -> None:
        self._judge = judge
        self._kept = kept
        self._max_cost_increase = max_cost_increase
        self._start = self.best = start
        self._start_score = self._best_score = judge.score(start)
        self._reasons: dict[str, str] = {}

    def reasons(self) -> dict[str, str]:
        """Why each key of `best` differs from the start."""
        return {
            key: why
            for key, why in self._reasons.items()
            if value_at(self.best, key) != value_at(self._start, key)
        }

    def climb(self, choices: list[Alternatives]) -> None:
        for _ in range(ROUNDS):
            gained = [self.attempt(choice, min_gain=MIN_GAIN) for choice in choices]
            if not any(gained):
                return

    def attempt(self, choice: Alternatives, *, min_gain: float) -> bool:
        allowed = []
        for move in choice:
            changes = {key: value for key, value in move.changes.items() if value != value_at(self.best, key)}
            if not changes or self._kept.intersection(changes):
                continue
            try:
                policy = policy_text.with_values(self.best, changes)
            except LanescopeError:
                continue
            score = self._judge.score(policy)
            affordable = score.costs_within(self._start_score, self._max_cost_increase)
            if affordable and score.failures <= self._start_score.failures:
                allowed.append((score, policy, dict.fromkeys(changes, move.why)))
        # Of the values that are about as good as the best, the first listed is the most modest.
        top = max((score.value for score, _, _ in allowed), default=0.0)
        for score, policy, reasons in allowed:
            if score.value >= top - MIN_GAIN / 2 and score.value > self._best_score.value + min_gain:
                self.best = policy
                self._best_score = score
                self._reasons.update(reasons)
                return True
        return False
