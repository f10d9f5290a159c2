"""A robust fit of the provider's count on the prediction. It finds a second line when some calls follow one."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from lanescope_collector.analysis.episodes import find_episode

Values = NDArray[np.float64]
Mask = NDArray[np.bool_]
TRIALS = 200
# Framing grows a little with the number of messages, so a slope just above 1 is not a wrong counter.
MAX_SLOPE, MIN_SLOPE = 1.035, 0.93
MAX_OFFSET = 24
MIN_RUN = 10  # Calls. Fewer on the other line are outliers, not a change back.
# The lower quartile and the median of |x|, for a standard normal x.
_QUARTILE_SIGMAS, _MEDIAN_SIGMAS = 0.3186, 0.6745


class Line(Struct, frozen=True):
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


def fit_lines(predicted: Values, counted: Values) -> list[Line]:
    """One line, or two if the calls that miss the first are too many to be noise. Takes calls in time order."""
    everything = np.ones(len(predicted), dtype=bool)
    main = _fit(predicted, counted, everything)
    above = ~main.members & (counted > main.slope * predicted + main.offset)
    below = ~main.members & ~above
    side, other = (above, below) if above.sum() >= below.sum() else (below, above)
    # Noise with long tails misses on both sides.
    if side.sum() < max(5, 2.5 * other.sum()) or not find_episode(side.tolist(), everything.tolist()):
        return [main]
    return [main, _fit(predicted, counted, side)]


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


def _fit(predicted: Values, counted: Values, among: Mask) -> Line:
    x, y = predicted[among], counted[among]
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
    return Line(slope, offset, slope_error, offset_error, members)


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
    mean_x, mean_y = np.average(x, weights=weights), np.average(y, weights=weights)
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
