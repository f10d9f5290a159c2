"""`tune` looks for a better policy on earlier traffic, and reports on later traffic that it did not see."""

import math
from collections.abc import Callable, Sequence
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
from lanescope_collector.analysis.whatif.moves import reserve_moves, selection_moves
from lanescope_collector.analysis.whatif.observed_policy import unchanged_policy
from lanescope_collector.analysis.whatif.policy_text import value_at
from lanescope_collector.analysis.whatif.replay import Progress, compare
from lanescope_collector.analysis.whatif.results import Coverage, Replay, build_replay
from lanescope_collector.analysis.whatif.setting_advice import SettingAdvice, advise
from lanescope_collector.analysis.whatif.source import Source, last_active
from lanescope_collector.analysis.whatif.split import TrafficSplit, split
from lanescope_collector.analysis.whatif.tally import ReplaySettings, token_cost
from lanescope_collector.store.reader import Reader
from lanescope_collector.wording import count, timestamp

# How much of each part is used. An allocation takes far longer to replay than a call that is known by its items.
SEARCH_REQUESTS = 6_000
SEARCH_ALLOCATIONS = 600
CHECK_REQUESTS = 20_000
CHECK_ALLOCATIONS = 3_000
# Progress is reported after each level, and after loading, the search over lanes, and the checks.
STAGES = len(LEVELS) + 3
NOTHING_BETTER = "Nothing is better than the current policy."


class Choice(Struct, frozen=True, kw_only=True):
    """One policy that `tune` offers."""

    name: str
    policy: Policy
    toml: str
    changes: list[dict[str, Any]]
    # Its replay on the later traffic.
    holdout: Replay


class Proposal(Struct, frozen=True, kw_only=True):
    """The result of `tune`: the chosen policy, and the other choices."""

    improved: bool
    message: str
    policy: Policy
    toml: str
    changes: list[dict[str, Any]]
    searched: int
    # The starting policy against the proposal, on the later traffic.
    holdout: Replay
    choice: str | None = None
    # From cautious to bold. It is empty where neither clearing nor the cache can save.
    choices: list[Choice] = []
    # The nearest settings for Anthropic's context editing, and what they save on the later traffic.
    context_editing: dict[str, Any] | None = None
    # For a coding agent, the settings of its own that would have saved money on all of the traffic.
    settings: list[SettingAdvice] = []


class _Limits(Struct, frozen=True, kw_only=True):
    """The user's limits on the search over lanes and reserves."""

    max_cost_increase: float | None
    cost_weight: float
    risk: float


class _Start(Struct, frozen=True, kw_only=True):
    """The policy that the search starts from."""

    policy: Policy
    # Its TOML, if there is one whose comments should be kept.
    text: str | None
    # What proposals are compared with. None stands for the traffic as it was recorded.
    baseline: Policy | None


class _LaneResult(Struct, frozen=True):
    """What the search over lanes and reserves found."""

    policy: Policy
    # For each key that changed, the reason.
    reasons: dict[str, str]
    # What to say if, in the end, nothing changes.
    message_if_unchanged: str


