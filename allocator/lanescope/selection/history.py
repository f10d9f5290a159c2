"""Admits the steps of a history together, in the forms that the walk chooses for them.

A step is one unit, and its messages are the unit's members. A list of `forms` has one index for each member, as
`Candidate.form` takes it: 0 for the whole message, 1 for its first fallback, and so on.
"""

from collections.abc import Sequence
from itertools import accumulate

from lanescope.errors import InvalidInput
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import HistoryCut
from lanescope.selection.policy import Learned, Policy
from lanescope.selection.room import SpaceLeft
from lanescope.selection.units import Unit
from lanescope.selection.walk import StepSize, Walk
from lanescope.vocabulary import Lane, Reason

LANE: Lane = "conversation"


class History:
    """The steps of one conversation. `steps` and the lists of sizes and forms are all indexed by step number.

    Building it marks pinned steps as required, and puts every required step in its smallest form. The caller
    admits those with the other required units. `admit` then enlarges them again as far as the room allows.
    """

    def __init__(self, policy: Policy, units: list[Unit]) -> None:
        self._policy = policy
        self._max_item_tokens = policy.lanes[LANE].max_item_tokens
        self.steps = sorted(units, key=lambda unit: unit.members[0].original_position)
        self.lowest_priority = min(unit.priority for unit in units)
        self._sizes: list[StepSize] = []
        self._whole_forms: list[list[int]] = []
        self._small_forms: list[list[int]] = []
        self._wanted_by_priority: dict[int, int] = {}
        for number, unit in enumerate(self.steps):
            self._measure(number, unit)
        for number, unit in enumerate(self.steps):
            if unit.required:
                _set_forms(unit, self._smallest_forms(number))

    def tokens_wanted(self, priority: int) -> int:
        """Return the tokens that the steps of this priority or above have yet to take."""
        if priority in self._wanted_by_priority:
            return self._wanted_by_priority[priority]
        clear = self._policy.clear
        first_whole = len(self.steps) - clear.keep_steps if clear else 0
        total = 0
        for number, unit in enumerate(self.steps):
            if unit.priority < priority:
                continue
            size = self._sizes[number]
            wanted = size.small if number < first_whole else size.whole
            if unit.required:
                wanted -= unit.tokens
            total += max(0, wanted)
        self._wanted_by_priority[priority] = total
        return total

    def admit(self, room: SpaceLeft, held: int) -> tuple[list[Unit], HistoryCut]:
        """Admit the steps that fit, leaving `held` tokens for other lanes' floors.

        Return the optional steps in the order in which they were considered, and where the history was cut.
        """
        learned = self._policy.learned or Learned()
        free = _free_tokens(room, held)
        required_tokens = sum([unit.tokens for unit in self.steps if unit.required])
        walk, shrunk_before = self._walk(learned, free + required_tokens)

        order = self._newest_first()
        anchors = walk.kept_behind_cut()
        dropped = {number for number in order if number < walk.cut and number not in anchors}
        stand_in_tokens = min(learned.stand_in_tokens, free) if dropped else 0
        cut_reason: Reason = "total_budget" if room.total - held < room.free(LANE) else "lane_budget"

        hit_other_limit = self._admit_optional(room, held, walk, order, dropped)
        self._drop_unanswered_questions(room)
        self._enlarge_required(room, held, walk, stand_in_tokens)

        free = _free_tokens(room, held)
        stand_in_tokens = min(stand_in_tokens, free)
        if dropped and not hit_other_limit:
            # The newest dropped step names the limit that caused the cut. Older ones stay `history_gap`.
            newest = max(dropped)
            unit = self.steps[newest]
            if unit.reason == "history_gap":
                unit.reason = cut_reason
                unit.shortfall = max(0, self._sizes[newest].small + stand_in_tokens - free)
        room.total -= stand_in_tokens
        cut = HistoryCut(
            cut=walk.cut, shrunk=walk.shrunk, shrunk_before=shrunk_before, stand_in_tokens=stand_in_tokens
        )
        return [self.steps[number] for number in order], cut

    def _admit_optional(
        self, room: SpaceLeft, held: int, walk: Walk, order: list[int], dropped: set[int]
    ) -> bool:
        """Admit the optional steps that the walk kept, and return whether another limit stopped one.

        The walk knows only about tokens. A limit such as `max_optional_items` can still end the history early.
        """
        hit_other_limit = False
        for number in order:
            unit = self.steps[number]
            if unit.reason is not None:
                continue
            if hit_other_limit or number in dropped:
                unit.reason = "history_gap"
                continue
            forms = self._small_forms[number] if walk.is_shrunk(number) else self._whole_forms[number]
            _set_forms(unit, forms)
            if obstacle := room.obstacle(unit, held):
                unit.reason, unit.shortfall = obstacle
                hit_other_limit = True
            else:
                room.take(unit)
        return hit_other_limit

    def _enlarge_required(self, room: SpaceLeft, held: int, walk: Walk, stand_in_tokens: int) -> None:
        """Give the remaining room to the required steps, newest first. They went in at their smallest."""
        for number in reversed(range(len(self.steps))):
            unit = self.steps[number]
            if not unit.required:
                continue
            room.give_back(unit)
            max_tokens = max(unit.tokens, _free_tokens(room, held) - stand_in_tokens)
            smallest = unit.sent_forms()
            wanted = self._small_forms[number] if walk.is_shrunk(number) else self._whole_forms[number]
            _set_forms(unit, _shorten_to_fit(unit.members, wanted, max_tokens))
            if unit.tokens > max_tokens or room.obstacle(unit):
                _set_forms(unit, smallest)
            room.take(unit)

    def _walk(self, learned: Learned, room: int) -> tuple[Walk, int]:
        """Go through every call of the history. Return the walk, and its `shrunk` before the last call."""
        last = len(self.steps) - 1
        walk = Walk(
            clear=self._policy.clear,
            eviction_step=self._policy.lanes[LANE].eviction_step,
            stand_in=learned.stand_in_tokens,
            cut=min(learned.cut, last),
            shrunk=min(learned.shrunk, last),
        )
        shrunk_before = 0
        for number, size in enumerate(self._sizes):
            walk.add(size)
            # No call follows a final answer until the user speaks again.
            if size.kind != "answer" or number == last:
                shrunk_before = walk.shrunk
                walk.call(room)
        return walk, shrunk_before

    def _measure(self, number: int, unit: Unit) -> None:
        """Record the next step's whole and small forms, and their sizes. Make it required if it is pinned."""
        whole_forms = [0] * len(unit.members)
        whole_tokens = unit.tokens
        if self._max_item_tokens and unit.tokens > self._max_item_tokens:
            whole_forms = _shorten_to_fit(unit.members, whole_forms, self._max_item_tokens)
            whole_tokens = _tokens(unit.members, whole_forms)
        small_forms = list(whole_forms)
        size = StepSize("answer", whole=whole_tokens, small=whole_tokens)
        for index, member in enumerate(unit.members):
            step = member.step
            if step is None or step.number != number:
                raise InvalidInput(
                    "invalid_candidate",
                    f"candidate {member.id!r} has the wrong step number. "
                    "Number steps from 0 by position, and give each one group.",
                )
            if step.kind == "user" and index == 0:
                size.kind = "question"
            elif step.kind != "assistant":
                size.kind = "tools"
            size.speaks |= step.speaks
            size.pinned |= step.pinned
            if member.fallbacks and step.when_old:
                whole_form = member.form(whole_forms[index])
                saved = whole_form.token_count.tokens - member.fallbacks[-1].token_count.tokens
                if saved > 0:
                    small_forms[index] = len(member.fallbacks)
                    size.small -= saved
        if size.pinned:
            small_forms = whole_forms
            size.small = size.whole
            unit.required = True
        self._sizes.append(size)
        self._whole_forms.append(whole_forms)
        self._small_forms.append(small_forms)

    def _smallest_forms(self, number: int) -> list[int]:
        """Return the smallest forms that a required step may take."""
        is_old = self._sizes[number].kind != "question" and number < len(self.steps) - 1
        forms = self._small_forms[number] if is_old else self._whole_forms[number]
        return _shorten_to_fit(self.steps[number].members, forms, max_tokens=0)

    def _newest_first(self) -> list[int]:
        """Return the numbers of the optional steps, newest first.

        Within a turn the question comes before its answers, so that what is sent starts with the user.
        """
        turns: list[list[int]] = [[]]
        for number, unit in enumerate(self.steps):
            if self._sizes[number].kind == "question":
                turns.append([])
            if not unit.required:
                turns[-1].append(number)
        order = []
        for turn in reversed(turns):
            if turn and self._sizes[turn[0]].kind == "question":
                order.append(turn.pop(0))
            order.extend(reversed(turn))
        return order

    def _drop_unanswered_questions(self, room: SpaceLeft) -> None:
        """Drop each optional question whose answers were all dropped."""
        # Entry `n` counts the steps before step `n` that are sent.
        sent_before = list(accumulate((unit.reason is None for unit in self.steps), initial=0))
        turn_end = len(self.steps)
        for number in reversed(range(len(self.steps))):
            if self._sizes[number].kind != "question":
                continue
            question = self.steps[number]
            first_answer = number + 1
            lost_its_answers = first_answer < turn_end and sent_before[first_answer] == sent_before[turn_end]
            if lost_its_answers and question.reason is None and not question.required:
                room.give_back(question)
                question.reason = "history_gap"
            turn_end = number


