"""A robust fit of the provider's count on the prediction. It finds more lines when some calls follow them."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from lanescope_collector.analysis.trends.episodes import Episode, find_episode

Values = NDArray[np.float64]
Mask = NDArray[np.bool_]
TRIALS = 200
MAX_LINES = 4
MAX_STRETCHES = 6
# Framing grows a little with the number of messages, so a slope just above 1 is not a wrong counter.
MAX_SLOPE = 1.035
MIN_SLOPE = 0.93
MAX_OFFSET = 24
MIN_RUN = 10  # Calls. Fewer on the other line are outliers, not a change back.
# The lower quartile and the median of |x|, for a standard normal x.
_QUARTILE_SIGMAS = 0.3186
_MEDIAN_SIGMAS = 0.6745


class FittedLine(Struct, frozen=True):
    slope: float
    offset: float
    slope_error: float
    offset_error: float
    members: Mask

    @property
    def verdict(self) -> str:
        """counter_drift, framing_offset or ok."""
        if not MIN_SLOPE <= self.slope <= MAX_SLOPE and abs(self.slope - 1) > 3 * self.slope_error:
            return "counter_drift"
        return "framing_offset" if self.offset > max(MAX_OFFSET, 3 * self.offset_error) else "ok"


def fit_lines(predicted: Values, counted: Values) -> list[FittedLine]:
    """One line, and more while the calls that miss them are too many to be noise. Takes calls in time order."""
    everything = np.ones(len(predicted), dtype=bool)
    lines = [main := _fit(predicted, counted, everything)]
    left = ~main.members
    over = counted > main.slope * predicted + main.offset
    while len(lines) < MAX_LINES:
        side, other = sorted((left & over, left & ~over), key=lambda mask: -mask.sum())
        # Noise with long tails misses on both sides, and at any time.
        lopsided = len(lines) == 1 and side.sum() >= max(5, 2.5 * other.sum())
        if not (find_episode(side.tolist(), everything.tolist()) if lopsided else _dense_run(side)):
            break
        lines.append(_fit(predicted, counted, side))
        left &= ~lines[-1].members
    return lines


def stretches(line: FittedLine) -> list[Episode]:
    """The runs of calls that follow a line, in time order. If it never has most calls, the one in which it has some."""
    members = line.members.copy()
    found = list[Episode]()
    while len(found) < MAX_STRETCHES and (run := _dense_run(members)):
        found.append(run)
        members[run.first : run.last + 1] = False
    if sum(run.hits for run in found) >= 0.8 * line.members.sum():
        return sorted(found, key=lambda run: run.first)
    places = np.flatnonzero(line.members)
    whole = Episode(int(places[0]), int(places[-1]), len(places), int(places[-1] - places[0]) + 1)
    return [find_episode(line.members.tolist(), [1] * len(members)) or whole]


def _dense_run(members: Mask) -> Episode | None:
    run = find_episode(members.tolist(), [1] * len(members), usual=0.2, faulty=0.8)
    return run if run and run.hits >= MIN_RUN else None


def change_point(second: Mask) -> int | None:
    """The index at which the calls last went over from one line to the other, if they did so at one moment."""
    split = _clearest_change(second)
    while split is not None:
        later = _clearest_change(second[split:])
        if later is None or min(later, len(second) - split - later) < MIN_RUN:
            break
        split += later
    return split


def _clearest_change(second: Mask) -> int | None:
    flags = second.astype(float)
    drift = np.cumsum(flags - flags.mean())
    split = int(np.argmax(np.abs(drift))) + 1
    if split >= len(flags):
        return None
    low, high = sorted((flags[:split].mean(), flags[split:].mean()))
    noise = np.sqrt(flags.var() * (1 / split + 1 / (len(flags) - split)))
    one_side_is_pure = low < 0.2 * high or 1 - high < 0.2 * (1 - low)
    return split if high - low > 5 * noise and one_side_is_pure else None


def _fit(predicted: Values, counted: Values, among: Mask) -> FittedLine:
    x = predicted[among]
    y = counted[among]
    # Counting error is partly fixed and partly proportional. A square root lies between the two.
    scale = np.sqrt(np.maximum(x, 1) / max(1.0, float(np.median(x))))
    slope, offset = _rough(x, y, scale)
    residual = np.abs(y - slope * x - offset) / scale
    sigma = float(np.quantile(residual, 0.25)) / _QUARTILE_SIGMAS
    for _ in range(4):
        near = residual <= 3 * sigma + 2 if len(x) >= 8 else np.ones(len(x), dtype=bool)
        slope, offset, slope_error, offset_error = _least_squares(x[near], y[near], scale[near])
        residual = np.abs(y - slope * x - offset) / scale
        sigma = float(np.median(residual[near])) / _MEDIAN_SIGMAS
    members = np.zeros(len(predicted), dtype=bool)
    members[among] = residual <= 4 * sigma + 4
    return FittedLine(slope, offset, slope_error, offset_error, members)


def _rough(x: Values, y: Values, scale: Values) -> tuple[float, float]:
    """Of lines through two calls, the one that its nearest quarter of calls lie closest to."""
    random = np.random.default_rng(0)
    a, b = random.integers(len(x), size=(2, TRIALS))
    apart = np.abs(x[a] - x[b]) > 0.1 * np.median(x)
    slopes = np.where(apart, (y[a] - y[b]) / np.where(apart, x[a] - x[b], 1), 1.0)
    offsets = y[a] - slopes * x[a]
    some = random.permutation(len(x))[:500]
    misses = np.abs(y[some] - np.outer(slopes, x[some]) - offsets[:, None]) / scale[some]
    best = np.argmin(np.quantile(misses, 0.25, axis=1))
    return float(slopes[best]), float(offsets[best])


def _least_squares(x: Values, y: Values, scale: Values) -> tuple[float, float, float, float]:
    weights = 1 / scale**2
    mean_x = np.average(x, weights=weights)
    mean_y = np.average(y, weights=weights)
    spread = float(np.sum(weights * (x - mean_x) ** 2))
    if np.ptp(x) > 0.1 * mean_x:
        slope = float(np.sum(weights * (x - mean_x) * (y - mean_y)) / spread)
        offset = float(mean_y - slope * mean_x)
        variance = float(np.sum(weights * (y - slope * x - offset) ** 2)) / max(1, len(x) - 2)
        slope_error = (variance / spread) ** 0.5
        if abs(slope - 1) > max(3 * slope_error, 1e-9):
            offset_error = float(np.sqrt(variance / weights.sum() + (slope_error * mean_x) ** 2))
            return slope, offset, slope_error, offset_error
    # The calls give no sign of a slope other than 1, or are too alike in size to show one.
    offset = float(mean_y - mean_x)
    variance = float(np.sum(weights * (y - x - offset) ** 2)) / max(1, len(x) - 1)
    return 1.0, offset, 0.0, float(np.sqrt(variance / weights.sum()))
