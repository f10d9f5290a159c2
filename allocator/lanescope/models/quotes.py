"""Finds the list price that one call pays: that of the model that answered, on its tier, at its size and time."""

from datetime import datetime
from decimal import Decimal

from msgspec import Struct

from lanescope.models.cost import Rates
from lanescope.models.prices import ListPrice, all_rates, find_listing, find_price
from lanescope.models.rules import tier_factor


class Quote(Struct, frozen=True):
    """The list price of one call."""

    # The name under which to look for a user's own price. It is the model asked for, unless another answered.
    model: str
    rates: Rates | None  # None if no list price applies.
    factor: Decimal | None  # The tier's multiplier, already in `rates`. None for a tier that is not known.
    guessed: bool  # The price is another provider's, for the same open model.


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
    """Return the quote for a call that asked for `model`, and whose response named `answered`.

    `local` says that the server was on the caller's own machine or network, where a guessed price does not apply.
    """
    asked_listing = find_listing(provider, model)
    priced_model = answered or model
    listing = find_listing(provider, priced_model)
    name = model
    if asked_listing and answered:
        if _is_same_model(model, asked_listing, answered, listing):
            priced_model = model
            listing = asked_listing
        elif listing and listing.model.id != asked_listing.model.id:
            name = answered

    factor = tier_factor(provider, priced_model, tier)
    price = find_price(provider, priced_model, input_tokens, at, cache_seconds)
    if listing is None or price is None or factor is None or (local and listing.guessed):
        return Quote(name, rates=None, factor=factor, guessed=False)
    return Quote(name, rates=all_rates(price, factor), factor=factor, guessed=listing.guessed)


def _is_same_model(
    asked: str, asked_listing: ListPrice, answered: str, answered_listing: ListPrice | None
) -> bool:
    """Return whether the response only gives another name for the model that was asked for."""
    if answered_listing is None:
        # The name may be that of a dated snapshot, which the price table lacks.
        return answered.startswith(asked)
    # The name may be the maker's own, for a model that a reseller was asked for.
    return answered in asked and answered_listing.provider.id != asked_listing.provider.id
