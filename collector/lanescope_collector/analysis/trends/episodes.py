"""Tells a fault from noise, and finds when it began, with a cumulative sum (CUSUM) test on counts in time order."""

import math
from collections.abc import Sequence

from msgspec import Struct

# An episode needs a likelihood ratio of about a thousand to one.
MIN_LOG_LIKELIHOOD_RATIO = 7.0


class RateThresholds(Struct, frozen=True, kw_only=True):
    """The two hypotheses of the test: how often a symptom shows in healthy traffic, and how often during a fault."""

    usual: float
    faulty: float


DEFAULT_RATES = RateThresholds(usual=0.025, faulty=0.1)


class Episode(Struct, frozen=True):
    """A run of consecutive counts, in which the symptom showed `hits` times out of `total`."""

    # The indexes of the first and the last count in the run.
    first: int
    last: int
    hits: int
    total: int


def find_episode(
    hits: Sequence[int], totals: Sequence[int], rates: RateThresholds = DEFAULT_RATES
) -> Episode | None:
    """Return the run that most favours the faulty rate over the usual one, or None if the evidence is too weak."""
    gain = math.log(rates.faulty / rates.usual)
    loss = math.log((1 - rates.usual) / (1 - rates.faulty))
    best_score = 0.0
    first = 0
    last = 0
    score = 0.0
    start = 0
    for index, (hit, total) in enumerate(zip(hits, totals, strict=True)):
        if score <= 0:
            score = 0.0
            start = index
        score += hit * gain - (total - hit) * loss
        if score > best_score:
            best_score = score
            first = start
            last = index

    if best_score < MIN_LOG_LIKELIHOOD_RATIO:
        # A handful of requests cannot give that much evidence, but is still reported if most of them went wrong.
        all_hits = sum(hits)
        if all_hits < 2 or all_hits < max(0.5, rates.faulty) * sum(totals):
            return None
    run = slice(first, last + 1)
    return Episode(first=first, last=last, hits=int(sum(hits[run])), total=int(sum(totals[run])))
