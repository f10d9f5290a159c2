"""The ways to save that `tune` offers, from cautious to bold: what to clear, how long to cache, and how much to cut."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

from msgspec import Struct

from lanescope.content.forms import history_room
from lanescope.models.rules import Models
from lanescope.selection.policy import Clear, Policy
from lanescope_collector.analysis.whatif import policy_text
from lanescope_collector.analysis.whatif.context_editing import ContextEditing, ProviderEditor
from lanescope_collector.analysis.whatif.engine import Engine
from lanescope_collector.analysis.whatif.moves import Move
from lanescope_collector.analysis.whatif.tally import Tally

# For each level, the [clear] settings that are tried.
LEVELS: dict[str, list[dict[str, Any]]] = {
    "cautious": [{"keep_steps": steps, "min_tokens": 1000, "tool_inputs": False} for steps in (40, 20)],
    "balanced": [{"keep_steps": 10, "min_tokens": size, "tool_inputs": False} for size in (500, 200)],
    "bold": [{"keep_steps": steps, "min_tokens": 100, "tool_inputs": True} for steps in (5, 3)],
}
# A change is proposed only if it saves at least this share of the cost.
MIN_SAVING = 0.005
# The values, in tokens, that are tried for the provider's `trigger` and `clear_at_least`.
_EDITING_TRIGGERS = (30_000, 80_000)
_EDITING_MINIMUMS = (10_000, 20_000, 40_000)
_MUST_NOT_RISE = ("failures", "truncated_answers", "over_window")
_WHY = {
    "when": "clear once carrying old results has cost as much as a rewrite",
    "keep_steps": "the newest steps stay whole",
    "min_tokens": "smaller results stay",
    "tool_inputs": "whether large arguments are cleared too",
}


class Option(Struct, frozen=True):
    """A policy that was tried, with the reason for each key that it changes, and its tally."""

    policy: Policy
    reasons: dict[str, str]
    tally: Tally


class Chooser:
    """Finds the changes that cost least with rereads, of those under which nothing more fails or is cut short."""

    def __init__(
        self, run: Callable[[Policy], Tally], start: Policy, kept_keys: set[str], models: Models
    ) -> None:
        self._run = run
        self._kept_keys = kept_keys
        self._models = models
        self._start = Option(policy=start, reasons={}, tally=run(start))

    def choose(self, level: str, model: str | None) -> Option:
        """Return the level's best option. Clearing is chosen first, then the cache's lifetime, then the size of a cut."""
        best = self._cheapest(self._start, self._clearing_alternatives(level, model))
        best = self._cheapest(best, self._lifetime_alternatives(model))
        cuts_history = best.tally.totals["conversation", "history_gap"] > 0
        if cuts_history:
            best = self._cheapest(best, _cut_alternatives(best.policy))
        return best

    def _clearing_alternatives(self, level: str, model: str | None) -> list[list[Move]]:
        when = "pays"
        # Signed thinking is lost after any edit, so the cautious choice edits only in place of a drop.
        if level == "cautious" and self._models.limits_of(None, model).binds_thinking:
            when = "full"
        alternatives = []
        for values in LEVELS[level]:
            clear = {"when": when, **values}
            alternatives.append([Move({f"clear.{key}": value}, _WHY[key]) for key, value in clear.items()])
        return alternatives

    def _lifetime_alternatives(self, model: str | None) -> list[list[Move]]:
        rule = self._models.cache_of(None, model)
        if not rule.long_lifetime_seconds:
            return []
        short = f"{rule.lifetime_seconds // 60}m"
        long = f"{rule.long_lifetime_seconds // 3600}h"
        return [
            [Move({"cache_lifetime": short}, "pauses are too rare to pay for more expensive cache writes")],
            [Move({"cache_lifetime": long}, "it outlasts pauses that lost the cache")],
        ]

    def _cheapest(self, current: Option, alternatives: Iterable[list[Move]]) -> Option:
        """Apply each list of moves to `current`, and return the cheapest result that does no harm, or `current`."""
        best = current
        for moves in alternatives:
            changes: dict[str, Any] = {}
            reasons = dict(current.reasons)
            for move in moves:
                if self._kept_keys.isdisjoint(move.changes):
                    changes |= move.changes
                    reasons |= dict.fromkeys(move.changes, move.why)
            policy = policy_text.with_values(current.policy, changes)
            tally = self._run(policy)
            is_harmless = all(tally.totals[name] <= self._start.tally.totals[name] for name in _MUST_NOT_RISE)
            if is_harmless and tally.cost < best.tally.cost * (1 - MIN_SAVING):
                best = Option(policy, reasons, tally)
        return best


def _cut_alternatives(policy: Policy) -> list[list[Move]]:
    """Return moves that cut an eighth or a quarter of the history's room at a time."""
    room = history_room(policy)
    alternatives = []
    for step in (room // 8, room // 4):
        changes = {"lanes.conversation.order": "recent", "lanes.conversation.eviction_step": step}
        alternatives.append([Move(changes, "fewer cuts leave the cache alone for longer")])
    return alternatives


def nearest_editing(sample: Engine, policy: Policy) -> ContextEditing:
    """Return the settings that cost least, of those that keep as many results as the policy keeps steps."""
    clear = policy.clear or Clear()
    tried = [
        ContextEditing(
            trigger_tokens=trigger,
            keep_tool_uses=max(1, clear.keep_steps),
            clear_at_least_tokens=at_least,
            clear=clear,
        )
        for trigger, at_least in product(_EDITING_TRIGGERS, _EDITING_MINIMUMS)
    ]
    return min(tried, key=lambda editing: run_editing(sample, policy, editing).cost)


def run_editing(sample: Engine, policy: Policy, editing: ContextEditing) -> Tally:
    """Return the tally of `sample` with the provider doing the clearing."""
    return sample.run(editing.as_policy(policy), lambda call: ProviderEditor(editing))
