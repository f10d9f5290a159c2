"""What a call may cost before it is made, and what it did cost, in the unit of a limit."""

from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cached_property

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.models.cost import Counts, Rates, cost
from lanescope.models.prices import Price, all_rates, find_price
from lanescope.models.quotes import quote
from lanescope.providers.usage import Usage
from lanescope.spend.amounts import Unit, to_units

ReadPrices = Callable[[], Mapping[str, Price]]
_ONE_HOUR_SECONDS = 3600


class CallSize(Struct, frozen=True, kw_only=True):
    """What is known of a call's size before it is made."""

    input_tokens: int  # As predicted.
    max_input_tokens: int
    max_output_tokens: int
    has_output_cap: bool  # If false, `max_output_tokens` is only the most that the model can write.
    cache_seconds: int | None = None  # The longest cache lifetime that it asks for.
    tier: str | None = None  # The service tier that it asks for.
    reports_usage: bool = True


class Pricing:
    """Prices one call as the store's views do: by the user's own prices first, and otherwise at list price."""

    def __init__(self, provider: str, model: str, read_prices: ReadPrices) -> None:
        self.provider = provider
        self.model = model
        self._read_prices = read_prices

    @cached_property
    def _own_prices(self) -> Mapping[str, Price]:
        return self._read_prices()

    def worst_case(self, size: CallSize, unit: Unit, *, input_tokens: int, output_tokens: int) -> int:
        """Return the most that these tokens can be charged, with the cache lifetime and the tier of `size`."""
        if unit == "tokens":
            return input_tokens + output_tokens
        rates = self._rates(input_tokens, size.cache_seconds)
        # Writing to the cache can cost more than plain input.
        written_1h = input_tokens if size.cache_seconds == _ONE_HOUR_SECONDS else 0
        uncached = Counts(input=input_tokens, output=output_tokens)
        all_written = Counts(
            input=input_tokens, output=output_tokens, written=input_tokens, written_1h=written_1h
        )
        dollars = max(cost(uncached, rates), cost(all_written, rates))
        # A provider may serve a call on the standard tier when a cheaper one was asked for.
        if size.tier:
            dollars *= max(1, quote(self.provider, self.model, input_tokens, tier=size.tier).factor or 1)
        return to_units(dollars, "nanousd")

    def used(self, size: CallSize, usage: Usage, unit: Unit) -> int:
        """Return what the usage is charged, with any extra work that the provider billed on top."""
        billed = (usage, *usage.passes)
        if unit == "tokens":
            return sum((part.input_tokens or 0) + (part.output_tokens or 0) for part in billed)
        dollars = sum(self._cost(part, size.cache_seconds) for part in billed)
        return to_units(dollars, "nanousd")

    def _cost(self, usage: Usage, cache_seconds: int | None) -> Decimal:
        counts = Counts(
            input=usage.input_tokens or 0,
            output=usage.output_tokens or 0,
            read=usage.cache_read_tokens or 0,
            written=usage.cache_write_tokens or 0,
            written_1h=usage.cache_write_1h_tokens or 0,
            searches=usage.web_searches or 0,
        )
        # Extra work by the provider, such as a compaction, can run on a model of its own.
        model = usage.model if usage.server_pass and usage.model else self.model
        quoted = quote(
            self.provider,
            model,
            counts.input,
            answered=usage.model,
            tier=usage.service_tier,
            cache_seconds=cache_seconds,
        )
        rates = quoted.rates
        own_price = self._own_prices.get(usage.model or "") or self._own_prices.get(quoted.model)
        if own_price:
            factor = Decimal(1) if quoted.factor is None else quoted.factor
            rates = all_rates(own_price, factor)
        if rates is None:
            # The call has already been made, so it is charged at the price that was used for its hold.
            rates = self._rates(counts.input, cache_seconds)
        return Decimal(cost(counts, rates)) + quoted.surcharges.dollars(usage)

    def _rates(self, input_tokens: int, cache_seconds: int | None) -> Rates:
        """Return the rates of the model that was asked for, or raise if it has no known price."""
        price = self._own_prices.get(self.model)
        if price is None:
            price = find_price(self.provider, self.model, input_tokens, cache_seconds=cache_seconds)
        if price:
            return all_rates(price)
        raise LanescopeError(
            "unknown_price",
            f"model {self.model!r} has no known price, so a dollar limit cannot be enforced for it. "
            "Give it a price in the store's models.toml, which Ledger.open(prices=PATH) reads too, or limit tokens.",
        )
