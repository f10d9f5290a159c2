"""`tune`: looks for a better policy on earlier traffic, and reports on later traffic that it did not see."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.tokens.advice import DEFAULT_RISK, check_risk, needed_calls
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import policy_text
from lanescope_collector.analysis.whatif.choices import LEVELS, Chooser, Option, nearest_editing, run_editing
from lanescope_collector.analysis.whatif.climb import Climb
from lanescope_collector.analysis.whatif.engine import Engine
from lanescope_collector.analysis.whatif.judge import Judge
from lanescope_collector.analysis.whatif.moves import reserve_moves, selection_choices
from lanescope_collector.analysis.whatif.observed_policy import unchanged_policy
from lanescope_collector.analysis.whatif.policy_text import value_at
from lanescope_collector.analysis.whatif.replay import Progress, compare
from lanescope_collector.analysis.whatif.results import Coverage, Replay, result
from lanescope_collector.analysis.whatif.source import Source, last_active
from lanescope_collector.analysis.whatif.split import TrafficPart, split
from lanescope_collector.analysis.whatif.tally import ReplaySettings, Tally, token_cost
from lanescope_collector.store.reader import Reader
from lanescope_collector.wording import count

# How much of each part is used. An allocation takes far longer to replay than a call that is known by its items.
SEARCH_REQUESTS = 6_000
SEARCH_ALLOCATIONS = 600
CHECK_REQUESTS = 20_000
CHECK_ALLOCATIONS = 3_000
STAGES = len(LEVELS) + 3
NOTHING = "Nothing is better than the current policy."


class Choice(Struct, frozen=True, kw_only=True):
    name: str
    policy: Policy
    toml: str
    changes: list[dict[str, Any]]
    holdout: Replay  # On the later traffic.


class Proposal(Struct, frozen=True, kw_only=True):
    improved: bool
    message: str
    policy: Policy
    toml: str
    changes: list[dict[str, Any]]
    searched: int
    holdout: Replay  # The starting policy against the proposal, on the later traffic.
    choice: str | None = None
    choices: list[Choice] = []  # From cautious to bold. Empty where neither clearing nor the cache can save.
    context_editing: dict[str, Any] | None = None  # Anthropic's nearest settings, and what they save there.


class _Limits(Struct, frozen=True):
    max_cost_increase: float | None
    cost_weight: float
    risk: float


class _Task(Struct, frozen=True):
    traffic: Traffic
    terms: ReplaySettings
    start: Policy
    text: str | None
    kept: set[str]
    choice: str
    advance: Callable[[], None]

    @property
    def model(self) -> str | None:
        tokens = self.traffic.calls.groupby("model")["input_tokens"].sum()
        return str(tokens.idxmax()) if len(tokens) else self.start.model

    def options(self, run: Callable[[Policy], Tally], best: Policy) -> dict[str, Option]:
        """For each level that finds a saving of its own."""
        chooser = Chooser(run, best, self.kept, self.terms.models)
        options = dict[str, Option]()
        for level in LEVELS:
            option = chooser.choose(level, self.model)
            if option.reasons and all(option.policy != other.policy for other in options.values()):
                options[level] = option
            self.advance()
        return options

    def offer(
        self, name: str, policy: Policy, reasons: dict[str, str], check: Callable[[Policy], Replay]
    ) -> Choice:
        if reasons and "release" not in self.kept:
            reasons = reasons | {"release": "a changed policy needs its own name"}
            policy = policy.override({"release": f"{self.start.release[:190]}-tuned"})
        changes = [
            {"key": key, "from": value_at(self.start, key), "to": value_at(policy, key), "why": why}
            for key, why in reasons.items()
            if value_at(self.start, key) != value_at(policy, key)
        ]
        toml = policy_text.annotated(self.start, self.text, changes)
        return Choice(name=name, policy=policy, toml=toml, changes=changes, holdout=check(policy))

    def pick(self, choices: list[Choice]) -> Choice | None:
        """The one asked for or, if that level found nothing of its own, the boldest before it."""
        allowed = list(LEVELS)[: list(LEVELS).index(self.choice) + 1]
        return next((each for each in reversed(choices) if each.name in allowed), None)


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
    choice: str = "balanced",
    progress: Progress = lambda done, total: None,
) -> Proposal:
    """Start from `policy`, the latest recorded one, or one that suits the calls. `text` is its TOML, whose comments are kept.

    `keep` names keys that must not change, such as `reserves.*`. `max_cost_increase` is a share.
    """
    check_risk(risk)
    if choice not in LEVELS:
        raise LanescopeError("invalid_query", f"the choice must be one of {', '.join(LEVELS)}.")
    source = _one_service(Traffic(reader, scope))
    traffic = source.traffic
    earlier, later, moment = split(source)
    # Without a policy of the user's or a live one to compare with, the comparison is with what was recorded.
    baseline = policy or (policy_text.from_toml(text) if text else latest_policy(traffic))
    if baseline is None and any(unit.allocations for unit in source.units):
        baseline = latest_policy(traffic.narrowed(shadow=True))
    if baseline is None:
        text = unchanged_policy(traffic)
    start = baseline or policy_text.from_toml(text or "")
    stages = iter(range(1, STAGES + 1))
    terms = ReplaySettings(reader.store.models(), bucket_ns=traffic.width_ns)
    task = _Task(
        traffic,
        terms,
        start,
        text,
        _keys_matching(start, keep),
        choice,
        lambda: progress(next(stages), STAGES),
    )

    def check(policy: Policy) -> Replay:
        before, after = compare(
            later.source, last_active(later.units, CHECK_REQUESTS), terms, policy, baseline
        )
        return result(before, after, Coverage(requests=later.requests, replayed=after.totals["requests"]))

    seen = earlier.held(terms, SEARCH_REQUESTS, SEARCH_ALLOCATIONS)
    task.advance()
    best = start
    reasons: dict[str, str] = {}
    nothing = f"No {choice} change saves anything on both the earlier and the later traffic."
    if seen.allocations:
        limits = _Limits(max_cost_increase, cost_weight, risk)
        best, reasons, nothing = _lanes_and_reserves(task, source, seen, later, moment, limits)
    task.advance()

    plain = task.offer("", best, reasons, check)
    least_gain = _gain(plain.holdout) if reasons else 0
    options = task.options(seen.run, best)
    choices = [
        task.offer(name, option.policy, reasons | option.reasons, check) for name, option in options.items()
    ]
    choices = [each for each in choices if not each.holdout.new_failures and _gain(each.holdout) > least_gain]
    chosen = task.pick(choices) or plain
    editing = None
    if chosen.policy.clear and chosen.name and not seen.allocations and "claude" in (task.model or ""):
        editing = _context_editing(seen, later.held(terms, CHECK_REQUESTS, CHECK_ALLOCATIONS), chosen.policy)
    task.advance()

    began = f"{moment:%Y-%m-%d %H:%M:%S} UTC"
    searched = f"Searched on {count(seen.requests, 'request')}, of traffic that began before {began}."
    return Proposal(
        improved=bool(chosen.changes),
        message=searched if chosen.changes else nothing,
        policy=chosen.policy,
        toml=chosen.toml,
        changes=chosen.changes,
        searched=seen.requests,
        holdout=chosen.holdout,
        choice=chosen.name or None,
        choices=choices,
        context_editing=editing,
    )


def _one_service(traffic: Traffic) -> Source:
    """If only one service has allocations, the policy is taken to be that one's."""
    source = Source(traffic)
    every = sorted({unit.service for unit in source.units})
    services = sorted({unit.service for unit in source.units if unit.allocations}) or every
    if len(services) > 1:
        message = f"a policy serves one service. Choose one of {', '.join(services)} with --service."
        raise LanescopeError("invalid_query", message)
    if not services or tuple(services) == traffic.scope.services:
        return source
    return Source(traffic.narrowed(services=tuple(services)))