class _Search(Struct, frozen=True, kw_only=True):
    """The fixed inputs of one run of `tune`, and the steps that use them."""

    source: Source
    parts: TrafficSplit
    settings: ReplaySettings
    start: _Start
    kept_keys: set[str]
    finish_stage: Callable[[], None]

    @property
    def main_model(self) -> str | None:
        """The model that took most input."""
        tokens = self.source.traffic.calls.groupby("model")["input_tokens"].sum()
        return str(tokens.idxmax()) if len(tokens) else self.start.policy.model

    def load_earlier(self) -> Engine:
        return self.parts.earlier.load(
            self.settings, max_requests=SEARCH_REQUESTS, max_allocations=SEARCH_ALLOCATIONS
        )

    def load_later(self) -> Engine:
        return self.parts.later.load(
            self.settings, max_requests=CHECK_REQUESTS, max_allocations=CHECK_ALLOCATIONS
        )

    def options(self, earlier: Engine, policy: Policy) -> dict[str, Option]:
        """Return the best option of each level, leaving out a level that finds no saving of its own."""
        chooser = Chooser(earlier.run, policy, self.kept_keys, self.settings.models)
        options = dict[str, Option]()
        for level in LEVELS:
            option = chooser.choose(level, self.main_model)
            is_new = all(option.policy != other.policy for other in options.values())
            if option.reasons and is_new:
                options[level] = option
            self.finish_stage()
        return options

    def make_choice(self, name: str, policy: Policy, reasons: dict[str, str]) -> Choice:
        """Give `policy` a release name, list its changes, and replay it on the later traffic."""
        start = self.start.policy
        if reasons and "release" not in self.kept_keys:
            reasons = reasons | {"release": "a changed policy needs its own name"}
            policy = policy.override({"release": policy_text.suffixed_release(start, "tuned")})
        changes = []
        for key, why in reasons.items():
            old = value_at(start, key)
            new = value_at(policy, key)
            if old != new:
                changes.append({"key": key, "from": old, "to": new, "why": why})
        toml = policy_text.annotated(start, self.start.text, changes)
        return Choice(
            name=name, policy=policy, toml=toml, changes=changes, holdout=self._replay_later(policy)
        )

    def _replay_later(self, policy: Policy) -> Replay:
        later = self.parts.later
        units = last_active(later.units, CHECK_REQUESTS)
        before, after = compare(
            later.source, units, self.settings, policy=policy, baseline=self.start.baseline
        )
        return build_replay(
            before, after, Coverage(requests=later.requests, replayed=after.totals["requests"])
        )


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
    """Search for a better policy, and test it on later traffic that the search did not see.

    The search starts from `policy`, the latest recorded one, or one that suits the calls. `text` is that policy's TOML,
    whose comments are kept. `keep` names keys that must not change, such as `reserves.*`. `max_cost_increase` is a share.
    """
    check_risk(risk)
    if choice not in LEVELS:
        raise LanescopeError("invalid_query", f"the choice must be one of {', '.join(LEVELS)}.")
    source = _one_service(Traffic(reader, scope))
    parts = split(source)
    start = _find_start(source, policy, text)
    stages = iter(range(1, STAGES + 1))
    search = _Search(
        source=source,
        parts=parts,
        settings=ReplaySettings(reader.store.models(), bucket_ns=source.traffic.width_ns),
        start=start,
        kept_keys=_keys_matching(start.policy, keep),
        finish_stage=lambda: progress(next(stages), STAGES),
    )
    earlier = search.load_earlier()
    search.finish_stage()

    if earlier.allocations:
        limits = _Limits(max_cost_increase=max_cost_increase, cost_weight=cost_weight, risk=risk)
        lanes = _tune_lanes_and_reserves(search, earlier, limits)
    else:
        message = f"No {choice} change saves anything on both the earlier and the later traffic."
        lanes = _LaneResult(start.policy, {}, message)
    search.finish_stage()

    lanes_only = search.make_choice("", lanes.policy, lanes.reasons)
    min_gain = _gain(lanes_only.holdout) if lanes.reasons else 0
    choices = _saving_choices(search, earlier, lanes, min_gain)
    chosen = _pick(choices, choice) or lanes_only
    editing = _context_editing(search, earlier, chosen)
    search.finish_stage()

    began = timestamp(parts.moment)
    searched = f"Searched on {count(earlier.requests, 'request')}, of traffic that began before {began}."
    return Proposal(
        improved=bool(chosen.changes),
        message=searched if chosen.changes else lanes.message_if_unchanged,
        policy=chosen.policy,
        toml=chosen.toml,
        changes=chosen.changes,
        searched=earlier.requests,
        holdout=chosen.holdout,
        choice=chosen.name or None,
        choices=choices,
        context_editing=editing,
        settings=advise(source.traffic, source.units[0].service),
    )


def _one_service(traffic: Traffic) -> Source:
    """Return the traffic of the one service to tune. If only one service has allocations, it is that one."""
    source = Source(traffic)
    services = sorted({unit.service for unit in source.units if unit.allocations})
    if not services:
        services = sorted({unit.service for unit in source.units})
    if len(services) > 1:
        message = f"a policy serves one service. Choose one of {', '.join(services)} with --service."
        raise LanescopeError("invalid_query", message)
    if not services or tuple(services) == traffic.scope.services:
        return source
    return Source(traffic.narrowed(services=tuple(services)))


def _find_start(source: Source, policy: Policy | None, text: str | None) -> _Start:
    """Return the first that exists of: the user's policy, the live one, a shadowed one, and one that suits the calls."""
    traffic = source.traffic
    if policy is None:
        policy = policy_text.from_toml(text) if text else latest_policy(traffic)
    if policy is None and any(unit.allocations for unit in source.units):
        policy = latest_policy(traffic.narrowed(shadow=True))
    if policy:
        return _Start(policy=policy, text=text, baseline=policy)
    # There is no policy to compare with, so the comparison is with what was recorded.
    text = unchanged_policy(traffic)
    return _Start(policy=policy_text.from_toml(text), text=text, baseline=None)


