"""Which list price one call pays: that of the model that answered, on its tier, at its size and time."""

from datetime import datetime
from decimal import Decimal

from msgspec import Struct

from lanescope.models.cost import Rates
from lanescope.models.prices import ListPrice, all_rates, find_listing, find_price
from lanescope.models.rules import tier_factor


class Quote(Struct, frozen=True):
    model: str  # A user's own price for this name applies. It is the one asked for, unless another answered.
    rates: Rates | None
    factor: Decimal | None  # The tier's, already in `rates`. None for a tier that is not known.
    guessed: bool


def quote(
    provider: str | None,
    model: str,
    input_tokens: int,
    *,
    answered: str | None = None,
    tier: str | None = None,
    at: datetime | None = None,
    cache_seconds: int | None = None,
    local: bool = False,
) -> Quote:
    """`local` says that the server was on the caller's own machine or network."""
    asked = find_listing(provider, model)
    given = find_listing(provider, answered or model)
    if asked and answered and _same_model(model, asked, answered, given):
        answered = None
        given = asked
    rerouted = asked and given and asked.model.id != given.model.id
    name = answered if rerouted and answered else model
    factor = tier_factor(provider, answered or model, tier)
    price = find_price(provider, answered or model, input_tokens, at, cache_seconds)
    if given is None or price is None or factor is None or (local and given.guessed):
        return Quote(name, None, factor, False)
    return Quote(name, all_rates(price, factor), factor, given.guessed)


def _same_model(model: str, asked: ListPrice, answered: str, given: ListPrice | None) -> bool:
    """A snapshot that the table lacks, or the maker's name for what a reseller was asked for."""
    if given is None:
        return answered.startswith(model)
    return answered in model and given.provider.id != asked.provider.id
