"""Intervals for the difference between two groups that stay valid however often someone looks.

They are the asymptotic confidence sequences of Waudby-Smith and others (arXiv 2103.06476). The unit is the
conversation, since the calls of one are far from independent.
"""

import math
from typing import Any, Self

from msgspec import Struct

ALPHA = 0.05
# The variance of fewer units than this cannot be estimated well enough for any interval.
MIN_UNITS = 10
# The sequence is at its tightest, for its size, at this many units in both groups together.
TIGHTEST_AT_UNITS = 200


class Sample(Struct, frozen=True):
    """The sums for a figure Σa / Σb over `n` units. The sums of products give its variance."""

    n: float = 0
    a: float = 0
    b: float = 0
    aa: float = 0
    ab: float = 0
    bb: float = 0

    @classmethod
    def of_row(cls, row: dict[str, Any]) -> Self:
        return cls(*(row[name] for name in cls.__struct_fields__))

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(*(getattr(self, name) + getattr(other, name) for name in self.__struct_fields__))

    def __mul__(self, factor: float) -> "Sample":
        """Return the sample that `factor` times as many units of the same kind would give."""
        return Sample(*(factor * getattr(self, name) for name in self.__struct_fields__))

    @property
    def value(self) -> float | None:
        return self.a / self.b if self.b else None

    @property
    def squared_deviations(self) -> float:
        """The sum over the units of how far each lies from the figure, squared. This is the delta method."""
        value = self.a / self.b
        residuals = max(0.0, self.aa - 2 * value * self.ab + value**2 * self.bb)
        return residuals / (self.b / self.n) ** 2


class Interval(Struct, frozen=True):
    """Bounds on the second group's figure less the first's."""

    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def difference(first: Sample, second: Sample, *, is_rate: bool, alpha: float = ALPHA) -> Interval | None:
    """Return the interval, or None if a group is too small. It ever misses the truth with a chance of about `alpha`."""
    if first.value is None or second.value is None or min(first.n, second.n) < MIN_UNITS:
        return None
    radius = _standard_error(first, second, is_rate=is_rate) * _multiplier(first.n + second.n, alpha)
    middle = second.value - first.value
    if is_rate:
        return Interval(max(-1, middle - radius), min(1, middle + radius))
    return Interval(middle - radius, middle + radius)


def _standard_error(first: Sample, second: Sample, *, is_rate: bool) -> float:
    both = first + second
    # A group in which nothing has gone wrong yet has no variance. So each is given one more unit, far from the rest.
    outlier = 1 if is_rate else both.a / both.b
    separate = sum((group.squared_deviations + outlier**2) / group.n**2 for group in (first, second))
    # A small group may not have met the long tail that the other has, so the variance of both together is a floor.
    pooled = both.squared_deviations / both.n * (1 / first.n + 1 / second.n)
    return math.sqrt(max(separate, pooled))


def _multiplier(units: float, alpha: float) -> float:
    """Return the interval's radius in standard errors. It takes the place of 1.96, which allows only one look."""
    surprise = -2 * math.log(alpha)
    information = units * (surprise + math.log(surprise + 1)) / TIGHTEST_AT_UNITS
    return math.sqrt(2 * (information + 1) / information * math.log(math.sqrt(information + 1) / alpha))
