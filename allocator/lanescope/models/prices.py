"""Prices, from genai-prices' bundled data and the tiers in models.toml."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from lanescope.models.cost import Counts, Rates, cost

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

SELF_HOSTED = re.compile(r"llama.?cpp|vllm|ollama|lm.?studio|sglang|^tgi$|^local|self.?hosted", re.IGNORECASE)
# Only their makers and resellers serve these, so the name alone gives the price.
_CLOSED = re.compile(r"claude|gemini|grok|(^|/)(gpt-\d|chatgpt|o\d|codex)", re.IGNORECASE)
_TWELVE_HOURS = Decimal("2.5")  # Of the input price. genai-prices has no such rate.


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens.

    input: Uncached input.
    output: Output, reasoning included.
    cache_read: Input read from the cache. Left out, the input price.
    cache_write: Input written to the cache. Left out, the input price.
    cache_write_1h: Input written to the cache for an hour. Left out, twice the input price.
    web_search: Dollars for a thousand of the provider's web searches. Left out, nothing.
    """

    input: Decimal
    output: Decimal
    cache_read: Decimal | None = None
    cache_write: Decimal | None = None
    cache_write_1h: Decimal | None = None
    web_search: Decimal | None = None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            rate = getattr(self, name)
            if rate is not None and not (isinstance(rate, Decimal) and rate.is_finite() and rate >= 0):
                raise ValueError("a price must be a decimal number from 0 up")

    def rates(self) -> tuple[Decimal, Decimal, Decimal, Decimal]:
        """Input, output, cache read and cache write."""
        return all_rates(self)[:4]

    def cost(self, input_tokens: int, output_tokens: int, read: int = 0, written: int = 0) -> Decimal:
        return Decimal(cost(Counts(input_tokens, output_tokens, read, written), all_rates(self)))


def all_rates(price: Price, factor: Decimal = Decimal(1)) -> Rates:
    """With what was left out filled in. `factor` is a service tier's, and applies to tokens."""
    tokens = (
        price.input,
        price.output,
        price.input if price.cache_read is None else price.cache_read,
        price.input if price.cache_write is None else price.cache_write,
        2 * price.input if price.cache_write_1h is None else price.cache_write_1h,
    )
    return Rates._make([*(rate * factor for rate in tokens), price.web_search or Decimal(0)])


class ListPrice(Struct, frozen=True):
    provider: "Provider"
    model: "ModelInfo"
    guessed: bool  # Anyone can serve this model, and the provider named does not list it.


@lru_cache(maxsize=1024)
def find_listing(provider: str | None, model: str) -> ListPrice | None:
    from genai_prices.data_snapshot import get_snapshot

    prefix, _, bare = model.partition("/")
    if SELF_HOSTED.search(provider or "") or (bare and SELF_HOSTED.search(prefix)):
        return None
    attempts = [(provider, model), *([(prefix, bare)] if bare else []), (None, model)]
    if re.match(r"(us|eu|apac|global)\.", model):  # Only Bedrock names a model after a region.
        attempts.append(("aws", model))
    for provider_id, name in attempts:
        try:
            found = get_snapshot().find_provider_model(name, None, provider_id, None)
        except LookupError:
            continue
        return ListPrice(*found, guessed=provider_id is None and not _CLOSED.search(model))
    return None


def find_price(
    provider: str | None,
    model: str,
    input_tokens: int,
    at: datetime | None = None,
    cache_seconds: int | None = None,
) -> Price | None:
    """The price at that time, for a prompt of that size that asked for that cache lifetime."""
    if (found := find_listing(provider, model)) is None:
        return None
    listed = found.model.get_prices(at or datetime.now(UTC))

    def rate(name: str) -> Any:
        value = getattr(listed, name, None)
        if value is None or isinstance(value, Decimal):
            return value
        return next((tier.price for tier in reversed(value.tiers) if input_tokens > tier.start), value.base)

    # An embedding has no output, and so no price for one.
    output = Decimal(0) if "embed" in found.model.id else rate("output_mtok")
    if rate("input_mtok") is None or output is None:
        return None
    write = rate("cache_write_mtok")
    return Price(
        rate("input_mtok"),
        output,
        rate("cache_read_mtok"),
        _TWELVE_HOURS * rate("input_mtok") if write and cache_seconds == 12 * 3600 else write,
        rate("cache_write_1h_mtok"),
        rate("web_searches_kcount"),
    )


def write_rates(rates: Rates, long_seconds: int) -> tuple[float, float]:
    """The prices of a write for a route's usual lifetime and for its long one."""
    if long_seconds == 12 * 3600:
        return rates.input * float(_TWELVE_HOURS) / 2, rates.input * float(_TWELVE_HOURS)
    return rates.cache_write, rates.cache_write_1h
