"""The selection: required units first, then optional ones in order."""

from collections.abc import Callable, Sequence

from lanescope.errors import InvalidInput, LanescopeError, RequiredOverflow
from lanescope.selection.candidate import Candidate, TokenCount
from lanescope.selection.history import History
from lanescope.selection.manifest import HistoryCut
from lanescope.selection.policy import Policy
from lanescope.selection.repeats import Repeats
from lanescope.selection.room import Floors, Obstacle, SpaceLeft
from lanescope.selection.units import Unit, order


def select(policy: Policy, candidates: Sequence[Candidate]) -> tuple[list[Unit], HistoryCut | None]:
    """Every unit with its outcome, in the order considered. Takes checked candidates, by position."""
    required, optional = order(policy, candidates)
    room = SpaceLeft(policy)
    history = None
    if steps := [unit for unit in required + optional if unit.members[0].step]:
        history = History(policy, steps)
        required += [unit for unit in optional if unit.required]  # Pinned.
        optional = [unit for unit in optional if not unit.required]
    _admit_required(policy, room, required)
    _screen(policy, optional)
    floors = (
        Floors(policy, room, optional) if any(lane.min_tokens for lane in policy.lanes.values()) else None
    )
    repeats = Repeats(policy) if policy.deduplicate else None
    if repeats:
        for unit in required:
            repeats.admit(unit)
    if history is None:
        _admit_optional(policy, room, floors, repeats, optional)
        return required + optional, None

    # What outranks any step goes first, but leaves room for the steps that outrank it.
    others = [unit for unit in optional if not unit.members[0].step]
    ahead = [
        u for u in others if u.priority > history.lowest_priority or (policy.protect_prefix and u.stable)
    ]
    _admit_optional(policy, room, floors, repeats, ahead, history)
    if floors:
        for unit in steps:
            floors.pass_over(unit)
    considered, cut = history.admit(room, floors.held_from({"conversation": 2**31}) if floors else 0)
    _admit_optional(policy, room, floors, repeats, others[len(ahead) :])
    return required + ahead + considered + others[len(ahead) :], cut


def _admit_required(policy: Policy, room: SpaceLeft, units: list[Unit]) -> None:
    # All go in at their smallest first, so that an early one cannot take the room that a later one needs.
    shrunk = []
    for unit in units:
        _check_required(policy, unit)
        forms = [unit] if unit.members[0].step else [unit, *unit.smaller()]
        smallest = min(forms, key=lambda form: form.tokens)
        if obstacle := room.obstacle(smallest):
            raise _overflow(policy, room, smallest, obstacle)
        room.take(smallest)
        if smallest is not unit:
            shrunk.append((unit, forms, smallest))
    for unit, forms, smallest in shrunk:
        room.give_back(smallest)
        unit.become(next(form for form in forms if room.obstacle(form) is None))
        room.take(unit)


def _check_required(policy: Policy, unit: Unit) -> None:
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
    """The calibrated counter's estimates are not, since the provider's own counts correct them."""
    return count.method == "conservative_estimate" and not count.counter_release.startswith("calibrated-")


def _overflow(policy: Policy, room: SpaceLeft, unit: Unit, obstacle: Obstacle) -> RequiredOverflow:
    reason, shortfall = obstacle
    sent = zip(unit.members, unit.sent_forms(), strict=True)
    largest, _ = max(sent, key=lambda pair: pair[0].form(pair[1]).token_count.tokens)
    lane = next((lane for lane, tokens in unit.lanes if tokens > room.lanes[lane]), None)
    if reason == "total_budget":
        problem = f"the input capacity of {policy.input_capacity} has {room.total} left"
        remedy = "Lower the reserves, use a larger window"
    elif reason == "item_too_large":
        problem = f"the {largest.lane} lane limits the size of one item"
        remedy = f"Raise lanes.{largest.lane}.max_item_tokens"
    elif lane:
        problem = f"the {lane} lane has {room.lanes[lane]}"
        remedy = f"Raise lanes.{lane}.max_tokens"
    else:
        problem = f"the {largest.lane} lane's modality limit or the shared pool is spent"
        remedy = f"Raise lanes.{largest.lane}.modalities or shared_pool"
    return RequiredOverflow(
        "required_total_budget_exceeded" if reason == "total_budget" else "required_lane_budget_exceeded",
        f"required candidate {largest.id!r} needs {unit.tokens} tokens; {problem} ({shortfall} over). "
        f"{remedy} or shorten it.",
        candidate_id=largest.id,
        shortfall=shortfall,
    )


def _screen(policy: Policy, units: list[Unit]) -> None:
    floors = {name: lane.min_utility for name, lane in policy.lanes.items() if lane.min_utility}
    for unit in units:
        if floors and all(member.utility_microunits < floors.get(member.lane, 0) for member in unit.members):
            unit.reason = "below_min_utility"
        for member in unit.members:
            if member.rejected:
                unit.reason = "rejected"


def _admit_optional(
    policy: Policy,
    room: SpaceLeft,
    floors: Floors | None,
    repeats: Repeats | None,
    units: list[Unit],
    waiting: History | None = None,
) -> None:
    def held(unit: Unit) -> int:
        tokens = floors.held_against(unit) if floors else 0
        if waiting and not (policy.protect_prefix and unit.stable):
            return max(tokens, min(waiting.wanted(unit.priority), room.free("conversation")))
        return tokens

    recent = {name for name, lane in policy.lanes.items() if lane.order == "recent"}
    for unit in units:
        if floors:
            floors.pass_over(unit)
        if repeats and unit.reason is None:
            unit.reason = repeats.check(unit)
        if unit.reason is not None:
            continue
        obstacle = room.obstacle(unit, held(unit) if floors or waiting else 0)
        if obstacle and (len(unit.members) > 1 or unit.members[0].fallbacks):
            obstacle = _shorten(room, held, unit, obstacle)
        if obstacle is None:
            room.take(unit)
            if repeats:
                repeats.admit(unit)
            continue
        unit.reason, unit.shortfall = obstacle
        if unit.members[-1].lane in recent:
            for older in _end_run(policy, room, units, unit):
                if floors:
                    floors.pass_over(older)


def _shorten(room: SpaceLeft, held: Callable[[Unit], int], unit: Unit, obstacle: Obstacle) -> Obstacle | None:
    """Give the unit its first fallback that fits, or return what stopped the last one."""
    for form in unit.smaller():
        found = room.obstacle(form, held(form))
        if found is None:
            unit.become(form)
            return None
        obstacle = found
    return obstacle


def _end_run(policy: Policy, room: SpaceLeft, units: list[Unit], misfit: Unit) -> list[Unit]:
    """Drop what is older than `misfit` in its lane, then round the cut up to the eviction step."""
    lane = misfit.members[-1].lane
    run = [
        unit for unit in units if unit.members[-1].lane == lane and (unit.reason is None or unit is misfit)
    ]
    split = run.index(misfit)
    kept = run[:split]
    older = run[split + 1 :]
    for unit in older:
        unit.reason = "history_gap"
    step = policy.lanes[lane].eviction_step
    if step and misfit.reason in ("total_budget", "lane_budget"):
        behind = sum(unit.tokens for unit in older)
        goal = -(-(behind + misfit.shortfall) // step) * step
        cut = behind + misfit.tokens
        while kept and cut < goal:
            evicted = kept.pop()
            room.give_back(evicted)
            evicted.reason = misfit.reason
            cut += evicted.tokens
    return older
