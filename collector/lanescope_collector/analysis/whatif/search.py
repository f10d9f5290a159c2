"""`tune`: looks for a better policy on earlier traffic, and reports on later traffic that it did not see."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.recorded import latest_policy, read_recorded
from lanescope_collector.analysis.tokens.advice import DEFAULT_RISK, check_risk, needed_calls
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import policy_text, source
from lanescope_collector.analysis.whatif.judge import Judge
from lanescope_collector.analysis.whatif.moves import Choice, reserve_moves, selection_choices
from lanescope_collector.analysis.whatif.policy_text import value_at
from lanescope_collector.analysis.whatif.run import Replay, replay
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms

MIN_REQUESTS = 30
SEARCH_SHARE = 0.7
SEARCH_REQUESTS = 600
CHECK_REQUESTS = 3_000
ROUNDS = 3
MIN_GAIN = 0.005  # A change must earn its place in the diff.


class Proposal(Struct, frozen=True, kw_only=True):
    improved: bool
    message: str
    policy: Policy
    toml: str
    changes: list[dict[str, Any]]
    searched: int
    holdout: Replay  # The starting policy against the proposal, on the later traffic.


def tune(
    reader: Reader,
    scope: Scope | None = None,
    *,
    policy: Policy | None = None,
    text: str | None = None,
    keep: Sequence[str] = (),
    max_cost_increase: float | None = None,
    cost_weight: float = 0.05,
    risk: float = DEFAULT_RISK,
) -> Proposal:
    """Start from `policy`, or the latest recorded one. `text` is its TOML, whose comments are then kept.

    `keep` names keys that must not change, such as `reserves.*`. `max_cost_increase` is a share.
    """
    check_risk(risk)
    traffic = Traffic(reader, scope)
    scope = traffic.scope
    earlier_slices, later_slices = _split(traffic)
    moment = from_ms(later_slices[0].first_ms)
    start = policy or (policy_text.from_toml(text) if text else latest_policy(Traffic(reader, scope)))
    assert start
    kept = _keys_matching(start, keep)

    earlier = _judge(traffic, earlier_slices, SEARCH_REQUESTS, start, cost_weight)
    needed, optional = reserve_moves(traffic.narrowed(until=moment), start, risk)
    search = _Search(earlier, start, kept, max_cost_increase)
    for move in needed:
        search.attempt([move], min_gain=-math.inf)
    search.climb([*([move] for move in optional), *selection_choices(earlier.requests, start)])
    best, reasons = search.best, search.reasons()

    later = _judge(traffic, later_slices, CHECK_REQUESTS, start, cost_weight)
    old, new = later.score(start), later.score(best)
    mends_reserve = any(key in reasons for move in needed for key in move.changes)
    holds_up = (new.value > old.value or mends_reserve) and new.costs_within(old, max_cost_increase)
    # The search saw a sample. No request in the whole scope may newly fail.
    improved = bool(reasons) and holds_up and not replay(reader, best, scope, baseline=start).new_failures
    if improved:
        message = f"Searched on {len(earlier.requests):,} requests before {moment:%Y-%m-%d %H:%M:%S} UTC."
        if "release" not in kept:
            reasons["release"] = "a changed policy needs its own name"
            best = best.override({"release": f"{start.release[:190]}-tuned"})
    else:
        message = "Nothing is better than the current policy."
        if reasons:
            message += " The best change that was found did not hold up on the rest of the traffic."
        if len(earlier.requests) < needed_calls(risk):
            message += (
                f" The reserves were left alone: at a risk of {risk:.1%} they need {needed_calls(risk):,} calls, "
                f"and the search had {len(earlier.requests):,} requests. Record more, or raise the risk."
            )
        best, reasons = start, {}
    changes = [
        {"key": key, "from": value_at(start, key), "to": value_at(best, key), "why": why}
        for key, why in reasons.items()
    ]
    return Proposal(
        improved=improved,
        message=message,
        policy=best,
        toml=policy_text.annotated(start, text, changes),
        changes=changes,
        searched=len(earlier.requests),
        holdout=replay(reader, best, replace(scope, since=moment), baseline=start),
    )


def _split(traffic: Traffic) -> tuple[list[source.Slice], list[source.Slice]]:
    """The stretches to search on, and the later ones to check on. Both hold replayable requests."""
    services = sorted(set(traffic.requests["service"]))
    if len(services) > 1:
        message = f"a policy serves one service. Choose one of {', '.join(services)} with --service."
        raise LanescopeError("invalid_query", message)
    slices = [each for each in source.slices(traffic.reader, traffic.scope) if each.replayable]
    counts = [each.replayable for each in slices]
    if len(slices) < 2 or sum(counts) < MIN_REQUESTS:
        message = f"tuning needs {MIN_REQUESTS} replayable requests, spread over time"
        raise LanescopeError("too_little_data", f"{message}; this scope has {sum(counts)}.")
    split = 1 + int(np.searchsorted(np.cumsum(counts), SEARCH_SHARE * sum(counts)))
    split = min(split, len(slices) - 1)
    return slices[:split], slices[split:]


def _keys_matching(policy: Policy, patterns: Sequence[str]) -> set[str]:
    keys, matched = policy_text.dotted_keys(policy), set()
    for pattern in patterns:
        found = {key for key in keys if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")}
        if not found:
            message = f"{pattern!r} matches no policy key. Name one such as reserves.output or lanes.memory."
            raise LanescopeError("invalid_query", message)
        matched |= found
    return matched


def _judge(
    traffic: Traffic, slices: list[source.Slice], count: int, start: Policy, cost_weight: float
) -> Judge:
    """One that scores on the latest `count` requests in `slices`."""
    requests, calls = [], dict[str, Any]()
    for rows, call_rows in source.windows(traffic.reader, traffic.scope, source.latest(slices, count)):
        requests += [request for request in read_recorded(rows) if request.policy]
        calls |= {call["allocation_id"]: call for call in call_rows.to_pylist()}
    return Judge(requests[-count:], calls, start, cost_weight)


class _Search:
    """Coordinate ascent: for each setting in turn, take the value that gains most."""

    def __init__(self, judge: Judge, start: Policy, kept: set[str], max_cost_increase: float | None) -> None:
        self._judge, self._kept, self._max_cost_increase = judge, kept, max_cost_increase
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

    def climb(self, choices: list[Choice]) -> None:
        for _ in range(ROUNDS):
            gained = [self.attempt(choice, min_gain=MIN_GAIN) for choice in choices]
            if not any(gained):
                return

    def attempt(self, choice: Choice, *, min_gain: float) -> bool:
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
                self.best, self._best_score = policy, score
                self._reasons.update(reasons)
                return True
        return False
