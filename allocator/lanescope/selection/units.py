"""Units, which are admitted or dropped whole, and the order in which they are considered."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope.vocabulary import Lane, Reason


class Unit(Struct, gc=False, eq=False):
    """A candidate or a group, in one of its forms, with the outcome once it is known."""

    members: Sequence[Candidate]
    tokens: int
    lanes: Iterable[tuple[Lane, int]]
    priority: int
    utility: int
    required: bool
    form: int = 0
    reason: Reason | None = None
    shortfall: int = 0
    forms: Sequence[int] | None = None  # One for each member of a history's step, in place of `form`.

    @property
    def stable(self) -> bool:
        return self.members[0].placement == "stable_prefix"

    def smaller(self) -> Iterator["Unit"]:
        """The fallbacks, in order. A group's members step down together."""
        for form in range(1, max([len(member.fallbacks) for member in self.members]) + 1):
            yield _combine(self.members, form)

    def sent_forms(self) -> Sequence[int]:
        return self.forms or [min(self.form, len(member.fallbacks)) for member in self.members]

    def become(self, other: "Unit") -> None:
        self.tokens = other.tokens
        self.lanes = other.lanes
        self.form = other.form


def _combine(members: Sequence[Candidate], form: int = 0) -> Unit:
    lanes: dict[Lane, int] = {}
    unit = Unit(members, 0, lanes.items(), 0, 0, False, form)
    for member in members:
        tokens = (member.form(form) if form else member).token_count.tokens
        lanes[member.lane] = lanes.get(member.lane, 0) + tokens
        unit.tokens += tokens
        unit.utility += member.utility_microunits
        unit.required |= member.required
        if member.priority > unit.priority:
            unit.priority = member.priority
    return unit


def order(policy: Policy, candidates: Sequence[Candidate]) -> tuple[list[Unit], list[Unit]]:
    """Required and optional units, each in the order of consideration. Takes candidates by position."""
    units = []
    groups: dict[str, list[Candidate]] = {}
    for each in candidates:
        if each.group is None:
            tokens = each.token_count.tokens
            lanes = ((each.lane, tokens),)
            units.append(Unit((each,), tokens, lanes, each.priority, each.utility_microunits, each.required))
        else:
            groups.setdefault(each.group, []).append(each)
    if groups:
        units += map(_combine, groups.values())
        units.sort(key=lambda unit: unit.members[0].original_position)

    # The sorts are stable, so position breaks the last ties. Positions are unique, so ids never do.
    optional = sorted([unit for unit in units if not unit.required], key=_rank, reverse=True)
    if policy.protect_prefix:
        optional.sort(key=lambda unit: not unit.stable)
    for name, lane in policy.lanes.items():
        if lane.order == "recent":
            _newest_first(optional, name)
    return [unit for unit in units if unit.required], optional


def _rank(unit: Unit) -> tuple[int, int, int, int]:
    # Token sums stay under 2**45, so two different ratios differ by more than 2**-96: this is exact.
    density = (unit.utility << 96) // unit.tokens if unit.tokens else 1 << 192
    return unit.priority, density, unit.utility, -unit.tokens


def _newest_first(units: list[Unit], lane: str) -> None:
    """Give the ranks that a lane's units won to its newest units."""
    ranks = [rank for rank, unit in enumerate(units) if unit.members[-1].lane == lane]
    run = sorted([units[rank] for rank in ranks], key=lambda unit: -unit.members[-1].original_position)
    for rank, unit in zip(ranks, run, strict=True):
        units[rank] = unit
