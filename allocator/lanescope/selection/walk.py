"""Walks a history call by call, and says how much of it is shrunk and dropped.

Both marks only move forward, to points that the sizes of the steps fix. So every process that is given the same
history finds the same ones, and nothing comes back while the history grows.
"""

from bisect import bisect_right
from typing import Literal

from msgspec import Struct

from lanescope.selection.policy import Clear

READ_PRICE, WRITE_PRICE = 0.1, 1.25  # As multiples of the input price, where the model's are not known.
SPARED = 8  # A result that cannot fit whole anyway leaves one part in so many to the steps before it.
_NEVER = 2**31


class StepSize(Struct, gc=False):
    kind: Literal["question", "tools", "answer"]  # No call follows an answer until the user speaks.
    whole: int
    small: int  # Cleared, summarised or shortened.
    speaks: bool = False
    pinned: bool = False


class Walk:
    """`add` each step, and `call` whenever the history is sent."""

    def __init__(
        self, clear: Clear | None, eviction_step: int, stand_in: int, cut: int = 0, shrunk: int = 0
    ) -> None:
        self.cut = cut
        self.shrunk = max(cut, shrunk)
        self._clear = clear
        self._grid = eviction_step or 1
        self.stand_in = stand_in
        self._every_step = not eviction_step
        self._steps: list[StepSize] = []
        # For each step, sums over those before it.
        self._small = [0]
        self._saved = [0]
        self._pinned = [0]
        self._cut_points: list[int] = []
        self._shrink_points: list[int] = []
        self._answers: list[int] = []
        self._question = -1
        # The latest question, and the latest step since then in which the user speaks, unless they are pinned.
        self._asked: tuple[int, ...] = ()
        self._spoken: tuple[int, ...] = ()
        self._anchors: list[tuple[int, ...]] = []
        self._paid = 0
        self._rent = 0

    def add(self, step: StepSize) -> None:
        number = len(self._steps)
        own = () if step.pinned else (number,)
        self._steps.append(step)
        if step.kind == "question":
            self._anchors.append(())
            self._question = number
            self._asked = own
            self._spoken = ()
        else:
            self._anchors.append(self._asked if step.speaks else self._asked + self._spoken)
            self._answers.append(number)
            self._spoken = own if step.speaks else self._spoken
        small = self._small[-1] + step.small
        saved = self._saved[-1] + step.whole - step.small
        if self._every_step or small // self._grid > self._small[-1] // self._grid:
            self._cut_points.append(number + 1)
        if saved // self._grid > self._saved[-1] // self._grid:
            self._shrink_points.append(number + 1)
        self._small.append(small)
        self._saved.append(saved)
        self._pinned.append(self._pinned[-1] + step.whole * step.pinned)

    def call(self, room: int) -> None:
        if self._clear and self._clear.when == "pays":
            self._pay_rent(self._clear, self._limit())
        self.fit(room)

    def fit(self, room: int) -> None:
        """Shrink and cut until what is sent fits."""
        last = len(self._steps) - 1
        limit = self._limit()
        if self.shrunk > last or self.tokens() <= room:
            return
        if self._steps[last].kind == "tools" and (alone := self._tokens(last, last)) > room:
            room = alone + room // SPARED
        while self.cut < last and self.tokens() > room:
            shrink = _after(self._shrink_points, self.shrunk)
            cut = _after(self._cut_points, self.cut)
            # Steps within keep_steps are shrunk only where they would otherwise be dropped.
            due = shrink <= limit or cut > self.shrunk
            if due and self._saved[min(shrink, last)] > self._saved[self.shrunk]:
                self.shrunk = min(shrink, last)
            else:
                self.cut = min(cut, last)
                self.shrunk = max(self.shrunk, self.cut, limit)  # The cache is lost anyway.

    def tokens(self) -> int:
        """What is sent now, with the last step whole."""
        return self._tokens(self.cut, self.shrunk)

    def kept_behind_cut(self) -> tuple[int, ...]:
        """The question that the first kept step answers, and what the user last said since."""
        return self._anchors[self.cut]

    def is_shrunk(self, number: int) -> bool:
        return number < self.shrunk and number != self._question

    def _limit(self) -> int:
        """The first step that `keep_steps` leaves alone."""
        if keep := self._clear and self._clear.keep_steps:
            return self._answers[-keep] if len(self._answers) >= keep else 0
        return len(self._steps) - 1

    def _tokens(self, cut: int, shrunk: int) -> int:
        tokens = (
            self._small[-1] - self._small[cut] + self._saved[-1] - self._saved[shrunk] + self._pinned[cut]
        )
        for anchor in self._anchors[cut]:
            tokens += self._steps[anchor].small
        if 0 <= self._question < shrunk:
            tokens += self._steps[self._question].whole - self._steps[self._question].small
        return tokens + (self.stand_in if cut else 0)

    def _pay_rent(self, clear: Clear, limit: int) -> None:
        """Each call pays to read what could be cleared. Clear once that has cost as much as the rewrite will."""
        saved = self._saved
        if limit <= self._paid or not (clearable := saved[limit] - saved[self._paid]):
            return
        self._rent += clearable
        first = bisect_right(saved, saved[self._paid]) - 1
        staying = self._small[-1] - self._small[first] + saved[-1] - saved[limit]
        read = clear.read_price or READ_PRICE
        write = clear.write_price or WRITE_PRICE
        if self._rent * read >= (write - read) * staying:
            self._paid = limit
            self._rent = 0
            self.shrunk = max(self.shrunk, limit)


def _after(points: list[int], mark: int) -> int:
    index = bisect_right(points, mark)
    return points[index] if index < len(points) else _NEVER
