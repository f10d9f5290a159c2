"""The room left in a window, and the first limit that a unit would break."""

from collections import Counter
from collections.abc import Mapping

from lanescope.selection.policy import Policy
from lanescope.selection.units import Unit
from lanescope.vocabulary import Lane, Modality, Reason

# An obstacle is the reason for a drop, and the shortfall in tokens. It is a plain tuple because one is made for
# every unit that does not fit.
Obstacle = tuple[Reason, int]
UNLIMITED = 2**31


class SpaceLeft:
    """What is still free under each of a policy's limits.

    `total` and `lanes` are the tokens left in the window and in each lane. `take` does not check the limits, so
    ask `obstacle` first. Both run for every unit, and so skip the limits that the policy does not set.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.total = policy.input_capacity
        self._maximums = {name: lane.max_tokens for name, lane in policy.lanes.items()}
        if policy.learned:
            self._maximums["conversation"] += policy.learned.history_allowance
        self.lanes = dict(self._maximums)
        self._items_left = UNLIMITED if policy.max_optional_items is None else policy.max_optional_items
        self._item_limits: dict[str, int] = {}
        self._targets: dict[str, int] = {}
        self._modality_left: dict[tuple[str, Modality], int] = {}
        for name, lane in policy.lanes.items():
            if lane.max_item_tokens:
                self._item_limits[name] = lane.max_item_tokens
            if lane.target_tokens is not None:
                self._targets[name] = lane.target_tokens
            for modality, limit in lane.modalities.items():
                self._modality_left[name, modality] = limit

    def used(self, lane: str) -> int:
        return self._maximums[lane] - self.lanes[lane]

    def free(self, lane: str) -> int:
        """Return the tokens that the lane's own limits still allow, whatever is left of the window."""
        if lane not in self._targets:
            return self.lanes[lane]
        drawn = sum(max(0, self.used(name) - target) for name, target in self._targets.items())
        left_in_pool = self._policy.shared_pool - drawn
        left_in_target = max(0, self._targets[lane] - self.used(lane))
        return min(self.lanes[lane], left_in_target + left_in_pool)

    def obstacle(self, unit: Unit, held: int = 0) -> Obstacle | None:
        """Return the first limit that the unit would break, if `held` tokens of the total must stay free."""
        if self._item_limits:
            for lane, tokens in unit.lanes:
                if tokens > self._item_limits.get(lane, tokens):
                    return "item_too_large", tokens - self._item_limits[lane]
        if unit.tokens + held > self.total:
            return "total_budget", unit.tokens + held - self.total
        for lane, tokens in unit.lanes:
            if tokens > self.lanes[lane]:
                return "lane_budget", tokens - self.lanes[lane]
        if self._targets:
            shortfall = self._pool_shortfall(unit)
            if shortfall > 0:
                return "lane_budget", shortfall
        if self._modality_left:
            for key, tokens in self._by_modality(unit).items():
                if tokens > self._modality_left[key]:
                    return "lane_budget", tokens - self._modality_left[key]
        if self._items_left == 0 and not unit.required:
            return "optional_item_limit", 0
        return None

    def take(self, unit: Unit, sign: int = 1) -> None:
        """Subtract the unit from every limit. Only `give_back` passes a `sign`."""
        self.total -= sign * unit.tokens
        for lane, tokens in unit.lanes:
            self.lanes[lane] -= sign * tokens
        if not unit.required:
            self._items_left -= sign
        if self._modality_left:
            for key, tokens in self._by_modality(unit).items():
                self._modality_left[key] -= sign * tokens

    def give_back(self, unit: Unit) -> None:
        self.take(unit, sign=-1)

    def _pool_shortfall(self, unit: Unit) -> int:
        """Return by how many tokens the shared pool would be overdrawn if the unit were taken."""
        added: dict[str, int] = dict(unit.lanes)
        drawn = sum(
            max(0, self.used(lane) + added.get(lane, 0) - target) for lane, target in self._targets.items()
        )
        return drawn - self._policy.shared_pool

    def _by_modality(self, unit: Unit) -> Counter[tuple[str, Modality]]:
        """Return the unit's tokens for each pair of lane and modality that has a limit."""
        tokens: Counter[tuple[str, Modality]] = Counter()
        for member, form in zip(unit.members, unit.sent_forms(), strict=True):
            key = (member.lane, member.modality)
            if key in self._modality_left:
                tokens[key] += member.form(form).token_count.tokens
        return tokens


class Floors:
    """Keeps room for each lane's `min_tokens`, while that lane still has units that could fill it.

    Each unit that has yet to be considered has a claim: the tokens that it would add to lanes with a floor.
    `_claimed` is always the sum of those claims, by lane.
    """

    def __init__(self, policy: Policy, room: SpaceLeft, waiting: list[Unit]) -> None:
        self._room = room
        self._floors = {name: lane.min_tokens for name, lane in policy.lanes.items() if lane.min_tokens}
        self._claims = {unit: self._claim(unit) for unit in waiting if unit.reason is None}
        self._claimed: Counter[str] = Counter()
        for claim in self._claims.values():
            self._claimed.update(claim)

    def _claim(self, unit: Unit) -> dict[str, int]:
        """Return what the unit's first form that fits would add to each lane with a floor."""
        for form in (unit, *unit.smaller()):
            if self._room.obstacle(form) is None:
                return {lane: tokens for lane, tokens in form.lanes if lane in self._floors}
        return {}

    def release_claim(self, unit: Unit) -> None:
        """Stop keeping room for a unit, because its turn has come or it was dropped."""
        self._claimed.subtract(self._claims.pop(unit, {}))

    def held_against(self, unit: Unit) -> int:
        """Return the tokens that this unit must leave free for other lanes' floors."""
        return self.held_from(dict(unit.lanes))

    def held_from(self, added: Mapping[Lane, int]) -> int:
        """Return the tokens that must stay free for other lanes' floors, when these lanes grow by `added`."""
        unfilled = {lane: max(0, floor - self._room.used(lane)) for lane, floor in self._floors.items()}
        # Nothing is held against what fits within its own floor, or two floors could block each other.
        if all(tokens <= unfilled.get(lane, 0) for lane, tokens in added.items()):
            return 0
        return sum(min(gap, self._claimed[lane]) for lane, gap in unfilled.items() if lane not in added)
