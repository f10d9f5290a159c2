"""Chooses the conversations of a rollout that can be compared, and sums their figures by arm.

Whether a conversation counts depends on when it began, and never on how it went. To count only those that have ended
would hide the harm that matters most, since an agent that has lost its way goes on for longest.
"""

from collections.abc import Iterator
from datetime import UTC, datetime

import pandas as pd

from lanescope_collector.analysis.queries import Scope, render
from lanescope_collector.analysis.rollouts.guards import ArmSamples
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.intervals import Sample
from lanescope_collector.analysis.trends.measures import SCORE_PREFIX
from lanescope_collector.store.reader import Reader

NS_PER_SECOND = 10**9
# "Nearly all" conversations is this share of them.
NEARLY_ALL = 0.95
# A conversation has ended once it has been quiet for this many times the longest pause of nearly all.
QUIET_FACTOR = 2
MIN_QUIET_NS = NS_PER_SECOND
# Each guard's numerator and denominator. `one` makes it a mean over the conversations.
_COLUMNS = {
    "failure_rate": ("failures", "requests"),
    "provider_error_rate": ("errors", "calls"),
    "truncated_rate": ("truncated", "calls"),
    "calls_per_conversation": ("calls", "one"),
    "cost_per_conversation_usd": ("cost_usd", "one"),
}


def read_units(reader: Reader, scope: Scope, rollout_id: str) -> pd.DataFrame:
    """Return the conversations that could have had either arm, oldest first, each with the arm that it began in."""
    units: pd.DataFrame = reader.table(render("rollout_units", scope, rollout_id=rollout_id)).to_pandas()
    units["one"] = 1
    if units["cost_usd"].notna().any():
        # A conversation that failed before its first call cost nothing.
        units.loc[units["calls"] == 0, "cost_usd"] = 0
    if Traffic(reader).holds("score"):
        scores = reader.table(render("rollout_scores", scope, rollout_id=rollout_id)).to_pandas()
        by_unit = scores.pivot(index=["service", "unit"], columns="name", values="score").add_prefix(
            SCORE_PREFIX
        )
        units = units.join(by_unit, on=["service", "unit"])
    return units


def old_enough(units: pd.DataFrame, now: datetime | None = None) -> pd.DataFrame:
    """Return the conversations that began before any that is open, or long enough ago for nearly all to have ended."""
    if units.empty:
        return units
    now_ns = (now or datetime.now(UTC)).timestamp() * NS_PER_SECOND
    # The slower arm sets both waits, for the conversations of both.
    usual_pause_ns = units["longest_pause_ns"].groupby(units["arm"]).quantile(NEARLY_ALL).max()
    usual_length_ns = (units["last_ns"] - units["first_ns"]).groupby(units["arm"]).quantile(NEARLY_ALL).max()
    quiet_ns = max(MIN_QUIET_NS, QUIET_FACTOR * usual_pause_ns)
    is_open = (units["last_ns"] > now_ns - quiet_ns) & ~units["stands_alone"]
    if not is_open.any():
        return units
    cutoff_ns = max(units.loc[is_open, "first_ns"].min(), now_ns - quiet_ns - usual_length_ns)
    return units[units["first_ns"].lt(cutoff_ns)]


def samples_of(units: pd.DataFrame) -> dict[str, ArmSamples]:
    """Return each figure's sums in both arms."""
    live = units[units["arm"] == "live"]
    candidate = units[units["arm"] == "candidate"]
    found = {}
    for figure, numerator, denominator in _figures(units):
        samples = ArmSamples(
            _sample(live, numerator, denominator), _sample(candidate, numerator, denominator)
        )
        if samples.live.n or samples.candidate.n:
            found[figure] = samples
    return found


def _figures(units: pd.DataFrame) -> Iterator[tuple[str, str, str]]:
    for figure, (numerator, denominator) in _COLUMNS.items():
        yield figure, numerator, denominator
    for column in units.columns:
        if column.startswith(SCORE_PREFIX):
            yield column, column, "one"


def _sample(units: pd.DataFrame, numerator: str, denominator: str) -> Sample:
    a = units[numerator].to_numpy(float)
    b = units[denominator].to_numpy(float)
    is_known = pd.notna(a) & (b > 0)
    a = a[is_known]
    b = b[is_known]
    return Sample(
        n=len(a), a=float(a.sum()), b=float(b.sum()), aa=float(a @ a), ab=float(a @ b), bb=float(b @ b)
    )
