"""Looks up list prices in the data that genai-prices bundles."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct

from lanescope.models.cost import Counts, Rates, cost

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

SELF_HOSTED = re.compile(r"llama.?cpp|vllm|ollama|lm.?studio|sglang|^tgi$|^local|self.?hosted", re.IGNORECASE)
# Only their makers and resellers serve these, so the name alone gives the price.
_CLOSED_MODEL = re.compile(r"claude|gemini|grok|(^|/)(gpt-\d|chatgpt|o\d|codex)", re.IGNORECASE)
# A cache write that lasts twelve hours costs this multiple of the input price. genai-prices has no such rate.
TWELVE_HOUR_FACTOR = Decimal("2.5")
_TWELVE_HOUR_SECONDS = 12 * 3600
# Anthropic charges this much more to keep inference in the US. genai-prices has no such rate either.
_US_ONLY_FACTOR = Decimal("1.1")
_TIER_KEYS = ("service_tier", "speed", "processing")  # genai-prices files a tier under one of these.
_BEDROCK_REGION = re.compile(r"(us|eu|apac|au|jp|global)\.")
# Agents and resellers add these to a maker's name: a region and a maker, a window, a date, a version or a variant.
_DECORATION = re.compile(r"^([a-z-]+\.)+(?=[a-z])|\[\w+\]$|(-v\d+)?[@:].*$")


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

    *prefixes, _ = model.split("/")
    if any(SELF_HOSTED.search(name) for name in (provider or "", *prefixes[:1])):
        return None
    for provider_id, name in _spellings(provider, model):
        try:
            listed_provider, listed_model = get_snapshot().find_provider_model(name, None, provider_id, None)
        except LookupError:
            continue
        guessed = provider_id is None and not _CLOSED_MODEL.search(model)
        return ListPrice(listed_provider, listed_model, guessed=guessed)
    return None


def _spellings(provider: str | None, model: str) -> Iterator[tuple[str | None, str]]:
    """Yield the providers and names under which a model may be listed, from the most exact to the least."""
    yield provider, model
    name = model
    # Each gateway on the way puts a provider's name in front, as in `openrouter/anthropic/claude-opus-5`.
    while "/" in name:
        prefix, _, name = name.partition("/")
        yield prefix, name
    yield None, model
    if _BEDROCK_REGION.match(name):
        yield "aws", name
    if _CLOSED_MODEL.search(name):
        makers_name = _DECORATION.sub("", name.lower())
        yield None, makers_name
        if "claude" in makers_name:
            yield None, makers_name.replace(".", "-")


def list_rates(
    listing: ListPrice, input_tokens: int, at: datetime | None = None, tier: str | None = None
) -> dict[str, Decimal] | None:
    """Return each of a model's rates by its name in genai-prices, or None if the tier has no known price.

    `+` joins several tiers, as in `fast+us`.
    """
    at = at or datetime.now(UTC)
    rates = _rates_for_size(listing.model.get_prices(at), input_tokens)
    for name in tier.split("+") if tier else ():
        factors = _tier_factors(listing, name, input_tokens, at)
        if factors is None:
            return None
        rates = {key: rate * factors.get(key, 1) for key, rate in rates.items()}
    return rates


def _rates_for_size(prices: "ModelPrice", input_tokens: int) -> dict[str, Decimal]:
    rates = {}
    for name, value in vars(prices).items():
        if isinstance(value, Decimal):
            rates[name] = value
        elif hasattr(value, "tiers"):
            # This rate depends on the size of the prompt.
            reached = [step.price for step in value.tiers if input_tokens > step.start]
            rates[name] = reached[-1] if reached else value.base
    return rates


def _tier_factors(
    listing: ListPrice, tier: str, input_tokens: int, at: datetime
) -> dict[str, Decimal] | None:
    """Return what a tier multiplies each rate by, or None if the model is not listed with that tier."""
    model = listing.model
    if tier == "us":
        return {key: _US_ONLY_FACTOR for key in vars(model.get_prices(at)) if key.endswith("_mtok")}
    context = dict.fromkeys(_TIER_KEYS, tier)
    variants = [variant for variant in model.price_variants or () if variant.when.items() <= context.items()]
    if not variants:
        return None
    if not any(variant.constraint is None or variant.constraint.active(at) for variant in variants):
        # The table dates a tier from when it was checked. An earlier call had the same surcharge or discount.
        at = datetime.now(UTC)
    standard = _rates_for_size(model.get_prices(at), input_tokens)
    on_tier = _rates_for_size(model.get_prices(at, context), input_tokens)
    return {key: on_tier[key] / rate for key, rate in standard.items() if rate}


def text_price(listing: ListPrice, rates: dict[str, Decimal], cache_seconds: int | None) -> Price | None:
    """Return the price of text among a model's `rates`, for a prompt that asked for that cache lifetime."""
    input_rate = rates.get("input_mtok")
    output_rate = rates.get("output_mtok", rates.get("output_image_mtok", rates.get("output_audio_mtok")))
    if "embed" in listing.model.id:
        # An embedding has no output, and so no price for one.
        output_rate = Decimal(0)
    if input_rate is None or output_rate is None:
        return None
    write_rate = rates.get("cache_write_mtok")
    if write_rate and cache_seconds == _TWELVE_HOUR_SECONDS:
        write_rate = TWELVE_HOUR_FACTOR * input_rate
    return Price(
        input=input_rate,
        output=output_rate,
        cache_read=rates.get("cache_read_mtok"),
        cache_write=write_rate,
        cache_write_1h=rates.get("cache_write_1h_mtok"),
        web_search=rates.get("web_searches_kcount"),
    )


def find_price(
    provider: str | None,
    model: str,
    input_tokens: int,
    at: datetime | None = None,
    cache_seconds: int | None = None,
) -> Price | None:
    """Return the standard price at that time, for a prompt of that size that asked for that cache lifetime."""
    listing = find_listing(provider, model)
    if listing is None:
        return None
    return text_price(listing, list_rates(listing, input_tokens, at) or {}, cache_seconds)


def write_rates(rates: Rates, long_seconds: int) -> tuple[float, float]:
    """Return the prices of a cache write for a route's usual lifetime, and for its long one."""
    if long_seconds == _TWELVE_HOUR_SECONDS:
        long_rate = rates.input * float(TWELVE_HOUR_FACTOR)
        return long_rate / 2, long_rate
    return rates.cache_write, rates.cache_write_1h