def _free_tokens(room: SpaceLeft, held: int) -> int:
    """Return the tokens that the history could still take."""
    return max(0, min(room.total - held, room.free(LANE)))


def _tokens(members: Sequence[Candidate], forms: Sequence[int]) -> int:
    return sum([member.form(form).token_count.tokens for member, form in zip(members, forms, strict=True)])


def _set_forms(unit: Unit, forms: Sequence[int]) -> None:
    """Put a step's members in these forms, and update its size."""
    if not unit.forms and not any(forms):
        return  # The step is whole and stays whole.
    unit.forms = forms
    unit.tokens = _tokens(unit.members, forms)
    unit.lanes = ((LANE, unit.tokens),)


def _shorten_to_fit(members: Sequence[Candidate], forms: Sequence[int], max_tokens: int) -> list[int]:
    """Return new forms, in which the largest member is shortened until the step fits or none can be."""
    forms = list(forms)
    while _tokens(members, forms) > max_tokens:
        shortenable = []
        for index, member in enumerate(members):
            last_form = len(member.fallbacks)
            if member.step and member.step.when_old:
                # The last fallback is only for when the step is old.
                last_form -= 1
            if forms[index] < last_form:
                shortenable.append(index)
        if not shortenable:
            break
        largest = max(shortenable, key=lambda index: members[index].form(forms[index]).token_count.tokens)
        forms[largest] += 1
    return forms
