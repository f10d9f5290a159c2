"""Units, which are admitted or dropped whole, and the order in which they are considered."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope.vocabulary import Lane, Reason

# Utility per token is compared as a fixed-point integer. Token sums stay under 2**45, so two different ratios
# differ by more than 2**-96, and the comparison is exact.
_FRACTION_BITS = 96
_INFINITE_DENSITY = 1 << 192


class Unit(Struct, gc=False, eq=False):
    """A candidate or a group, in one of its forms, with the outcome once it is known.

    members: Its candidates, by position.
    tokens: Its size in the current form.
    lanes: Those tokens, split by lane.
    priority: The highest priority among its members.
    utility: The sum of its members' utility.
    required: Whether any member is required.
    form: 0 for the whole, 1 for the first fallback, and so on.
    reason: Why it was dropped, or None.
    shortfall: The tokens by which it missed the limit that dropped it.
    forms: For a step of a history, a form for each member. It replaces `form`.
    """

    members: Sequence[Candidate]
    tokens: int
    lanes: Iterable[tuple[Lane, int]]
    priority: int
    utility: int
    required: bool
    form: int = 0
    reason: Reason | None = None
    shortfall: int = 0
    forms: Sequence[int] | None = None

    @property
    def stable(self) -> bool:
        return self.members[0].placement == "stable_prefix"

    def smaller(self) -> Iterator["Unit"]:
        """Yield the unit in each of its fallback forms. A group's members all move to their next form together."""
        last_form = max([len(member.fallbacks) for member in self.members])
        for form in range(1, last_form + 1):
            yield _combine(self.members, form)

    def sent_forms(self) -> Sequence[int]:
        """Return the form in which each member is sent."""
        return self.forms or [min(self.form, len(member.fallbacks)) for member in self.members]

    def become(self, other: "Unit") -> None:
        """Take the form and size of `other`, which is one of this unit's smaller forms."""
        self.tokens = other.tokens
        self.lanes = other.lanes
        self.form = other.form


def _combine(members: Sequence[Candidate], form: int = 0) -> Unit:
    """Return one unit that holds all the members, each in the given form."""
    lanes: dict[Lane, int] = {}
    unit = Unit(members, tokens=0, lanes=lanes.items(), priority=0, utility=0, required=False, form=form)
    for member in members:
        sent = member.form(form) if form else member
        tokens = sent.token_count.tokens
        lanes[member.lane] = lanes.get(member.lane, 0) + tokens
        unit.tokens += tokens
        unit.utility += member.utility_microunits
        unit.required |= member.required
        if member.priority > unit.priority:
            unit.priority = member.priority
    return unit


def order(policy: Policy, candidates: Sequence[Candidate]) -> tuple[list[Unit], list[Unit]]:
    """Return the required units and the optional units, each in the order in which to consider them.

    The candidates must be sorted by position.
    """
    units = []
    groups: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        if candidate.group is None:
            tokens = candidate.token_count.tokens
            lanes = ((candidate.lane, tokens),)
            # This loop is hot, so it avoids `_combine` and keyword arguments.
            units.append(
                Unit(
                    (candidate,),
                    tokens,
                    lanes,
                    candidate.priority,
                    candidate.utility_microunits,
                    candidate.required,
                )
            )
        else:
            groups.setdefault(candidate.group, []).append(candidate)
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
    required = [unit for unit in units if unit.required]
    return required, optional


def _rank(unit: Unit) -> tuple[int, int, int, int]:
    """Return the sort key of an optional unit. A higher key is considered earlier."""
    density = (unit.utility << _FRACTION_BITS) // unit.tokens if unit.tokens else _INFINITE_DENSITY
    return unit.priority, density, unit.utility, -unit.tokens


def _newest_first(units: list[Unit], lane: str) -> None:
    """Reorder one lane's units, newest first, within the places that they already hold in `units`."""
    ranks = [rank for rank, unit in enumerate(units) if unit.members[-1].lane == lane]
    lane_units = [units[rank] for rank in ranks]
    lane_units.sort(key=lambda unit: -unit.members[-1].original_position)
    for rank, unit in zip(ranks, lane_units, strict=True):
        units[rank] = unit
