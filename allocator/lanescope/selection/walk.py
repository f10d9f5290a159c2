"""Goes through a history call by call, to decide which steps are shrunk and which are dropped.

The decision is two step numbers, `cut` and `shrunk`:

    step 0 ......... cut ......... shrunk ......... last step
          dropped          small            whole

Both only move forward, to points that depend on the sizes of the steps alone. So every process that is given the
same history makes the same decision, and nothing that was removed comes back as the history grows.

This module runs for every step of every allocation and replay, so it avoids small helper functions.
"""

from bisect import bisect_right
from typing import Literal

from msgspec import Struct

from lanescope.selection.policy import Clear

# These are multiples of the input price. They apply where the model's own cache prices are not known.
READ_PRICE = 0.1
WRITE_PRICE = 1.25
# When the last tool result overflows the room by itself, the steps before it still get 1/8 of the room.
EARLIER_STEPS_DIVISOR = 8
_PAST_ALL_STEPS = 2**31


class StepSize(Struct, gc=False):
    """What the walk needs to know about one step.

    kind: A user's `question`, an answer with the results of its `tools`, or a final `answer`.
    whole: Its tokens when it is sent in full.
    small: Its tokens once it is cleared, summarised or shortened.
    speaks: The user says something in it, beside the tool results.
    pinned: It is always sent whole.
    """

    kind: Literal["question", "tools", "answer"]
    whole: int
    small: int
    speaks: bool = False
    pinned: bool = False


class _RunningTotals:
    """Sums the sizes of the steps, and lists the points at which the history may be cut or shrunk.

    Entry `n` of each sum covers the steps before step `n`, so the last entry covers them all. A point is added
    whenever a sum passes a multiple of the eviction step. That makes changes rare, so the cached prefix lasts.
    """

    def __init__(self, eviction_step: int) -> None:
        self._spacing = eviction_step or 1
        self._cuts_anywhere = not eviction_step
        self.small = [0]
        self.savings = [0]  # The tokens that shrinking would save.
        self.pinned = [0]
        self.cut_points: list[int] = []
        self.shrink_points: list[int] = []

    def add(self, number: int, step: StepSize) -> None:
        spacing = self._spacing
        small = self.small[-1] + step.small
        savings = self.savings[-1] + step.whole - step.small
        pinned = self.pinned[-1]
        if step.pinned:
            pinned += step.whole
        if self._cuts_anywhere or small // spacing > self.small[-1] // spacing:
            self.cut_points.append(number + 1)
        if savings // spacing > self.savings[-1] // spacing:
            self.shrink_points.append(number + 1)
        self.small.append(small)
        self.savings.append(savings)
        self.pinned.append(pinned)


class _Anchors:
    """Tracks the user's words that must survive a cut, so that the remaining steps still make sense.

    `by_cut[n]` holds the earlier steps to keep if the history is cut at step `n`: the question that step `n`
    answers, and the last step since then in which the user speaks. It omits pinned steps, which are kept anyway.
    """

    def __init__(self) -> None:
        self.by_cut: list[tuple[int, ...]] = []
        self.latest_question: int | None = None
        # Each of these holds one step number or none.
        self._question: tuple[int, ...] = ()
        self._remark: tuple[int, ...] = ()

    def add(self, number: int, step: StepSize) -> None:
        anchor = () if step.pinned else (number,)
        if step.kind == "question":
            self.by_cut.append(())
            self.latest_question = number
            self._question = anchor
            self._remark = ()
        elif step.speaks:
            self.by_cut.append(self._question)
            self._remark = anchor
        else:
            self.by_cut.append(self._question + self._remark)


