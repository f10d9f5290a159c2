"""Fits the line `counted = slope × predicted + offset` to calls, in a way that outliers do not disturb.

If some calls follow another line, as they do after a change of tokenizer or framing, that line is fitted too.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from lanescope_collector.analysis.trends.episodes import Episode, RateThresholds, find_episode

Values = NDArray[np.float64]
Mask = NDArray[np.bool_]

MAX_LINES = 4
MAX_RUNS = 6
# Framing grows a little with the number of messages, so a slope just above 1 is not a wrong counter.
MAX_SLOPE = 1.035
MIN_SLOPE = 0.93
MAX_OFFSET = 24
# Fewer calls than this on another line are outliers, and not a change.
MIN_RUN_CALLS = 10
_DENSE_RUN_RATES = RateThresholds(usual=0.2, faulty=0.8)
# The initial guess tries this many lines, each against at most this many calls.
_TRIAL_LINES = 200
_TRIAL_CALLS = 500
_REFINEMENTS = 4
_MIN_CALLS_TO_DROP_OUTLIERS = 8
# The lower quartile and the median of |x|, for a standard normal x.
_QUARTILE_SIGMAS = 0.3186
_MEDIAN_SIGMAS = 0.6745


class FittedLine(Struct, frozen=True):
    """A line with the standard errors of its slope and offset. `members` marks the calls that follow it."""

    slope: float
    offset: float
    slope_error: float
    offset_error: float
    members: Mask

    @property
    def verdict(self) -> str:
        """Return `counter_drift`, `framing_offset` or `ok`. A fault must exceed three standard errors."""
        slope_is_acceptable = MIN_SLOPE <= self.slope <= MAX_SLOPE
        if not slope_is_acceptable and abs(self.slope - 1) > 3 * self.slope_error:
            return "counter_drift"
        if self.offset > max(MAX_OFFSET, 3 * self.offset_error):
            return "framing_offset"
        return "ok"


class _Regression(Struct, frozen=True, kw_only=True):
    """The result of one least-squares fit."""

    slope: float
    offset: float
    slope_error: float
    offset_error: float


def fit_lines(predicted: Values, counted: Values) -> list[FittedLine]:
    """Fit one line to calls in time order, and further lines while too many calls are left over to be noise."""
    all_calls = np.ones(len(predicted), dtype=bool)
    main = _fit(predicted, counted, among=all_calls)
    lines = [main]
    unexplained = ~main.members
    is_above_main = counted > main.slope * predicted + main.offset
    while len(lines) < MAX_LINES:
        above = unexplained & is_above_main
        below = unexplained & ~is_above_main
        larger_side = above if above.sum() >= below.sum() else below
        smaller_side = unexplained & ~larger_side
        # Noise with long tails falls on both sides of the line, and at any time. So another line needs
        # calls that are mostly on one side, or that are close together in time.
        mostly_one_side = larger_side.sum() >= max(5, 2.5 * smaller_side.sum())
        if len(lines) == 1 and mostly_one_side:
            episode = find_episode(larger_side.tolist(), all_calls.tolist())
        else:
            episode = _dense_run(larger_side)
        if episode is None:
            break
        line = _fit(predicted, counted, among=larger_side)
        lines.append(line)
        unexplained &= ~line.members
    return lines


def runs_of(line: FittedLine) -> list[Episode]:
    """Return the runs in which most calls follow the line, in time order.

    If such runs hold under 80% of the line's calls, return a single run over the time in which those calls occur.
    """
    remaining = line.members.copy()
    runs: list[Episode] = []
    while len(runs) < MAX_RUNS:
        run = _dense_run(remaining)
        if run is None:
            break
        runs.append(run)
        remaining[run.first : run.last + 1] = False
    if sum(run.hits for run in runs) >= 0.8 * line.members.sum():
        return sorted(runs, key=lambda run: run.first)

    if sparse_run := find_episode(line.members.tolist(), [1] * len(line.members)):
        return [sparse_run]
    indexes = np.flatnonzero(line.members)
    first = int(indexes[0])
    last = int(indexes[-1])
    return [Episode(first=first, last=last, hits=len(indexes), total=last - first + 1)]


def _dense_run(members: Mask) -> Episode | None:
    """Return the clearest run in which most calls are members, if it is long enough."""
    run = find_episode(members.tolist(), [1] * len(members), _DENSE_RUN_RATES)
    return run if run and run.hits >= MIN_RUN_CALLS else None


def change_point(members: Mask) -> int | None:
    """Return the index at which calls last switched to or from a line, or None if there was no sudden switch."""
    split = _clearest_change(members)
    while split is not None:
        rest = members[split:]
        next_split = _clearest_change(rest)
        if next_split is None or min(next_split, len(rest) - next_split) < MIN_RUN_CALLS:
            break
        split += next_split
    return split


def _clearest_change(members: Mask) -> int | None:
    """Return the index at which the share of members changes most, if that change is significant."""
    flags = members.astype(float)
    drift = np.cumsum(flags - flags.mean())
    split = int(np.argmax(np.abs(drift))) + 1
    if split >= len(flags):
        return None
    low_share, high_share = sorted((flags[:split].mean(), flags[split:].mean()))
    standard_error = np.sqrt(flags.var() * (1 / split + 1 / (len(flags) - split)))
    is_significant = high_share - low_share > 5 * standard_error
    # After a real switch, one side has almost no members, or almost nothing else.
    one_side_is_pure = low_share < 0.2 * high_share or 1 - high_share < 0.2 * (1 - low_share)
    return split if is_significant and one_side_is_pure else None


def _fit(predicted: Values, counted: Values, *, among: Mask) -> FittedLine:
    """Fit one line to the calls marked in `among`: guess it, and then refit it to the calls that are near it."""
    x = predicted[among]
    y = counted[among]
    # Counting error is partly fixed and partly proportional to the size. A square root lies between the two.
    scale = np.sqrt(np.maximum(x, 1) / max(1.0, float(np.median(x))))
    slope, offset = _initial_guess(x, y, scale)
    residual = np.abs(y - slope * x - offset) / scale
    sigma = float(np.quantile(residual, 0.25)) / _QUARTILE_SIGMAS
    near = np.ones(len(x), dtype=bool)
    # The limits on the residual allow a few tokens more, because sigma is 0 when the counts are exact.
    for _ in range(_REFINEMENTS):
        if len(x) >= _MIN_CALLS_TO_DROP_OUTLIERS:
            near = residual <= 3 * sigma + 2
        line = _least_squares(x[near], y[near], scale[near])
        residual = np.abs(y - line.slope * x - line.offset) / scale
        sigma = float(np.median(residual[near])) / _MEDIAN_SIGMAS
    members = np.zeros(len(predicted), dtype=bool)
    members[among] = residual <= 4 * sigma + 4
    return FittedLine(
        slope=line.slope,
        offset=line.offset,
        slope_error=line.slope_error,
        offset_error=line.offset_error,
        members=members,
    )


def _initial_guess(x: Values, y: Values, scale: Values) -> tuple[float, float]:
    """Try lines through random pairs of calls. Return the slope and offset that fit a quarter of the calls best."""
    random = np.random.default_rng(0)
    first, second = random.integers(len(x), size=(2, _TRIAL_LINES))
    run = x[first] - x[second]
    rise = y[first] - y[second]
    # Two calls of nearly the same size say nothing about the slope, so their line keeps a slope of 1.
    far_apart = np.abs(run) > 0.1 * np.median(x)
    slopes = np.ones(_TRIAL_LINES)
    slopes[far_apart] = rise[far_apart] / run[far_apart]
    offsets = y[first] - slopes * x[first]

    sample = random.permutation(len(x))[:_TRIAL_CALLS]
    # This has a row for each line, and a column for each sampled call.
    residuals = np.abs(y[sample] - np.outer(slopes, x[sample]) - offsets[:, None]) / scale[sample]
    best = np.argmin(np.quantile(residuals, 0.25, axis=1))
    return float(slopes[best]), float(offsets[best])


def _least_squares(x: Values, y: Values, scale: Values) -> _Regression:
    """Fit a line by weighted least squares. Its slope is exactly 1 unless the calls clearly show another."""
    weights = 1 / scale**2
    mean_x = np.average(x, weights=weights)
    mean_y = np.average(y, weights=weights)
    spread = float(np.sum(weights * (x - mean_x) ** 2))
    sizes_vary = np.ptp(x) > 0.1 * mean_x
    if sizes_vary:
        slope = float(np.sum(weights * (x - mean_x) * (y - mean_y)) / spread)
        offset = float(mean_y - slope * mean_x)
        variance = float(np.sum(weights * (y - slope * x - offset) ** 2)) / max(1, len(x) - 2)
        slope_error = (variance / spread) ** 0.5
        if abs(slope - 1) > max(3 * slope_error, 1e-9):
            offset_error = float(np.sqrt(variance / weights.sum() + (slope_error * mean_x) ** 2))
            return _Regression(slope=slope, offset=offset, slope_error=slope_error, offset_error=offset_error)

    offset = float(mean_y - mean_x)
    variance = float(np.sum(weights * (y - x - offset) ** 2)) / max(1, len(x) - 1)
    offset_error = float(np.sqrt(variance / weights.sum()))
    return _Regression(slope=1.0, offset=offset, slope_error=0.0, offset_error=offset_error)
