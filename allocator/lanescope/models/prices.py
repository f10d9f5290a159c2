"""Looks up list prices in the data that genai-prices bundles."""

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
_CLOSED_MODEL = re.compile(r"claude|gemini|grok|(^|/)(gpt-\d|chatgpt|o\d|codex)", re.IGNORECASE)
# A cache write that lasts twelve hours costs this multiple of the input price. genai-prices has no such rate.
_TWELVE_HOUR_FACTOR = Decimal("2.5")
_TWELVE_HOUR_SECONDS = 12 * 3600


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
            if rate is None:
                continue
            if not isinstance(rate, Decimal) or not rate.is_finite() or rate < 0:
                raise ValueError("a price must be a decimal number from 0 up")

    def rates(self) -> tuple[Decimal, Decimal, Decimal, Decimal]:
        """Return the rates for input, output, cache reads and cache writes."""
        return all_rates(self)[:4]

    def cost(self, input_tokens: int, output_tokens: int, read: int = 0, written: int = 0) -> Decimal:
        """Return the dollars for a call. Its input includes the tokens `read` from the cache and `written` to it."""
        return Decimal(cost(Counts(input_tokens, output_tokens, read, written), all_rates(self)))


def all_rates(price: Price, factor: Decimal = Decimal(1)) -> Rates:
    """Return every rate, with defaults for those left out. `factor` is a service tier's, and applies to tokens."""
    cache_read = price.input if price.cache_read is None else price.cache_read
    cache_write = price.input if price.cache_write is None else price.cache_write
    cache_write_1h = 2 * price.input if price.cache_write_1h is None else price.cache_write_1h
    return Rates(
        input=price.input * factor,
        output=price.output * factor,
        cache_read=cache_read * factor,
        cache_write=cache_write * factor,
        cache_write_1h=cache_write_1h * factor,
        web_search=price.web_search or Decimal(0),
    )


class ListPrice(Struct, frozen=True):
    """A model's entry in genai-prices."""

    provider: "Provider"
    model: "ModelInfo"
    guessed: bool  # Anyone can serve this model, and the provider named does not list it.


@lru_cache(maxsize=1024)
def find_listing(provider: str | None, model: str) -> ListPrice | None:
    """Return the model's entry in genai-prices, or None if it has none or is self-hosted."""
    from genai_prices.data_snapshot import get_snapshot

    prefix, _, bare = model.partition("/")
    if SELF_HOSTED.search(provider or "") or (bare and SELF_HOSTED.search(prefix)):
        return None
    attempts = [(provider, model)]
    if bare:
        # A gateway names a model as `provider/model`.
        attempts.append((prefix, bare))
    attempts.append((None, model))
    if re.match(r"(us|eu|apac|global)\.", model):  # Only Bedrock names a model after a region.
        attempts.append(("aws", model))
    for provider_id, name in attempts:
        try:
            listed_provider, listed_model = get_snapshot().find_provider_model(name, None, provider_id, None)
        except LookupError:
            continue
        guessed = provider_id is None and not _CLOSED_MODEL.search(model)
        return ListPrice(listed_provider, listed_model, guessed=guessed)
    return None


def find_price(
    provider: str | None,
    model: str,
    input_tokens: int,
    at: datetime | None = None,
    cache_seconds: int | None = None,
) -> Price | None:
    """Return the price at that time, for a prompt of that size that asked for that cache lifetime."""
    listing = find_listing(provider, model)
    if listing is None:
        return None
    prices = listing.model.get_prices(at or datetime.now(UTC))

    def rate(name: str) -> Any:
        value = getattr(prices, name, None)
        if value is None or isinstance(value, Decimal):
            return value
        # This rate depends on the size of the prompt.
        for tier in reversed(value.tiers):
            if input_tokens > tier.start:
                return tier.price
        return value.base

    input_rate = rate("input_mtok")
    # An embedding has no output, and so no price for one.
    output_rate = Decimal(0) if "embed" in listing.model.id else rate("output_mtok")
    if input_rate is None or output_rate is None:
        return None
    write_rate = rate("cache_write_mtok")
    if write_rate and cache_seconds == _TWELVE_HOUR_SECONDS:
        write_rate = _TWELVE_HOUR_FACTOR * input_rate
    return Price(
        input=input_rate,
        output=output_rate,
        cache_read=rate("cache_read_mtok"),
        cache_write=write_rate,
        cache_write_1h=rate("cache_write_1h_mtok"),
        web_search=rate("web_searches_kcount"),
    )


def write_rates(rates: Rates, long_seconds: int) -> tuple[float, float]:
    """Return the prices of a cache write for a route's usual lifetime, and for its long one."""
    if long_seconds == _TWELVE_HOUR_SECONDS:
        long_rate = rates.input * float(_TWELVE_HOUR_FACTOR)
        return long_rate / 2, long_rate
    return rates.cache_write, rates.cache_write_1h
