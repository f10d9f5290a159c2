"""The greedy selection: admit every required unit, and then each optional unit that fits, in rank order."""

from collections.abc import Sequence

from lanescope.errors import InvalidInput, LanescopeError, RequiredOverflow
from lanescope.selection.candidate import Candidate, TokenCount
from lanescope.selection.history import History
from lanescope.selection.manifest import HistoryCut
from lanescope.selection.policy import Policy
from lanescope.selection.repeats import Repeats
from lanescope.selection.room import UNLIMITED, Floors, Obstacle, SpaceLeft
from lanescope.selection.units import Unit, order


def select(policy: Policy, candidates: Sequence[Candidate]) -> tuple[list[Unit], HistoryCut | None]:
    """Return every unit with its outcome, in the order considered, and where the history was cut.

    The candidates must already be checked, and sorted by position.
    """
    required, optional = order(policy, candidates)
    steps = [unit for unit in required + optional if unit.members[0].step]
    history = None
    if steps:
        history = History(policy, steps)
        # The history has just marked its pinned steps as required.
        required += [unit for unit in optional if unit.required]
        optional = [unit for unit in optional if not unit.required]

    room = SpaceLeft(policy)
    _admit_required(policy, room, required)
    _screen(policy, optional)
    admission = _OptionalAdmission(policy, room, required=required, optional=optional)
    if history is None:
        admission.admit(optional)
        return required + optional, None

    # A unit that outranks any step goes before the history, but leaves room for the steps that outrank it.
    before_history = []
    after_history = []
    for unit in optional:
        if unit.members[0].step:
            continue
        if unit.priority > history.lowest_priority or (policy.protect_prefix and unit.stable):
            before_history.append(unit)
        else:
            after_history.append(unit)
    admission.admit(before_history, waiting=history)
    optional_steps, cut = admission.admit_history(history)
    admission.admit(after_history)
    return required + before_history + optional_steps + after_history, cut


def _admit_required(policy: Policy, room: SpaceLeft, units: list[Unit]) -> None:
    """Admit every required unit in the first of its forms that fits, or raise `RequiredOverflow`."""
    # All go in at their smallest first, so that an early one cannot take the room that a later one needs.
    shortened = []
    for unit in units:
        _check_required(policy, unit)
        forms = [unit]
        # The history chooses the forms of its own steps.
        if not unit.members[0].step:
            forms.extend(unit.smaller())
        smallest = min(forms, key=lambda form: form.tokens)
        if obstacle := room.obstacle(smallest):
            raise _overflow_error(policy, room, smallest, obstacle)
        room.take(smallest)
        if smallest is not unit:
            shortened.append((unit, forms, smallest))
    for unit, forms, smallest in shortened:
        room.give_back(smallest)
        first_that_fits = next(form for form in forms if room.obstacle(form) is None)
        unit.become(first_that_fits)
        room.take(unit)


def _check_required(policy: Policy, unit: Unit) -> None:
    """Raise if a required unit is also rejected, or its size is only a rough estimate."""
    for member in unit.members:
        if member.rejected:
            message = f"candidate {member.id!r} is both required and rejected. Clear one of the two."
            raise InvalidInput("invalid_candidate", message)
        if policy.allow_estimated_required or policy.counter:
            continue
        counts = [member.token_count, *(form.token_count for form in member.fallbacks)]
        if any(map(_is_weak, counts)):
            raise LanescopeError(
                "weak_required_count",
                f"required candidate {member.id!r} has only an estimated count. Count it with a real "
                "tokenizer (Budgeter's counter=), or set allow_estimated_required = true in the policy.",
            )


def _is_weak(count: TokenCount) -> bool:
    """Return whether a count is a rough estimate. A calibrated one is not: the provider's counts correct it."""
    return count.method == "conservative_estimate" and not count.counter_release.startswith("calibrated-")


def _overflow_error(policy: Policy, room: SpaceLeft, unit: Unit, obstacle: Obstacle) -> RequiredOverflow:
    """Return the error for a required unit that does not fit. It names the unit's largest member."""
    reason, shortfall = obstacle
    sizes = [
        member.form(form).token_count.tokens
        for member, form in zip(unit.members, unit.sent_forms(), strict=True)
    ]
    largest = unit.members[sizes.index(max(sizes))]
    full_lanes = [lane for lane, tokens in unit.lanes if tokens > room.lanes[lane]]
    if reason == "total_budget":
        problem = f"the input capacity of {policy.input_capacity} has {room.total} left"
        remedy = "Lower the reserves, use a larger window"
    elif reason == "item_too_large":
        problem = f"the {largest.lane} lane limits the size of one item"
        remedy = f"Raise lanes.{largest.lane}.max_item_tokens"
    elif full_lanes:
        lane = full_lanes[0]
        problem = f"the {lane} lane has {room.lanes[lane]} left"
        remedy = f"Raise lanes.{lane}.max_tokens"
    else:
        problem = f"the {largest.lane} lane's modality limit or the shared pool is used up"
        remedy = f"Raise lanes.{largest.lane}.modalities or shared_pool"
    code = "required_total_budget_exceeded" if reason == "total_budget" else "required_lane_budget_exceeded"
    return RequiredOverflow(
        code,
        f"required candidate {largest.id!r} needs {unit.tokens} tokens; {problem} ({shortfall} over). "
        f"{remedy} or shorten it.",
        candidate_id=largest.id,
        shortfall=shortfall,
    )


