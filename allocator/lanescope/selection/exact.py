"""An exact solver, for measuring offline what the greedy selection leaves on the table."""

from collections.abc import Iterable
from itertools import accumulate

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.selection.allocation import by_position, check_set
from lanescope.selection.candidate import Candidate
from lanescope.selection.greedy import select
from lanescope.selection.policy import Policy
from lanescope.selection.room import SpaceLeft
from lanescope.selection.units import Unit
from lanescope.vocabulary import SCREENED

MAX_STATES = 2**21  # The whole tree for 20 optional units. Pruning usually reaches much further.
MAX_UNITS = 200


class Solution(Struct, frozen=True):
    """The best selection. `regret` is the utility that greedy missed in the highest tier where they differ."""

    selected: tuple[str, ...]
    utility: int
    greedy_utility: int
    regret: int
    regret_priority: int | None


def solve_exact(policy: Policy, candidates: Iterable[Candidate], *, max_states: int = MAX_STATES) -> Solution:
    """Maximise utility in the highest priority tier, then in the next, and so on.

    It keeps every hard limit, groups and unbroken `recent` runs. Floors and eviction steps give up
    utility on purpose, so it ignores them and their price shows as regret.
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

    gains = dict.fromkeys(sorted({_tier(policy, unit) for unit in optional}, reverse=True), 0)
    for sign, chosen in ((1, best), (-1, greedy)):
        for unit in chosen:
            gains[_tier(policy, unit)] += sign * unit.utility
    priority, regret = next(((tier[1], gain) for tier, gain in gains.items() if gain), (None, 0))
    ids = {member.id for unit in required + best for member in unit.members}
    return Solution(
        selected=tuple(candidate.id for candidate in ordered if candidate.id in ids),
        utility=sum(unit.utility for unit in required + best),
        greedy_utility=sum(unit.utility for unit in required + greedy),
        regret=regret,
        regret_priority=priority,
    )


def _tier(policy: Policy, unit: Unit) -> tuple[bool, int]:
    return policy.protect_prefix and unit.stable, unit.priority


class _Search:
    """Depth-first branch and bound."""

    def __init__(self, policy: Policy, room: SpaceLeft, units: list[Unit], max_states: int) -> None:
        self._room = room
        self._units = units
        self._states_left = max_states
        if len(units) > MAX_UNITS:
            raise self._too_large()
        # A tier's weight exceeds all the utility below it, which makes one sum compare tier by tier.
        base = sum(unit.utility for unit in units) + 1
        tiers = sorted({_tier(policy, unit) for unit in units})
        self._values = [unit.utility * base ** tiers.index(_tier(policy, unit)) for unit in units]
        self._ahead = [*accumulate(reversed(self._values), initial=0)][::-1]
        self._smallest = [min((unit, *unit.smaller()), key=lambda form: form.tokens) for unit in units]
        self._recent = {name for name, lane in policy.lanes.items() if lane.order == "recent"}
        self._path: list[Unit] = []

    def improve(self, start: list[Unit]) -> list[Unit]:
        self._best = start
        self._best_value = sum(
            value for unit, value in zip(self._units, self._values, strict=True) if unit in start
        )
        self._visit(0, 0, frozenset())
        return self._best

    def _visit(self, index: int, value: int, ended: frozenset[str]) -> None:
        self._states_left -= 1
        if self._states_left < 0:
            raise self._too_large()
        if value > self._best_value:
            self._best = list(self._path)
            self._best_value = value
        if value + self._ahead[index] <= self._best_value:
            return
        unit = self._units[index]
        form = self._smallest[index]
        lane = unit.members[-1].lane
        if lane not in ended and self._room.obstacle(form) is None:
            self._room.take(form)
            self._path.append(unit)
            self._visit(index + 1, value + self._values[index], ended)
            self._path.pop()
            self._room.give_back(form)
        self._visit(index + 1, value, ended | {lane} if lane in self._recent else ended)

    def _too_large(self) -> LanescopeError:
        message = f"{len(self._units)} optional items are too many to solve exactly. Offer fewer or raise max_states."
        return LanescopeError("solver_limit", message)
