"""`tune`: looks for a better policy on earlier traffic, and reports on later traffic that it did not see."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.tokens.advice import DEFAULT_RISK, check_risk, needed_calls
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.analysis.whatif import policy_text, source
from lanescope_collector.analysis.whatif.choices import LEVELS, Chooser, Option, nearest_editing, run_editing
from lanescope_collector.analysis.whatif.climb import Climb
from lanescope_collector.analysis.whatif.judge import Judge
from lanescope_collector.analysis.whatif.moves import reserve_moves, selection_choices
from lanescope_collector.analysis.whatif.needs import unchanged_policy
from lanescope_collector.analysis.whatif.policy_text import value_at
from lanescope_collector.analysis.whatif.results import Replay, result
from lanescope_collector.analysis.whatif.run import Progress, replay
from lanescope_collector.analysis.whatif.tally import Tally, Terms
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms
from lanescope_collector.wording import count

MIN_REQUESTS = 30
SEARCH_SHARE = 0.7
SEARCH_REQUESTS, CHECK_REQUESTS = 600, 3_000  # Allocations.
SEARCH_CALLS, CHECK_CALLS = 6_000, 20_000  # Observed calls.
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


class _Task(Struct, frozen=True):
    traffic: Traffic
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
        chooser, options = (
            Chooser(run, best, self.kept, self.traffic.reader.store.models()),
            dict[str, Option](),
        )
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
    traffic, stages = Traffic(reader, scope), iter(range(1, STAGES + 1))
    allocating = sorted(set(traffic.requests.loc[traffic.requests["replayable"] > 0, "service"]))
    services = allocating or source.observed_services(traffic)
    if len(services) > 1:
        raise LanescopeError(
            "invalid_query",
            f"a policy serves one service. Choose one of {', '.join(services)} with --service.",
        )
    traffic = traffic.narrowed(services=tuple(services))
    given = policy or (policy_text.from_toml(text) if text else None)

    def task(start: Policy, toml: str | None) -> _Task:
        return _Task(
            traffic, start, toml, _keys_matching(start, keep), choice, lambda: progress(next(stages), STAGES)
        )

    if allocating:
        start = given or latest_policy(traffic)
        assert start
        return _tune_allocations(task(start, text), max_cost_increase, cost_weight, risk)
    threads = source.threads(traffic, services)
    split = _split([thread.calls for thread in threads], "in two conversations or more")
    if given is None:
        text = unchanged_policy(traffic)
    return _tune_observed(
        task(given or policy_text.from_toml(text or ""), text), threads[:split], threads[split:], given
    )


def _tune_observed(
    task: _Task, earlier: list[source.Thread], later: list[source.Thread], baseline: Policy | None
) -> Proposal:
    traffic, terms = task.traffic, Terms(task.traffic.reader.store.models(), bucket_ns=task.traffic.width_ns)
    earlier = source.last_active(earlier, SEARCH_CALLS)
    seen = source.conversations(traffic, earlier, terms)
    task.advance()
    options = task.options(seen.run, task.start)
    unseen = source.conversations(traffic, source.last_active(later, CHECK_CALLS), terms)

    def check(policy: Policy) -> Replay:
        return result(*unseen.compare(policy, baseline), sum(thread.calls for thread in later), [])

    choices = [task.offer(name, option.policy, option.reasons, check) for name, option in options.items()]
    choices = [each for each in choices if _holds_up(each.holdout)]
    task.advance()
    chosen, editing = task.pick(choices), None
    if chosen and chosen.policy.clear and "claude" in (task.model or ""):
        settings = nearest_editing(seen, chosen.policy)
        outcome = result(unseen.run(None), run_editing(unseen, chosen.policy, settings), 0, [])
        editing = {
            "context_management": settings.settings(),
            "cache_lifetime": chosen.policy.cache_lifetime,
            "saving": outcome.share(outcome.saving_usd),
            "saving_with_rereads": outcome.share(outcome.saving_with_rereads_usd),
            "revisits": outcome.after["revisits"],
        }
    task.advance()
    searched = sum(thread.calls for thread in earlier)
    message = (
        f"Searched on {count(searched, 'call')} in {count(len(earlier), 'conversation')} that began before "
        f"{from_ns(later[0].first_ns):%Y-%m-%d %H:%M:%S} UTC."
    )
    if chosen is None:
        message = f"No {task.choice} change saves anything on both the earlier and the later conversations."
    proposal = _proposal(chosen or task.offer("", task.start, {}, check), message, searched, choices)
    return replace(proposal, context_editing=editing)


def _tune_allocations(
    task: _Task, max_cost_increase: float | None, cost_weight: float, risk: float
) -> Proposal:
    traffic, start = task.traffic, task.start
    time_slots = [each for each in source.time_slots(traffic.reader, traffic.scope) if each.replayable]
    split = _split([each.replayable for each in time_slots], "spread over time")
    moment = from_ms(time_slots[split].first_ms)
    check = partial(replay, traffic.reader, scope=replace(traffic.scope, since=moment), baseline=start)

    earlier = Judge(source.sample(traffic, time_slots[:split], SEARCH_REQUESTS), start, cost_weight)
    needed, optional = reserve_moves(traffic.narrowed(until=moment), start, risk)
    climb = Climb(earlier, start, task.kept, max_cost_increase)
    for move in needed:
        climb.attempt([move], min_gain=-math.inf)
    climb.climb([*([move] for move in optional), *selection_choices(earlier.requests, start)])
    best, reasons = climb.best, climb.reasons()
    task.advance()

    later = Judge(source.sample(traffic, time_slots[split:], CHECK_REQUESTS), start, cost_weight)
    old, new = later.score(start), later.score(best)
    mends_reserve = any(key in reasons for move in needed for key in move.changes)
    holds_up = (new.value > old.value or mends_reserve) and new.costs_within(old, max_cost_increase)
    # The search saw a sample. No request in the whole scope may newly fail.
    sound = (
        bool(reasons)
        and holds_up
        and not replay(traffic.reader, best, traffic.scope, baseline=start).new_failures
    )
    message = NOTHING + " The best change that was found did not hold up on the rest of the traffic." * bool(
        reasons
    )
    best, reasons = (best, reasons) if sound else (start, {})
    task.advance()

    choices, before = [], later.sample.run(best).cost
    for name, option in task.options(earlier.sample.run, best).items():
        if later.sample.run(option.policy).cost < before:
            choices.append(task.offer(name, option.policy, reasons | option.reasons, check))
    choices = [each for each in choices if not each.holdout.new_failures]
    chosen, searched = task.pick(choices) or task.offer("", best, reasons, check), len(earlier.requests)
    task.advance()
    if chosen.changes:
        message = f"Searched on {searched:,} requests before {moment:%Y-%m-%d %H:%M:%S} UTC."
    elif searched < needed_calls(risk):
        message += (
            f" The reserves were left alone: at a risk of {risk:.1%} they need {needed_calls(risk):,} calls, "
            f"and the search had {searched:,} requests. Record more, or raise the risk."
        )
    return _proposal(chosen, message, searched, choices)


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


def _holds_up(holdout: Replay) -> bool:
    if holdout.saving_with_rereads_usd is None:
        return not holdout.new_failures and bool(holdout.changed)
    return not holdout.new_failures and holdout.saving_with_rereads_usd > 0


def _proposal(chosen: Choice, message: str, searched: int, choices: list[Choice]) -> Proposal:
    return Proposal(
        improved=bool(chosen.changes),
        message=message,
        policy=chosen.policy,
        toml=chosen.toml,
        changes=chosen.changes,
        searched=searched,
        holdout=chosen.holdout,
        choice=chosen.name or None,
        choices=choices,
    )


def _split(counts: list[int], spread: str) -> int:
    """How many parts to search on. At least one is left to check on."""
    if len(counts) < 2 or sum(counts) < MIN_REQUESTS:
        message = f"tuning needs {MIN_REQUESTS} replayable requests, {spread}"
        raise LanescopeError("too_little_data", f"{message}; this scope has {sum(counts)}.")
    return min(1 + int(np.searchsorted(np.cumsum(counts), SEARCH_SHARE * sum(counts))), len(counts) - 1)


def _keys_matching(policy: Policy, patterns: Sequence[str]) -> set[str]:
    keys, matched = policy_text.dotted_keys(policy), set()
    for pattern in patterns:
        found = {key for key in keys if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")}
        if not found:
            message = f"{pattern!r} matches no policy key. Name one such as reserves.output or lanes.memory."
            raise LanescopeError("invalid_query", message)
        matched |= found
    return matched
