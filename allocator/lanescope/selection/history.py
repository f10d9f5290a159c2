"""Admits the steps of a history together, in the forms that the walk gives them."""

from collections.abc import Sequence
from itertools import accumulate

from lanescope.errors import InvalidInput
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import HistoryCut
from lanescope.selection.policy import Learned, Policy
from lanescope.selection.room import SpaceLeft
from lanescope.selection.units import Unit
from lanescope.selection.walk import StepSize, Walk

LANE = "conversation"


class History:
    def __init__(self, policy: Policy, units: list[Unit]) -> None:
        self._policy = policy
        self._item_limit = policy.lanes[LANE].max_item_tokens
        self.steps = sorted(units, key=lambda unit: unit.members[0].original_position)
        self._whole: list[list[int]] = []
        self._small: list[list[int]] = []
        self._sizes = [self._measure(number, unit) for number, unit in enumerate(self.steps)]
        self.lowest_priority = min(unit.priority for unit in units)
        self._wanted: dict[int, int] = {}
        for number, unit in enumerate(self.steps):
            if unit.required:
                _set(unit, self._smallest(number))

    def wanted(self, priority: int) -> int:
        """The room that steps of this priority or above have yet to take."""
        if priority not in self._wanted:
            clear = self._policy.clear
            old = len(self.steps) - clear.keep_steps if clear else 0
            self._wanted[priority] = sum(
                max(0, (size.small if number < old else size.whole) - unit.tokens * unit.required)
                for number, (unit, size) in enumerate(zip(self.steps, self._sizes, strict=True))
                if unit.priority >= priority
            )
        return self._wanted[priority]

    def admit(self, room: SpaceLeft, held: int) -> tuple[list[Unit], HistoryCut]:
        """Returns the optional steps in the order considered. `held` tokens are kept for other lanes' floors."""

        def free() -> int:
            return max(0, min(room.total - held, room.free(LANE)))

        learned = self._policy.learned or Learned()
        taken = sum([u.tokens for u in self.steps if u.required])
        stand_in = min(learned.stand_in_tokens, free())
        walk, shrunk_before = self._walk(learned, free() + taken)
        behind = walk.kept_behind_cut()
        order = self._newest_first()
        dropped = {number for number in order if number < walk.cut and number not in behind}
        stand_in *= bool(dropped)
        ended = False
        by_total = room.total - held < room.free(LANE)
        for number in order:
            unit = self.steps[number]
            if unit.reason is None and (ended or number in dropped):
                unit.reason = "history_gap"
            if unit.reason is None:
                _set(unit, (self._small if walk.is_shrunk(number) else self._whole)[number])
                if obstacle := room.obstacle(unit, held):  # A limit on something other than tokens.
                    (unit.reason, unit.shortfall) = obstacle
                    ended = True
                else:
                    room.take(unit)
        self._drop_bare_questions(room)
        for number in reversed(range(len(self.steps))):
            if (unit := self.steps[number]).required:
                room.give_back(unit)
                most = max(unit.tokens, free() - stand_in)
                wanted = (self._small if walk.is_shrunk(number) else self._whole)[number]
                least = unit.sent_forms()
                _set(unit, _squeezed(unit.members, wanted, most))
                if unit.tokens > most or room.obstacle(unit):
                    _set(unit, least)
                room.take(unit)
        stand_in = min(stand_in, free())
        if dropped and (newest := self.steps[max(dropped)]).reason == "history_gap" and not ended:
            newest.reason = "total_budget" if by_total else "lane_budget"
            newest.shortfall = max(0, self._sizes[max(dropped)].small + stand_in - free())
        room.total -= stand_in
        return [self.steps[number] for number in order], HistoryCut(
            walk.cut, walk.shrunk, shrunk_before, stand_in
        )

    def _walk(self, learned: Learned, room: int) -> tuple[Walk, int]:
        last = len(self.steps) - 1
        lane = self._policy.lanes[LANE]
        marks = (min(learned.cut, last), min(learned.shrunk, last))
        walk = Walk(self._policy.clear, lane.eviction_step, learned.stand_in_tokens, *marks)
        before = 0
        for number, size in enumerate(self._sizes):
            walk.add(size)
            if size.kind != "answer" or number == last:
                before = walk.shrunk
                walk.call(room)
        return walk, before

    def _measure(self, number: int, unit: Unit) -> StepSize:
        size = StepSize("answer", unit.tokens, 0)
        whole = [0] * len(unit.members)
        if self._item_limit and unit.tokens > self._item_limit:
            whole = _squeezed(unit.members, whole, self._item_limit)
            size.whole = _tokens(unit.members, whole)
        small = list(whole)
        size.small = size.whole
        for index, member in enumerate(unit.members):
            if (step := member.step) is None or step.number != number:
                message = (
                    f"{member.id!r} is out of step. Number steps from 0 by position, and give each one group."
                )
                raise InvalidInput("invalid_candidate", message)
            if step.kind != "assistant":
                size.kind = "question" if step.kind == "user" and not index else "tools"
            size.speaks |= step.speaks
            size.pinned |= step.pinned
            if member.fallbacks and step.when_old:
                saved = member.form(whole[index]).token_count.tokens - member.fallbacks[-1].token_count.tokens
                if saved > 0:
                    small[index] = len(member.fallbacks)
                    size.small = size.small - saved
        if size.pinned:
            small = whole
            size.small = size.whole
            unit.required = True
        self._whole.append(whole)
        self._small.append(small)
        return size

    def _smallest(self, number: int) -> list[int]:
        is_old = self._sizes[number].kind != "question" and number < len(self.steps) - 1
        return _squeezed(self.steps[number].members, (self._small if is_old else self._whole)[number], 0)

    def _newest_first(self) -> list[int]:
        """The optional steps. A question comes before its answers, so that what is sent starts with the user."""
        turns: list[list[int]] = [[]]
        for number, (unit, size) in enumerate(zip(self.steps, self._sizes, strict=True)):
            if size.kind == "question":
                turns.append([])
            if not unit.required:
                turns[-1].append(number)
        order = []
        for turn in reversed(turns):
            asked = bool(turn) and self._sizes[turn[0]].kind == "question"
            order += turn[:asked] + turn[asked:][::-1]
        return order

    def _drop_bare_questions(self, room: SpaceLeft) -> None:
        sent = [0, *accumulate(unit.reason is None for unit in self.steps)]
        end = len(self.steps)
        for number in reversed(range(len(self.steps))):
            if self._sizes[number].kind == "question":
                unit = self.steps[number]
                bare = end > number + 1 and sent[end] == sent[number + 1]
                if bare and unit.reason is None and not unit.required:
                    room.give_back(unit)
                    unit.reason = "history_gap"
                end = number


def _tokens(members: Sequence[Candidate], forms: Sequence[int]) -> int:
    return sum([member.form(form).token_count.tokens for member, form in zip(members, forms, strict=True)])


def _set(unit: Unit, forms: Sequence[int]) -> None:
    if unit.forms or any(forms):
        unit.forms, unit.tokens = forms, _tokens(unit.members, forms)
        unit.lanes = (("conversation", unit.tokens),)


def _squeezed(members: Sequence[Candidate], forms: Sequence[int], most: int) -> list[int]:
    """Shorten the largest member, again and again, until the step fits or none can be shortened."""
    forms = list(forms)
    while _tokens(members, forms) > most:
        able = [
            index
            for index, member in enumerate(members)
            if forms[index] < len(member.fallbacks) - bool(member.step and member.step.when_old)
        ]
        if not able:
            break
        forms[max(able, key=lambda index: members[index].form(forms[index]).token_count.tokens)] += 1
    return forms
