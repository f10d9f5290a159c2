"""Prices and window sizes from genai-prices' bundled data. Nothing is fetched, and unknown is None."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens.

    input: Uncached input.
    output: Output, reasoning included.
    cache_read: Input read from the cache. Left out, the input price.
    cache_write: Input written to the cache. Left out, the input price.
    """

    input: Decimal
    output: Decimal
    cache_read: Decimal | None = None
    cache_write: Decimal | None = None

    def __post_init__(self) -> None:
        for rate in (self.input, self.output, self.cache_read, self.cache_write):
            if rate is not None and not (isinstance(rate, Decimal) and rate.is_finite() and rate >= 0):
                raise ValueError("a price must be a decimal number from 0 up")

    def rates(self) -> tuple[Decimal, Decimal, Decimal, Decimal]:
        """Input, output, cache read and cache write."""
        read = self.input if self.cache_read is None else self.cache_read
        return self.input, self.output, read, self.input if self.cache_write is None else self.cache_write

    def cost(self, input_tokens: int, output_tokens: int, read: int = 0, written: int = 0) -> Decimal:
        counts = (max(0, input_tokens - read - written), output_tokens, read, written)
        return sum(
            (rate * count for rate, count in zip(self.rates(), counts, strict=True)), Decimal(0)
        ).scaleb(-6)


@lru_cache(maxsize=1024)
def find_model(provider: str | None, model: str) -> "tuple[Provider, ModelInfo] | None":
    from genai_prices.data_snapshot import get_snapshot

    prefix, _, bare = model.partition("/")
    attempts = [(provider, model), (None, model), *([(prefix, bare)] if bare else [])]
    if re.match(r"(us|eu|apac|global)\.", model):  # Only Bedrock names a model after a region.
        attempts.append(("aws", model))
    for provider_id, name in attempts:
        try:
            return get_snapshot().find_provider_model(name, None, provider_id, None)
        except LookupError:
            continue
    return None


def find_price(
    provider: str | None, model: str, input_tokens: int, at: datetime | None = None
) -> Price | None:
    """The price at that time, in the tier that a prompt of that size falls in."""
    if (found := find_model(provider, model)) is None:
        return None
    listed = found[1].get_prices(at or datetime.now(UTC))

    def rate(name: str) -> Any:
        value = getattr(listed, name, None)
        if value is None or isinstance(value, Decimal):
            return value
        return next((tier.price for tier in reversed(value.tiers) if input_tokens > tier.start), value.base)

    if rate("input_mtok") is None or rate("output_mtok") is None:
        return None
    return Price(rate("input_mtok"), rate("output_mtok"), rate("cache_read_mtok"), rate("cache_write_mtok"))