def _lanes_and_reserves(
    task: _Task, source: Source, seen: Engine, later: TrafficPart, moment: datetime, limits: _Limits
) -> tuple[Policy, dict[str, str], str]:
    """The best policy, why each of its keys changed, and what to say if in the end none does."""
    start = task.start
    judge = Judge(seen, start, limits.cost_weight)
    needed, optional = reserve_moves(task.traffic.narrowed(until=moment), start, limits.risk)
    climb = Climb(judge, start, task.kept, limits.max_cost_increase)
    for move in needed:
        climb.attempt([move], min_gain=-math.inf)
    climb.climb([*([move] for move in optional), *selection_choices(judge.requests, start)])
    best = climb.best
    reasons = climb.reasons()

    nothing = NOTHING
    if reasons:
        nothing += " The best change that was found did not hold up on the rest of the traffic."
    if len(judge.requests) < needed_calls(limits.risk):
        nothing += (
            f" The reserves were left alone: at a risk of {limits.risk:.1%} they need {needed_calls(limits.risk):,} "
            f"calls, and the search had {len(judge.requests):,} requests. Record more, or raise the risk."
        )
    if not reasons:
        return start, {}, nothing
    unseen = later.held(task.terms, CHECK_REQUESTS, CHECK_ALLOCATIONS)
    if not unseen.allocations:
        return start, {}, nothing
    checker = Judge(unseen, start, limits.cost_weight)
    old = checker.score(start)
    new = checker.score(best)
    mends_reserve = any(key in reasons for move in needed for key in move.changes)
    holds_up = (new.value > old.value or mends_reserve) and new.costs_within(old, limits.max_cost_increase)
    # The search saw a sample. No request in the whole scope may newly fail.
    if holds_up and not compare(source, source.units, task.terms, best, start)[1].totals["new_failures"]:
        return best, reasons, nothing
    return start, {}, nothing


