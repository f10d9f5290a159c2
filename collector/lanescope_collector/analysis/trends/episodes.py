"""Tells a fault from noise, and says when it began: a cumulative-sum test on counts in time order."""

import math
from collections.abc import Sequence

from msgspec import Struct

EVIDENCE = 7.0  # The log of the likelihood ratio that is needed: about a thousand to one.


class Episode(Struct, frozen=True):
    first: int  # Indexes into the counts.
    last: int
    hits: int
    total: int


def find_episode(
    hits: Sequence[int], totals: Sequence[int], usual: float = 0.025, faulty: float = 0.1
) -> Episode | None:
    """The stretch that is best explained by the rate `faulty` and not `usual`, if the evidence is enough."""
    gain = math.log(faulty / usual)
    loss = math.log((1 - usual) / (1 - faulty))
    best = 0.0
    span = (0, 0)
    score = 0.0
    start = 0
    for index, (hit, total) in enumerate(zip(hits, totals, strict=True)):
        if score <= 0:
            score = 0.0
            start = index
        score += hit * gain - (total - hit) * loss
        if score > best:
            best = score
            span = (start, index)
    # A handful of requests that nearly all went wrong is worth a finding too.
    if best >= EVIDENCE or (sum(hits) >= 2 and sum(hits) >= max(0.5, faulty) * sum(totals)):
        window = slice(span[0], span[1] + 1)
        return Episode(*span, int(sum(hits[window])), int(sum(totals[window])))
    return None
