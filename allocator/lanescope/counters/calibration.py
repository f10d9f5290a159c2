"""Turns the calibrated counter's total into the provider's count, and learns from each call that is recorded."""

from collections import OrderedDict

from msgspec import Struct
from msgspec.structs import replace

from lanescope.host import forks
from lanescope.models.rules import counting_of

MARGIN = 1.04  # A conversation's first call errs high.
LEAST_RATIO = 0.4
MOST_RATIO = 2.5
# However oddly one conversation is counted, it can raise the prediction for a new one only this far.
MOST_SHARED_FACTOR = 1.3
MOST_SHARED_OFFSET = 4000
MAX_SHARED_BELIEFS = 4096


class PromptSize(Struct, frozen=True):
    """A request, as the counter sizes it."""

    model: str | None
    tokens: int
    schema_tokens: int  # The part of them that is tools.
    unmeasured: int  # How many of its parts have a size that only the provider knows.


class ProviderCount(Struct, frozen=True):
    load: PromptSize
    input_tokens: int


class Prediction(Struct, frozen=True):
    ratio: float
    offset: float

    def predict(self, tokens: int) -> int:
        return max(0, round(self.ratio * tokens + self.offset))

    def most_tokens(self, input_tokens: int) -> int:
        return int((input_tokens - self.offset) / self.ratio)


class Calibration(Struct, frozen=True):
    """A Kalman filter on one model's ratio and offset, which both drift a little."""

    model: str | None
    ratio: float
    offset: float = 0.0
    learned: bool = False
    ratio_variance: float = 0.15**2
    covariance: float = 0.0
    offset_variance: float = 3000.0**2

    @classmethod
    def prior(cls, model: str | None) -> "Calibration":
        return cls(model, counting_of(model).ratio)

    def line(self, schema_tokens: int, last: ProviderCount | None) -> Prediction:
        """Through the conversation's `last` count on this model, if it has one."""
        fixed = _fixed(self.model, schema_tokens)
        if last:
            explained = self.ratio * last.load.tokens + _fixed(self.model, last.load.schema_tokens)
            return Prediction(self.ratio, fixed + last.input_tokens - explained)
        margin = MARGIN if self.learned else 1
        offset = min(max(self.offset, -MOST_SHARED_OFFSET), MOST_SHARED_OFFSET)
        return Prediction(margin * self.ratio, margin * fixed + offset + (margin - 1) * abs(offset))

    def after(self, now: ProviderCount, last: ProviderCount | None) -> "Calibration":
        """Only content that was seen and measured teaches anything."""
        load = now.load
        if last is None:
            if load.unmeasured:
                return self
            counted = now.input_tokens - _fixed(self.model, load.schema_tokens)
            return self._observe(load.tokens, counted, whole=True)
        added = load.tokens - last.load.tokens
        counted = now.input_tokens - last.input_tokens
        # Outside these bounds, the provider has changed the prompt itself.
        if load.unmeasured == last.load.unmeasured and 0 < added / 3 < counted < 3 * added:
            return self._observe(added, counted, whole=False)
        return self

    def _observe(self, tokens: float, counted: float, *, whole: bool) -> "Calibration":
        """Of a `whole` request, or else of what one call added to the last, which the offset has no part in."""
        offsets = 1 if whole else 0
        ratio_variance = self.ratio_variance + 0.005**2
        offset_variance = self.offset_variance + 10.0**2
        ratio_gain = ratio_variance * tokens + self.covariance * offsets
        offset_gain = self.covariance * tokens + offset_variance * offsets
        variance = ratio_gain * tokens + offset_gain * offsets + (0.1 * tokens + 30) ** 2
        surprise = (counted - self.ratio * tokens - self.offset * offsets) / variance
        return Calibration(
            model=self.model,
            ratio=min(max(self.ratio + ratio_gain * surprise, LEAST_RATIO), MOST_RATIO),
            offset=self.offset + offset_gain * surprise,
            learned=True,
            ratio_variance=ratio_variance - ratio_gain**2 / variance,
            covariance=self.covariance - ratio_gain * offset_gain / variance,
            offset_variance=offset_variance - offset_gain**2 / variance,
        )


class SharedCalibrations:
    """Where a tenant's new conversations with a model start. No ratio here is far above the model's prior."""

    def __init__(self) -> None:
        self._beliefs: OrderedDict[tuple[str | None, str | None], Calibration] = OrderedDict()
        self._lock = forks.Lock()

    def of(self, tenant: str | None, model: str | None) -> Calibration:
        return self._beliefs.get((tenant, model)) or Calibration.prior(model)

    def learn(self, tenant: str | None, now: ProviderCount, last: ProviderCount | None) -> None:
        if now.load.unmeasured:
            return
        model = now.load.model
        with self._lock:
            belief = self.of(tenant, model).after(now, last)
            most = MOST_SHARED_FACTOR * counting_of(model).ratio
            self._beliefs[tenant, model] = replace(belief, ratio=min(belief.ratio, most))
            self._beliefs.move_to_end((tenant, model))
            if len(self._beliefs) > MAX_SHARED_BELIEFS:
                self._beliefs.popitem(last=False)


def _fixed(model: str | None, schema_tokens: int) -> float:
    rule = counting_of(model)
    return rule.offset + (rule.tool_prompt + (rule.schema_ratio - 1) * schema_tokens if schema_tokens else 0)