def _context_editing(seen: Engine, unseen: Engine, policy: Policy) -> dict[str, Any]:
    settings = nearest_editing(seen, policy)
    coverage = Coverage(requests=unseen.requests, replayed=unseen.requests)
    outcome = result(unseen.run(None), run_editing(unseen, policy, settings), coverage)
    return {
        "context_management": settings.settings(),
        "cache_lifetime": policy.cache_lifetime,
        "saving": outcome.share(outcome.saving_usd),
        "saving_with_rereads": outcome.share(outcome.saving_with_rereads_usd),
        "revisits": outcome.after["revisits"],
    }


def choice_rows(proposal: Proposal) -> list[dict[str, Any]]:
    """For a table. Savings are shares of the input bill."""
    rows = [
        {
            "choice": each.name + " (written)" * (each.name == proposal.choice),
            "saving": each.holdout.share(each.holdout.saving_usd),
            "saving_with_rereads": each.holdout.share(each.holdout.saving_with_rereads_usd),
            "revisits": each.holdout.after["revisits"],
        }
        for each in proposal.choices
    ]
    if editing := proposal.context_editing:
        rows.append({name: editing.get(name, "Anthropic's context editing") for name in rows[0]})
    return rows


def _gain(holdout: Replay) -> float:
    """In dollars with rereads or, where nothing has a price, in tokens a request."""
    if holdout.saving_with_rereads_usd is not None:
        return holdout.saving_with_rereads_usd
    before, after = (
        token_cost(tokens := side["selected_tokens"] or 0, tokens * (side["reusable_rate"] or 0))
        for side in (holdout.before, holdout.after)
    )
    return before - after


def _keys_matching(policy: Policy, patterns: Sequence[str]) -> set[str]:
    keys = policy_text.dotted_keys(policy)
    matched = set()
    for pattern in patterns:
        found = {key for key in keys if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")}
        if not found:
            message = f"{pattern!r} matches no policy key. Name one such as reserves.output or lanes.memory."
            raise LanescopeError("invalid_query", message)
        matched |= found
    return matched