class Walk:
    """Decides where one history is cut and shrunk. Use `add` for each step, and `call` whenever it is sent.

    Steps before `cut` are dropped, and steps before `shrunk` are sent small. `cut` is never above `shrunk`.
    `stand_in` is the size in tokens of the marker or summary that replaces the dropped steps.
    """

    def __init__(
        self, clear: Clear | None, eviction_step: int, stand_in: int, cut: int = 0, shrunk: int = 0
    ) -> None:
        self.cut = cut
        self.shrunk = max(cut, shrunk)
        self.stand_in = stand_in
        self._clear = clear
        self._steps: list[StepSize] = []
        self._answer_numbers: list[int] = []
        self._totals = _RunningTotals(eviction_step)
        self._anchors = _Anchors()
        # These are where clearing last paid off, and the clearable tokens that calls have read since then.
        self._cleared_until = 0
        self._carried_tokens = 0

    def add(self, step: StepSize) -> None:
        """Append the next step of the history."""
        number = len(self._steps)
        self._steps.append(step)
        if step.kind != "question":
            self._answer_numbers.append(number)
        self._totals.add(number, step)
        self._anchors.add(number, step)

    def call(self, room: int) -> None:
        """Account for one call to the model: clear old results if that now pays, and then fit into `room`."""
        if self._clear and self._clear.when == "pays":
            self._clear_if_it_pays(self._clear)
        self.fit(room)

    def fit(self, room: int) -> None:
        """Shrink and cut until the history fits in `room` tokens, or nothing more can be cut."""
        last = len(self._steps) - 1
        if self.shrunk > last or self._tokens(self.cut, self.shrunk) <= room:
            return
        if self._steps[last].kind == "tools":
            last_step_alone = self._tokens(cut=last, shrunk=last)
            if last_step_alone > room:
                room = last_step_alone + room // EARLIER_STEPS_DIVISOR
        first_protected = self._first_protected_step()
        savings = self._totals.savings
        while self.cut < last and self._tokens(self.cut, self.shrunk) > room:
            next_shrink = _next_point(self._totals.shrink_points, self.shrunk)
            next_cut = _next_point(self._totals.cut_points, self.cut)
            # A protected step is shrunk only where the next cut would otherwise drop whole steps.
            may_shrink = next_shrink <= first_protected or next_cut > self.shrunk
            if may_shrink and savings[min(next_shrink, last)] > savings[self.shrunk]:
                self.shrunk = min(next_shrink, last)
            else:
                self.cut = min(next_cut, last)
                # A cut invalidates the cache, so shrinking every old step now costs nothing more.
                self.shrunk = max(self.shrunk, self.cut, first_protected)

    def tokens(self) -> int:
        """Return the size of the history as it would be sent now, with the last step whole."""
        return self._tokens(self.cut, self.shrunk)

    def kept_behind_cut(self) -> tuple[int, ...]:
        """Return the steps before the cut that are still sent: the open question, and the user's last remark."""
        return self._anchors.by_cut[self.cut]

    def is_shrunk(self, number: int) -> bool:
        """Return whether a step is sent in its small form. The latest question never is."""
        return number < self.shrunk and number != self._anchors.latest_question

    def _first_protected_step(self) -> int:
        """Return the oldest of the steps that `keep_steps` protects from clearing."""
        if self._clear is None or not self._clear.keep_steps:
            return len(self._steps) - 1
        keep_steps = self._clear.keep_steps
        if len(self._answer_numbers) < keep_steps:
            return 0
        return self._answer_numbers[-keep_steps]

    def _tokens(self, cut: int, shrunk: int) -> int:
        """Return the size that the history would have if it were cut and shrunk at these steps."""
        totals = self._totals
        # Count every kept step as small, and then add back the savings of those that stay whole.
        tokens = totals.small[-1] - totals.small[cut]
        tokens += totals.savings[-1] - totals.savings[shrunk]
        tokens += totals.pinned[cut]
        for anchor in self._anchors.by_cut[cut]:
            tokens += self._steps[anchor].small
        question = self._anchors.latest_question
        if question is not None and question < shrunk:
            tokens += self._steps[question].whole - self._steps[question].small
        if cut:
            tokens += self.stand_in
        return tokens

    def _clear_if_it_pays(self, clear: Clear) -> None:
        """Clear old results once reading them on every call has cost as much as rewriting the cache will."""
        first_protected = self._first_protected_step()
        if first_protected <= self._cleared_until:
            return
        small = self._totals.small
        savings = self._totals.savings
        clearable = savings[first_protected] - savings[self._cleared_until]
        if not clearable:
            return
        self._carried_tokens += clearable

        # Everything from the first step that changes has to be written to the cache again.
        first_changed = bisect_right(savings, savings[self._cleared_until]) - 1
        rewritten_tokens = small[-1] - small[first_changed] + savings[-1] - savings[first_protected]
        read_price = clear.read_price or READ_PRICE
        write_price = clear.write_price or WRITE_PRICE
        carrying_cost = self._carried_tokens * read_price
        rewriting_cost = (write_price - read_price) * rewritten_tokens
        if carrying_cost >= rewriting_cost:
            self._cleared_until = first_protected
            self._carried_tokens = 0
            self.shrunk = max(self.shrunk, first_protected)


def _next_point(points: list[int], step_number: int) -> int:
    """Return the first of the sorted `points` that lies after `step_number`."""
    index = bisect_right(points, step_number)
    return points[index] if index < len(points) else _PAST_ALL_STEPS