def _screen(policy: Policy, units: list[Unit]) -> None:
    """Drop the units that are ruled out whatever the room: rejected ones, and those of too little utility."""
    minimums = {name: lane.min_utility for name, lane in policy.lanes.items() if lane.min_utility}
    for unit in units:
        if minimums and all(
            member.utility_microunits < minimums.get(member.lane, 0) for member in unit.members
        ):
            unit.reason = "below_min_utility"
        for member in unit.members:
            if member.rejected:
                unit.reason = "rejected"


class _OptionalAdmission:
    """Admits optional units into the room that the required ones left.

    Once a unit has been considered, it has either taken its room or been given a `reason`.
    """

    def __init__(self, policy: Policy, room: SpaceLeft, required: list[Unit], optional: list[Unit]) -> None:
        self._policy = policy
        self._room = room
        self._recent_lanes = {name for name, lane in policy.lanes.items() if lane.order == "recent"}
        self._floors: Floors | None = None
        if any(lane.min_tokens for lane in policy.lanes.values()):
            self._floors = Floors(policy, room, optional)
        self._repeats: Repeats | None = None
        if policy.deduplicate:
            self._repeats = Repeats(policy)
            for unit in required:
                self._repeats.admit(unit)

    def admit(self, units: list[Unit], waiting: History | None = None) -> None:
        """Admit each unit that fits, in order. `waiting` is a history that comes later and needs room too."""
        # This loop is hot, so it makes no call for a feature that the policy does not use.
        room = self._room
        floors = self._floors
        repeats = self._repeats
        for unit in units:
            if floors:
                floors.release_claim(unit)
            if repeats and unit.reason is None:
                unit.reason = repeats.check(unit)
            if unit.reason is not None:
                continue
            held = self._held_against(unit, waiting) if floors or waiting else 0
            obstacle = room.obstacle(unit, held)
            if obstacle and (len(unit.members) > 1 or unit.members[0].fallbacks):
                obstacle = self._try_fallbacks(unit, obstacle, waiting)
            if obstacle is None:
                room.take(unit)
                if repeats:
                    repeats.admit(unit)
            else:
                unit.reason, unit.shortfall = obstacle
                if unit.members[-1].lane in self._recent_lanes:
                    self._cut_recent_lane(units, misfit=unit)

    def admit_history(self, history: History) -> tuple[list[Unit], HistoryCut]:
        """Admit the history's steps, leaving room for the other lanes' floors."""
        held = 0
        if self._floors:
            for unit in history.steps:
                self._floors.release_claim(unit)
            held = self._floors.held_from({"conversation": UNLIMITED})
        return history.admit(self._room, held)

    def _held_against(self, unit: Unit, waiting: History | None) -> int:
        """Return the tokens that this unit must leave free, for other lanes' floors or the waiting history."""
        for_floors = self._floors.held_against(unit) if self._floors else 0
        if waiting is None or (self._policy.protect_prefix and unit.stable):
            return for_floors
        for_history = min(waiting.tokens_wanted(unit.priority), self._room.free("conversation"))
        return max(for_floors, for_history)

    def _try_fallbacks(self, unit: Unit, obstacle: Obstacle, waiting: History | None) -> Obstacle | None:
        """Give the unit its first fallback that fits, or return what stopped the last one."""
        for form in unit.smaller():
            form_obstacle = self._room.obstacle(form, self._held_against(form, waiting))
            if form_obstacle is None:
                unit.become(form)
                return None
            obstacle = form_obstacle
        return obstacle

    def _cut_recent_lane(self, units: list[Unit], misfit: Unit) -> None:
        """Drop what is older than `misfit` in its lane, and then round the cut up to the eviction step."""
        lane = misfit.members[-1].lane
        newest_first = [
            unit
            for unit in units
            if unit.members[-1].lane == lane and (unit.reason is None or unit is misfit)
        ]
        index = newest_first.index(misfit)
        kept = newest_first[:index]
        older = newest_first[index + 1 :]
        for unit in older:
            unit.reason = "history_gap"
            if self._floors:
                self._floors.release_claim(unit)

        eviction_step = self._policy.lanes[lane].eviction_step
        if not eviction_step or misfit.reason not in ("total_budget", "lane_budget"):
            return
        older_tokens = sum(unit.tokens for unit in older)
        excess = older_tokens + misfit.shortfall
        rounded_excess = (excess + eviction_step - 1) // eviction_step * eviction_step
        dropped_tokens = older_tokens + misfit.tokens
        while kept and dropped_tokens < rounded_excess:
            evicted = kept.pop()
            self._room.give_back(evicted)
            evicted.reason = misfit.reason
            dropped_tokens += evicted.tokens