def _tune_lanes_and_reserves(search: _Search, earlier: Engine, limits: _Limits) -> _LaneResult:
    """Search on the earlier traffic, and keep the result only if it also holds on the later traffic."""
    start = search.start.policy
    source = search.source
    judge = Judge(earlier, start, limits.cost_weight)
    earlier_traffic = source.traffic.narrowed(until=search.parts.moment)
    needed, optional = reserve_moves(earlier_traffic, start, limits.risk)
    climb = Climb(judge, start, search.kept_keys, limits.max_cost_increase)
    # A reserve that the risk requires is raised even if that lowers the score.
    for move in needed:
        climb.attempt([move], min_gain=-math.inf)
    settings_to_try = [[move] for move in optional]
    settings_to_try += selection_moves(judge.requests, start)
    climb.climb(settings_to_try)
    reasons = climb.reasons()

    message = _message_if_unchanged(len(judge.requests), limits.risk, found_change=bool(reasons))
    unchanged = _LaneResult(start, {}, message)
    if not reasons:
        return unchanged
    later = search.load_later()
    if not later.allocations:
        return unchanged
    later_judge = Judge(later, start, limits.cost_weight)
    old = later_judge.score(start)
    new = later_judge.score(climb.best)
    raises_needed_reserve = any(move.changes.keys() & reasons.keys() for move in needed)
    is_better = new.value > old.value or raises_needed_reserve
    if not is_better or not new.costs_within(old, limits.max_cost_increase):
        return unchanged
    # The search saw a sample. No request in the whole scope may newly fail.
    _, after = compare(source, source.units, search.settings, policy=climb.best, baseline=start)
    if after.totals["new_failures"]:
        return unchanged
    return _LaneResult(climb.best, reasons, message)


def _message_if_unchanged(requests: int, risk: float, *, found_change: bool) -> str:
    message = NOTHING_BETTER
    if found_change:
        message += " The best change that was found did not hold up on the rest of the traffic."
    if requests < needed_calls(risk):
        message += (
            f" The reserves were left alone: at a risk of {risk:.1%} they need {needed_calls(risk):,} "
            f"calls, and the search had {requests:,} requests. Record more, or raise the risk."
        )
    return message


def _saving_choices(search: _Search, earlier: Engine, lanes: _LaneResult, min_gain: float) -> list[Choice]:
    """Return the levels that save more than `min_gain` on the later traffic, and make no request fail there."""
    choices = []
    for level, option in search.options(earlier, lanes.policy).items():
        choice = search.make_choice(level, option.policy, lanes.reasons | option.reasons)
        if not choice.holdout.new_failures and _gain(choice.holdout) > min_gain:
            choices.append(choice)
    return choices


def _pick(choices: list[Choice], level: str) -> Choice | None:
    """Return the choice at `level` or, if that level found nothing of its own, the boldest one before it."""
    levels = list(LEVELS)
    allowed = levels[: levels.index(level) + 1]
    for choice in reversed(choices):
        if choice.name in allowed:
            return choice
    return None


def _context_editing(search: _Search, earlier: Engine, chosen: Choice) -> dict[str, Any] | None:
    """Return the settings of Anthropic's context editing that come nearest to `chosen`, and what they save.

    They are offered only for a level that clears, on calls to Claude that were observed and not allocated.
    """
    policy = chosen.policy
    if not policy.clear or not chosen.name or earlier.allocations:
        return None
    if "claude" not in (search.main_model or ""):
        return None
    later = search.load_later()
    editing = nearest_editing(earlier, policy)
    outcome = build_replay(
        before=later.run(None),
        after=run_editing(later, policy, editing),
        coverage=Coverage(requests=later.requests, replayed=later.requests),
    )
    return {
        "context_management": editing.context_management(),
        "cache_lifetime": policy.cache_lifetime,
        **_savings(outcome),
    }


def _savings(replay: Replay) -> dict[str, float | None]:
    return {
        "saving": replay.share(replay.saving_usd),
        "saving_with_rereads": replay.share(replay.saving_with_rereads_usd),
        "revisits": replay.after["revisits"],
    }


def choice_rows(proposal: Proposal) -> list[dict[str, Any]]:
    """Return a table row for each choice. Savings are shares of the input bill."""
    rows: list[dict[str, Any]] = []
    for choice in proposal.choices:
        label = choice.name
        if choice.name == proposal.choice:
            label += " (written)"
        rows.append({"choice": label, **_savings(choice.holdout)})
    if editing := proposal.context_editing:
        rows.append(
            {
                "choice": "Anthropic's context editing",
                "saving": editing["saving"],
                "saving_with_rereads": editing["saving_with_rereads"],
                "revisits": editing["revisits"],
            }
        )
    return rows


def _gain(holdout: Replay) -> float:
    """Return the saving in dollars, after rereads. Where nothing has a price, it is in tokens per request."""
    if holdout.saving_with_rereads_usd is not None:
        return holdout.saving_with_rereads_usd
    return _token_cost_per_request(holdout.before) - _token_cost_per_request(holdout.after)


def _token_cost_per_request(figures: dict[str, float | None]) -> float:
    tokens = figures["selected_tokens"] or 0
    reusable_rate = figures["reusable_rate"] or 0
    return token_cost(tokens, tokens * reusable_rate)


def _keys_matching(policy: Policy, patterns: Sequence[str]) -> set[str]:
    """Return the policy's dotted keys that match a pattern, or lie under a table that does."""
    keys = policy_text.dotted_keys(policy)
    matched = set()
    for pattern in patterns:
        found = {key for key in keys if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")}
        if not found:
            message = f"{pattern!r} matches no policy key. Name one such as reserves.output or lanes.memory."
            raise LanescopeError("invalid_query", message)
        matched |= found
    return matched
