"""The ways to save that `tune` offers, from cautious to bold: what to clear, how long to cache, and how much to cut."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

from msgspec import Struct

from lanescope.models.rules import Models
from lanescope.selection.policy import Clear, Policy
from lanescope_collector.analysis.whatif import policy_text
from lanescope_collector.analysis.whatif.context_editing import Editing, ProviderEditor
from lanescope_collector.analysis.whatif.engine import Engine
from lanescope_collector.analysis.whatif.moves import Move
from lanescope_collector.analysis.whatif.tally import Tally

LEVELS: dict[str, list[dict[str, Any]]] = {
    "cautious": [{"keep_steps": steps, "min_tokens": 1000, "tool_inputs": False} for steps in (40, 20)],
    "balanced": [{"keep_steps": 10, "min_tokens": size, "tool_inputs": False} for size in (500, 200)],
    "bold": [{"keep_steps": steps, "min_tokens": 100, "tool_inputs": True} for steps in (5, 3)],
}
MIN_SAVING = 0.005  # A change must earn its place in the diff.
_NO_MORE_OF = ("failures", "truncated_answers", "over_window")
_WHY = {
    "when": "clear once carrying old results has cost as much as a rewrite",
    "keep_steps": "the newest steps stay whole",
    "min_tokens": "smaller results stay",
    "tool_inputs": "whether large arguments are cleared too",
}


class Option(Struct, frozen=True):
    policy: Policy
    reasons: dict[str, str]
    tally: Tally


class Chooser:
    """Takes the move that costs least with rereads, of those under which nothing more fails or is cut short."""

    def __init__(self, run: Callable[[Policy], Tally], start: Policy, kept: set[str], models: Models) -> None:
        self._run = run
        self._kept = kept
        self._models = models
        self.start = Option(start, {}, run(start))

    def choose(self, level: str, model: str | None) -> Option:
        # Signed thinking is lost after any edit, so the cautious choice edits only in place of a drop.
        when = (
            "full" if level == "cautious" and self._models.limits_of(None, model).binds_thinking else "pays"
        )
        clearing = [{"when": when} | values for values in LEVELS[level]]
        best = self._best(
            self.start,
            [[Move({f"clear.{key}": value}, _WHY[key]) for key, value in each.items()] for each in clearing],
        )
        best = self._best(best, ([move] for move in self._lifetimes(model)))
        if best.tally.totals["conversation", "history_gap"]:
            room = min(best.policy.lanes["conversation"].max_tokens, best.policy.input_capacity)
            changes = (
                {"lanes.conversation.order": "recent", "lanes.conversation.eviction_step": room // part}
                for part in (8, 4)
            )
            best = self._best(
                best, ([Move(each, "fewer cuts leave the cache alone for longer")] for each in changes)
            )
        return best

    def _lifetimes(self, model: str | None) -> list[Move]:
        rule = self._models.cache_of(None, model)
        if not rule.long_lifetime_seconds:
            return []
        return [
            Move(
                {"cache_lifetime": f"{rule.lifetime_seconds // 60}m"},
                "pauses are too rare to pay for dearer writes",
            ),
            Move(
                {"cache_lifetime": f"{rule.long_lifetime_seconds // 3600}h"},
                "it outlasts pauses that lost the cache",
            ),
        ]

    def _best(self, best: Option, alternatives: Iterable[list[Move]]) -> Option:
        start = best
        for moves in alternatives:
            allowed = [move for move in moves if not self._kept.intersection(move.changes)]
            policy = policy_text.with_values(
                start.policy, {key: to for move in allowed for key, to in move.changes.items()}
            )
            tally = self._run(policy)
            harmless = all(tally.totals[name] <= self.start.tally.totals[name] for name in _NO_MORE_OF)
            if harmless and tally.cost < best.tally.cost * (1 - MIN_SAVING):
                best = Option(
                    policy, start.reasons | {key: move.why for move in allowed for key in move.changes}, tally
                )
        return best


def nearest_editing(sample: Engine, policy: Policy) -> Editing:
    """The settings that cost least, of those that keep as many results as the policy keeps steps."""
    clear = policy.clear or Clear()
    tried = [
        Editing(trigger, max(1, clear.keep_steps), at_least, clear)
        for trigger, at_least in product((30_000, 80_000), (10_000, 20_000, 40_000))
    ]
    return min(tried, key=lambda editing: run_editing(sample, policy, editing).cost)


def run_editing(sample: Engine, policy: Policy, editing: Editing) -> Tally:
    return sample.run(editing.as_policy(policy), lambda call: ProviderEditor(editing))
