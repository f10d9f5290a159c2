"""An exact solver, for measuring offline how much utility the greedy selection misses."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.selection.allocation import by_position, check_set
from lanescope.selection.candidate import Candidate
from lanescope.selection.greedy import select
from lanescope.selection.policy import Policy
from lanescope.selection.room import SpaceLeft
from lanescope.selection.units import Unit
from lanescope.vocabulary import SCREENED

# This covers the whole search tree of 20 optional units. With pruning, it is usually enough for many more.
MAX_STATES = 2**21
MAX_UNITS = 200


class Solution(Struct, frozen=True):
    """The best possible selection, beside the greedy one.

    selected: The ids in the best selection, by position.
    utility: The utility of the best selection.
    greedy_utility: The utility of the greedy selection.
    regret: The utility that the greedy selection missed, in the highest tier where the two differ.
    regret_priority: The priority of that tier, or None if they differ in no tier.
    """

    selected: tuple[str, ...]
    utility: int
    greedy_utility: int
    regret: int
    regret_priority: int | None


class _Tier(NamedTuple):
    """Units whose utility can be traded for each other's. A tier that sorts higher matters more."""

    is_protected_prefix: bool
    priority: int


def solve_exact(policy: Policy, candidates: Iterable[Candidate], *, max_states: int = MAX_STATES) -> Solution:
    """Maximise utility in the highest priority tier, then in the next, and so on.

    The solution respects every hard limit, keeps groups together, and leaves no gap in a `recent` lane. It
    ignores floors and eviction steps, which give up utility on purpose, so their cost shows as regret.
    """
    ordered = by_position(candidates)
    check_set(ordered)
    units, _ = select(policy, ordered)
    room = SpaceLeft(policy)
    required = [unit for unit in units if unit.required]
    for unit in required:
        room.take(unit)
    optional = [unit for unit in units if not unit.required and unit.reason not in SCREENED]
    greedy = [unit for unit in optional if unit.reason is None]
    best = _Search(policy, room, optional, max_states).improve(greedy)

    missed: Counter[_Tier] = Counter()
    for unit in best:
        missed[_tier(policy, unit)] += unit.utility
    for unit in greedy:
        missed[_tier(policy, unit)] -= unit.utility
    regret = 0
    regret_priority = None
    differing_tiers = [tier for tier, utility in missed.items() if utility != 0]
    if differing_tiers:
        highest = max(differing_tiers)
        regret = missed[highest]
        regret_priority = highest.priority

    ids = {member.id for unit in required + best for member in unit.members}
    return Solution(
        selected=tuple(candidate.id for candidate in ordered if candidate.id in ids),
        utility=sum(unit.utility for unit in required + best),
        greedy_utility=sum(unit.utility for unit in required + greedy),
        regret=regret,
        regret_priority=regret_priority,
    )


def _tier(policy: Policy, unit: Unit) -> _Tier:
    return _Tier(is_protected_prefix=policy.protect_prefix and unit.stable, priority=unit.priority)


def _weighted_values(policy: Policy, units: list[Unit]) -> list[int]:
    """Return each unit's utility, weighted so that comparing two sums compares them tier by tier."""
    # Each tier is one digit of a number in this base, so no gain in a lower tier can outweigh it.
    base = sum(unit.utility for unit in units) + 1
    tiers = sorted({_tier(policy, unit) for unit in units})
    weights = {tier: base**place for place, tier in enumerate(tiers)}
    return [unit.utility * weights[_tier(policy, unit)] for unit in units]


class _Search:
    """A depth-first branch-and-bound search, which tries each unit in and then out.

    `_chosen` holds the units that are in on the current branch, and `_room` is what they leave.
    """

    def __init__(self, policy: Policy, room: SpaceLeft, units: list[Unit], max_states: int) -> None:
        self._room = room
        self._units = units
        self._states_left = max_states
        if len(units) > MAX_UNITS:
            raise self._limit_error()
        self._values = _weighted_values(policy, units)
        # Entry `n` is the value of unit `n` and all later ones, which is the most that a branch can still gain.
        self._value_from = list(accumulate(reversed(self._values), initial=0))
        self._value_from.reverse()
        # A unit has the same utility in every form, so only its smallest form needs trying.
        self._smallest_forms = [min((unit, *unit.smaller()), key=lambda form: form.tokens) for unit in units]
        self._recent_lanes = {name for name, lane in policy.lanes.items() if lane.order == "recent"}
        self._chosen: list[Unit] = []
        self._best: list[Unit] = []
        self._best_value = 0

    def improve(self, start: list[Unit]) -> list[Unit]:
        """Return the best selection, which is `start` if no other beats it."""
        self._best = start
        self._best_value = sum(
            value for unit, value in zip(self._units, self._values, strict=True) if unit in start
        )
        self._visit(index=0, value=0, closed_lanes=frozenset())
        return self._best

    def _visit(self, index: int, value: int, closed_lanes: frozenset[str]) -> None:
        """Try every choice of the units from `index` on. `value` is that of the units chosen so far."""
        self._states_left -= 1
        if self._states_left < 0:
            raise self._limit_error()
        if value > self._best_value:
            self._best = list(self._chosen)
            self._best_value = value
        if value + self._value_from[index] <= self._best_value:
            return
        unit = self._units[index]
        form = self._smallest_forms[index]
        lane = unit.members[-1].lane
        if lane not in closed_lanes and self._room.obstacle(form) is None:
            self._room.take(form)
            self._chosen.append(unit)
            self._visit(index + 1, value + self._values[index], closed_lanes)
            self._chosen.pop()
            self._room.give_back(form)
        if lane in self._recent_lanes:
            # Such a lane allows no gap, so leaving this unit out rules out the older ones too.
            closed_lanes = closed_lanes | {lane}
        self._visit(index + 1, value, closed_lanes)

    def _limit_error(self) -> LanescopeError:
        message = f"{len(self._units)} optional items are too many to solve exactly. Offer fewer or raise max_states."
        return LanescopeError("solver_limit", message)
