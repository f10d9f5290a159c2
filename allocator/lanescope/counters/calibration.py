"""Turns the calibrated counter's total into the provider's count, and learns from each call that is recorded."""

from collections import OrderedDict

from msgspec import Struct

from lanescope import forks
from lanescope.models.rules import counting_of

MAX_MODELS = 256
MARGIN = 1.04  # A conversation's first call errs high.
RATIOS = (0.4, 2.5)


class Load(Struct, frozen=True):
    """A request, as the counter sizes it."""

    model: str | None
    tokens: int
    schema_tokens: int  # The part of them that is tools.


class Billed(Struct, frozen=True):
    load: Load
    input_tokens: int


class Line(Struct, frozen=True):
    ratio: float
    offset: float

    def predict(self, tokens: int) -> int:
        return max(0, round(self.ratio * tokens + self.offset))

    def most_tokens(self, input_tokens: int) -> int:
        return int((input_tokens - self.offset) / self.ratio)


class _Belief:
    """A Kalman filter on one model's ratio and offset, which both drift a little."""

    def __init__(self, model: str | None) -> None:
        self.ratio, self.offset, self.learned = counting_of(model).ratio, 0.0, False
        self._spread = [0.15**2, 0.0, 3000.0**2]  # The ratio's variance, their covariance, and the offset's.

    def observe(self, tokens: float, counted: float, *, whole: bool) -> None:
        """Of a `whole` request, or else of what one call added to the last."""
        ratio, both, offset = self._spread[0] + 0.005**2, self._spread[1], self._spread[2] + 10.0**2
        gains = (ratio * tokens + both * whole, both * tokens + offset * whole)
        variance = gains[0] * tokens + gains[1] * whole + (0.1 * tokens + 30) ** 2
        surprise = (counted - self.ratio * tokens - self.offset * whole) / variance
        self.ratio = min(max(self.ratio + gains[0] * surprise, RATIOS[0]), RATIOS[1])
        self.offset += gains[1] * surprise
        self._spread = [
            ratio - gains[0] ** 2 / variance,
            both - gains[0] * gains[1] / variance,
            offset - gains[1] ** 2 / variance,
        ]
        self.learned = True


class Calibration:
    def __init__(self) -> None:
        self._beliefs: OrderedDict[str | None, _Belief] = OrderedDict()
        self._lock = forks.Lock()

    def line(self, model: str | None, schema_tokens: int, last: Billed | None) -> Line:
        """Through the conversation's `last` call, if that went to this model."""
        belief = self._beliefs.get(model) or _Belief(model)
        fixed = _fixed(model, schema_tokens)
        if last and last.load.model == model:
            rest = (
                last.input_tokens - belief.ratio * last.load.tokens - _fixed(model, last.load.schema_tokens)
            )
            return Line(belief.ratio, fixed + rest)
        margin = MARGIN if belief.learned else 1
        return Line(margin * belief.ratio, margin * fixed + belief.offset + (margin - 1) * abs(belief.offset))

    def learn(self, now: Billed, last: Billed | None) -> None:
        load = now.load
        with self._lock:
            belief = self._beliefs.setdefault(load.model, _Belief(load.model))
            if len(self._beliefs) > MAX_MODELS:
                self._beliefs.popitem(last=False)
            if last is None or last.load.model != load.model:
                belief.observe(
                    load.tokens, now.input_tokens - _fixed(load.model, load.schema_tokens), whole=True
                )
                return
            added, counted = load.tokens - last.load.tokens, now.input_tokens - last.input_tokens
            if 0 < added / 3 < counted < 3 * added:  # Otherwise the provider has changed the prompt itself.
                belief.observe(added, counted, whole=False)


def _fixed(model: str | None, schema_tokens: int) -> float:
    rule = counting_of(model)
    return rule.offset + (rule.tool_prompt + (rule.schema_ratio - 1) * schema_tokens if schema_tokens else 0)
