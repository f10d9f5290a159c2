"""The rules of --fail-if."""

import math
from typing import NamedTuple


class Gate(NamedTuple):
    """A limit on one figure. The command fails if the figure crosses it."""

    figure: str
    is_ceiling: bool
    limit: float | None  # None means that the limit is the figure's value before the change.

    def is_crossed(self, value: float, limit: float) -> bool:
        return value > limit if self.is_ceiling else value < limit


def parse_gate(text: str) -> Gate:
    """Parse FIGURE>LIMIT or FIGURE<LIMIT, where the limit is a number, or `before` or its synonym `first`."""
    sign = ">" if ">" in text else "<"
    figure, _, limit = (part.strip() for part in text.partition(sign))
    try:
        number = None if limit in ("before", "first") else float(limit)
    except ValueError:
        number = math.nan
    if number is not None and math.isnan(number):
        raise ValueError(f"{text!r} is not like 'starved_rate>0.05' or 'starved_rate>before'.")
    return Gate(figure=figure, is_ceiling=sign == ">", limit=number)
