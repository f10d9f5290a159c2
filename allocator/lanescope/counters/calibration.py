"""Turns the calibrated counter's total into the provider's count, and learns from each call that is recorded."""

from collections import OrderedDict

from msgspec import Struct
from msgspec.structs import replace

from lanescope.host import forks
from lanescope.models.rules import counting_of

MARGIN = 1.04  # A conversation's first call errs high.
MIN_RATIO = 0.4
MAX_RATIO = 2.5
# However oddly one conversation is counted, it can raise the prediction for a new one only this far.
MAX_SHARED_FACTOR = 1.3
MAX_SHARED_OFFSET = 4000
MAX_SHARED_CALIBRATIONS = 4096
# If a prompt's growth by our count and by the provider's differ by this factor, the provider changed the prompt.
MAX_GROWTH_FACTOR = 3
# Standard deviations of the Kalman filter: the drift between two calls, and the noise in one count.
RATIO_DRIFT = 0.005
OFFSET_DRIFT = 10.0
NOISE_PER_TOKEN = 0.1
NOISE_PER_COUNT = 30


class PromptSize(Struct, frozen=True):
    """The size of a request by our own counter."""

    model: str | None
    tokens: int
    schema_tokens: int  # The part of them that is tools.
    unmeasured: int  # How many of its parts have a size that only the provider knows.


class ProviderCount(Struct, frozen=True):
    """The provider's count of one request, beside our own."""

    size: PromptSize
    input_tokens: int


class Prediction(Struct, frozen=True):
    """A straight line from our count to the provider's: `ratio * tokens + offset`."""

    ratio: float
    offset: float

    def predict(self, tokens: int) -> int:
        return max(0, round(self.ratio * tokens + self.offset))

    def most_tokens(self, input_tokens: int) -> int:
        """Return the largest count of ours that the provider would count as at max_ratio `input_tokens`."""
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
        """Return the calibration that a model starts with, before any call is seen."""
        return cls(model, counting_of(model).ratio)

    def prediction(self, schema_tokens: int, last: ProviderCount | None) -> Prediction:
        """Return the line for the next request. It passes through the conversation's `last` count, if there is one."""
        overhead = _provider_overhead(self.model, schema_tokens)
        if last:
            last_overhead = _provider_overhead(self.model, last.size.schema_tokens)
            explained = self.ratio * last.size.tokens + last_overhead
            return Prediction(ratio=self.ratio, offset=overhead + last.input_tokens - explained)
        margin = MARGIN if self.learned else 1
        offset = min(max(self.offset, -MAX_SHARED_OFFSET), MAX_SHARED_OFFSET)
        return Prediction(
            ratio=margin * self.ratio, offset=margin * overhead + offset + (margin - 1) * abs(offset)
        )

    def updated(self, count: ProviderCount, last: ProviderCount | None) -> "Calibration":
        """Return the calibration after one more count. A count that includes content of unknown size is ignored."""
        size = count.size
        if last is None:
            if size.unmeasured:
                return self
            content_tokens = count.input_tokens - _provider_overhead(self.model, size.schema_tokens)
            return self._observe(size.tokens, content_tokens, whole=True)
        our_growth = size.tokens - last.size.tokens
        provider_growth = count.input_tokens - last.input_tokens
        is_plausible = 0 < our_growth / MAX_GROWTH_FACTOR < provider_growth < MAX_GROWTH_FACTOR * our_growth
        if is_plausible and size.unmeasured == last.size.unmeasured:
            return self._observe(our_growth, provider_growth, whole=False)
        return self

    def _observe(self, tokens: float, counted: float, *, whole: bool) -> "Calibration":
        """Run one Kalman update, in which the provider counted our `tokens` as `counted`.

        Both describe a `whole` request, or else the growth since the last call, in which the offset cancels out.
        """
        offset_weight = 1 if whole else 0
        ratio_variance = self.ratio_variance + RATIO_DRIFT**2
        offset_variance = self.offset_variance + OFFSET_DRIFT**2
        ratio_gain = ratio_variance * tokens + self.covariance * offset_weight
        offset_gain = self.covariance * tokens + offset_variance * offset_weight
        noise = NOISE_PER_TOKEN * tokens + NOISE_PER_COUNT
        variance = ratio_gain * tokens + offset_gain * offset_weight + noise**2
        scaled_residual = (counted - self.ratio * tokens - self.offset * offset_weight) / variance
        return Calibration(
            model=self.model,
            ratio=min(max(self.ratio + ratio_gain * scaled_residual, MIN_RATIO), MAX_RATIO),
            offset=self.offset + offset_gain * scaled_residual,
            learned=True,
            ratio_variance=ratio_variance - ratio_gain**2 / variance,
            covariance=self.covariance - ratio_gain * offset_gain / variance,
            offset_variance=offset_variance - offset_gain**2 / variance,
        )


class SharedCalibrations:
    """Holds the calibration with which a tenant's new conversations with a model start.

    No ratio here exceeds the model's prior by more than MAX_SHARED_FACTOR.
    """

    def __init__(self) -> None:
        self._calibrations: OrderedDict[tuple[str | None, str | None], Calibration] = OrderedDict()
        self._lock = forks.Lock()

    def get(self, tenant: str | None, model: str | None) -> Calibration:
        return self._calibrations.get((tenant, model)) or Calibration.prior(model)

    def learn(self, tenant: str | None, count: ProviderCount, last: ProviderCount | None) -> None:
        if count.size.unmeasured:
            return
        model = count.size.model
        with self._lock:
            calibration = self.get(tenant, model).updated(count, last)
            max_ratio = MAX_SHARED_FACTOR * counting_of(model).ratio
            self._calibrations[tenant, model] = replace(calibration, ratio=min(calibration.ratio, max_ratio))
            self._calibrations.move_to_end((tenant, model))
            if len(self._calibrations) > MAX_SHARED_CALIBRATIONS:
                self._calibrations.popitem(last=False)


def _provider_overhead(model: str | None, schema_tokens: int) -> float:
    """Return the tokens that the provider adds to a request, including those that it adds for tools."""
    rule = counting_of(model)
    if not schema_tokens:
        return rule.offset
    tool_overhead = rule.tool_prompt + (rule.schema_ratio - 1) * schema_tokens
    return rule.offset + tool_overhead
