"""Compares the two arms of a rollout on each guard, and gives one verdict."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from lanescope_collector.analysis.trends.intervals import ALPHA, MIN_UNITS, Sample, difference
from lanescope_collector.analysis.trends.measures import SCORE_PREFIX, measure_of

GUARDS = (
    "failure_rate",
    "provider_error_rate",
    "truncated_rate",
    "calls_per_conversation",
    "cost_per_conversation_usd",
)
# Harm counts as ruled out below this share of the live arm's figure or, for a rate, below RATE_MARGIN.
DEFAULT_MARGIN = 0.2
RATE_MARGIN = 0.05
MAX_GROWTH = 10_000
_GROWTH_STEP = 1.1
Verdict = Literal["harm", "too_early", "no_harm"]


class ArmSamples(NamedTuple):
    live: Sample
    candidate: Sample


class Guard(Struct, frozen=True, kw_only=True):
    """One figure in both arms. `low` and `high` bound the candidate's less the live one's."""

    figure: str
    live: float | None
    candidate: float | None
    low: float | None
    high: float | None
    margin: float  # The size of harm that must be ruled out, in the figure's own unit.
    verdict: Verdict


class Judgement(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    guards: list[Guard]


def judge(samples: Mapping[str, ArmSamples], margin: float = DEFAULT_MARGIN) -> Judgement:
    """Judge each figure that either arm has. A guard that neither has, such as the cost of a free model, is left out."""
    scores = [figure for figure in samples if figure.startswith(SCORE_PREFIX)]
    # The guards share the chance of a false alarm. A fixed share keeps it valid when a guard gets its first data.
    alpha = ALPHA / (len(GUARDS) + max(1, len(scores)))
    figures = [figure for figure in (*GUARDS, *sorted(scores)) if figure in samples]
    guards = [_guard(figure, samples[figure], alpha, margin) for figure in figures]
    verdicts = {guard.verdict for guard in guards}
    verdict: Verdict = "too_early"
    if "harm" in verdicts:
        verdict = "harm"
    elif verdicts == {"no_harm"}:
        verdict = "no_harm"
    return Judgement(verdict=verdict, guards=guards)


def growth_needed(samples: Mapping[str, ArmSamples], margin: float = DEFAULT_MARGIN) -> float | None:
    """Return how many times as many conversations would give a verdict if the figures held, or None if too many."""
    growth = 1.0
    while growth < MAX_GROWTH:
        grown = {
            figure: ArmSamples(live * growth, candidate * growth)
            for figure, (live, candidate) in samples.items()
        }
        if judge(grown, margin).verdict != "too_early":
            return growth
        growth *= _GROWTH_STEP
    return None


def fewest_needed(share: float) -> int:
    """Return about how many conversations it takes for the smaller arm to have an interval at all."""
    return round(MIN_UNITS / min(share, 1 - share))


def _guard(figure: str, samples: ArmSamples, alpha: float, margin: float) -> Guard:
    measure = measure_of(figure)
    interval = difference(samples.live, samples.candidate, is_rate=measure.is_rate, alpha=alpha)
    allowed = RATE_MARGIN if measure.is_rate else margin * abs(samples.live.value or 0)
    verdict: Verdict = "too_early"
    if interval:
        least_harm = interval.low
        most_harm = interval.high
        if measure.higher_is_better:
            least_harm = -interval.high
            most_harm = -interval.low
        if least_harm > 0:
            verdict = "harm"
        elif most_harm <= allowed:
            verdict = "no_harm"
    return Guard(
        figure=figure,
        live=samples.live.value,
        candidate=samples.candidate.value,
        low=interval.low if interval else None,
        high=interval.high if interval else None,
        margin=allowed,
        verdict=verdict,
    )
