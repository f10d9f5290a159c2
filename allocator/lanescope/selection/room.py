"""The room left in a window, and the first limit that a unit would break."""

from collections import Counter
from collections.abc import Mapping

from lanescope.selection.policy import LanePolicy, Policy
from lanescope.selection.units import Unit
from lanescope.vocabulary import Lane, Modality, Reason

Obstacle = tuple[Reason, int]  # The limit, and the tokens that it lacks.


class SpaceLeft:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.total = policy.input_capacity
        self._maximums = {name: lane.max_tokens for name, lane in policy.lanes.items()}
        if policy.learned:
            self._maximums["conversation"] += policy.learned.history_allowance
        self.lanes = dict(self._maximums)
        self._items = policy.max_optional_items if policy.max_optional_items is not None else 2**31
        self._item_limits = {
            n: lane.max_item_tokens for n, lane in policy.lanes.items() if lane.max_item_tokens
        }
        self._targets = {
            n: lane.target_tokens for n, lane in policy.lanes.items() if lane.target_tokens is not None
        }
        self._modalities = {
            (name, modality): limit
            for name, lane in policy.lanes.items()
            for modality, limit in lane.modalities.items()
        }

    def used(self, lane: str) -> int:
        return self._maximums[lane] - self.lanes[lane]

    def free(self, lane: str) -> int:
        """The most that the lane could still take, by its own limits."""
        if lane not in self._targets:
            return self.lanes[lane]
        drawn = sum(max(0, self.used(name) - target) for name, target in self._targets.items())
        return min(
            self.lanes[lane], max(0, self._targets[lane] - self.used(lane)) + self._policy.shared_pool - drawn
        )

    def obstacle(self, unit: Unit, held: int = 0) -> Obstacle | None:
        """`held` tokens of the total are kept for other lanes' floors."""
        if self._item_limits:
            for lane, tokens in unit.lanes:
                if tokens > self._item_limits.get(lane, tokens):
                    return "item_too_large", tokens - self._item_limits[lane]
        if unit.tokens + held > self.total:
            return "total_budget", unit.tokens + held - self.total
        for lane, tokens in unit.lanes:
            if tokens > self.lanes[lane]:
                return "lane_budget", tokens - self.lanes[lane]
        if self._targets and (over := self._past_pool(unit)) > 0:
            return "lane_budget", over
        if self._modalities:
            for key, tokens in self._by_modality(unit).items():
                if tokens > self._modalities[key]:
                    return "lane_budget", tokens - self._modalities[key]
        if self._items == 0 and not unit.required:
            return "optional_item_limit", 0
        return None

    def take(self, unit: Unit, sign: int = 1) -> None:
        self.total -= sign * unit.tokens
        for lane, tokens in unit.lanes:
            self.lanes[lane] -= sign * tokens
        if not unit.required:
            self._items -= sign
        if self._modalities:
            for key, tokens in self._by_modality(unit).items():
                self._modalities[key] -= sign * tokens

    def give_back(self, unit: Unit) -> None:
        self.take(unit, -1)

    def _past_pool(self, unit: Unit) -> int:
        added: dict[str, int] = dict(unit.lanes)
        drawn = sum(
            max(0, self.used(lane) + added.get(lane, 0) - target) for lane, target in self._targets.items()
        )
        return drawn - self._policy.shared_pool

    def _by_modality(self, unit: Unit) -> Counter[tuple[str, Modality]]:
        tokens: Counter[tuple[str, Modality]] = Counter()
        for member, form in zip(unit.members, unit.sent_forms(), strict=True):
            if (key := (member.lane, member.modality)) in self._modalities:
                tokens[key] += member.form(form).token_count.tokens
        return tokens


class Floors:
    """Keeps room for each lane's `min_tokens`, while that lane still has units that could fill it."""

    def __init__(self, policy: Policy, room: SpaceLeft, waiting: list[Unit]) -> None:
        self._room = room
        self._lanes: dict[str, LanePolicy] = {n: lane for n, lane in policy.lanes.items() if lane.min_tokens}
        self._claims = {unit: self._claim(unit) for unit in waiting if unit.reason is None}
        self._waiting: Counter[str] = Counter()
        for claim in self._claims.values():
            self._waiting.update(claim)

    def _claim(self, unit: Unit) -> dict[str, int]:
        for form in (unit, *unit.smaller()):
            if self._room.obstacle(form) is None:
                return {lane: tokens for lane, tokens in form.lanes if lane in self._lanes}
        return {}

    def pass_over(self, unit: Unit) -> None:
        self._waiting.subtract(self._claims.pop(unit, {}))

    def held_against(self, unit: Unit) -> int:
        return self.held_from(dict(unit.lanes))

    def held_from(self, added: Mapping[Lane, int]) -> int:
        unfilled = {
            name: max(0, lane.min_tokens - self._room.used(name)) for name, lane in self._lanes.items()
        }
        if all(tokens <= unfilled.get(lane, 0) for lane, tokens in added.items()):
            return 0  # Otherwise two floors could block each other.
        return sum(min(gap, self._waiting[lane]) for lane, gap in unfilled.items() if lane not in added)
