"""Coordinate ascent over lanes and reserves: for each setting in turn, take the value that gains most."""

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.whatif import policy_text
from lanescope_collector.analysis.whatif.judge import Judge, Score
from lanescope_collector.analysis.whatif.moves import Alternatives, Move
from lanescope_collector.analysis.whatif.policy_text import value_at

ROUNDS = 3
# A change is proposed only if it raises the score by more than this.
MIN_GAIN = 0.005


class _ScoredMove(Struct, frozen=True):
    policy: Policy
    score: Score
    reasons: dict[str, str]


class Climb:
    """Improves a policy one setting at a time.

    Invariant: `best` has the starting policy's values for the kept keys. On the sample, it fails no request that the
    starting policy serves, and it costs no more than `max_cost_increase` allows.
    """

    def __init__(
        self, judge: Judge, start: Policy, kept_keys: set[str], max_cost_increase: float | None
    ) -> None:
        self.best = start
        self._judge = judge
        self._kept_keys = kept_keys
        self._max_cost_increase = max_cost_increase
        self._start = start
        self._start_score = judge.score(start)
        self._best_score = self._start_score
        self._reasons: dict[str, str] = {}

    def reasons(self) -> dict[str, str]:
        """Return the reason for each key in which `best` differs from the starting policy."""
        return {
            key: why
            for key, why in self._reasons.items()
            if value_at(self.best, key) != value_at(self._start, key)
        }

    def climb(self, settings: list[Alternatives]) -> None:
        """Try every setting in turn, until a whole round gains nothing."""
        for _ in range(ROUNDS):
            gained = [self.attempt(alternatives, min_gain=MIN_GAIN) for alternatives in settings]
            if not any(gained):
                return

    def attempt(self, alternatives: Alternatives, *, min_gain: float) -> bool:
        """Take the best of one setting's moves if it gains more than `min_gain`, and return whether one was taken."""
        allowed = []
        for move in alternatives:
            if scored := self._score(move):
                allowed.append(scored)
        top = max((scored.score.value for scored in allowed), default=0.0)
        # Of the values that are about as good as the best, the first listed is the most modest.
        for scored in allowed:
            is_near_top = scored.score.value >= top - MIN_GAIN / 2
            if is_near_top and scored.score.value > self._best_score.value + min_gain:
                self.best = scored.policy
                self._best_score = scored.score
                self._reasons.update(scored.reasons)
                return True
        return False

    def _score(self, move: Move) -> _ScoredMove | None:
        """Score `best` with the move applied. Return None if the move changes nothing or is not allowed."""
        changes = {key: value for key, value in move.changes.items() if value != value_at(self.best, key)}
        if not changes or self._kept_keys.intersection(changes):
            return None
        try:
            policy = policy_text.with_values(self.best, changes)
        except LanescopeError:
            return None
        score = self._judge.score(policy)
        is_affordable = score.costs_within(self._start_score, self._max_cost_increase)
        if not is_affordable or not score.failures.issubset(self._start_score.failures):
            return None
        return _ScoredMove(policy, score, reasons=dict.fromkeys(changes, move.why))
