"""Finds the list price that one call pays: that of the model that answered, on its tier, at its size and time."""

from datetime import datetime
from decimal import Decimal

from msgspec import Struct

from lanescope.models.cost import Rates
from lanescope.models.prices import ListPrice, all_rates, find_listing, list_rates, text_price
from lanescope.models.surcharges import Surcharges


class Quote(Struct, frozen=True):
    """The list price of one call."""

    # The name under which to look for a user's own price. It is the model asked for, unless another answered.
    model: str
    rates: Rates | None  # None if no list price applies.
    factor: (
        Decimal | None
    )  # What the tier multiplies input by, already in `rates`. None if that is not known.
    guessed: bool = False  # The price is another provider's, for the same open model.
    surcharges: Surcharges = Surcharges()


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
    listing = find_listing(provider, answered or model)
    name = model
    if asked_listing and answered:
        if _is_same_model(model, asked_listing, answered, listing):
            listing = asked_listing
        elif listing and listing.model.id != asked_listing.model.id:
            name = answered

    unpriced = Quote(name, rates=None, factor=None if tier else Decimal(1))
    if listing is None or (local and listing.guessed):
        return unpriced
    listed = list_rates(listing, input_tokens, at, tier) or {}
    price = text_price(listing, listed, cache_seconds)
    if price is None:
        return unpriced
    rates = all_rates(price)
    factor = Decimal(1)
    if tier and price.input:
        standard = list_rates(listing, input_tokens, at) or {}
        factor = price.input / standard["input_mtok"]
    return Quote(name, rates, factor, guessed=listing.guessed, surcharges=Surcharges.of(listed, rates))


def _is_same_model(
    asked: str, asked_listing: ListPrice, answered: str, answered_listing: ListPrice | None
) -> bool:
    """Return whether the response only gives another name for the model that was asked for."""
    if answered_listing is None:
        # The name may be that of a dated snapshot, which the price table lacks.
        return answered.startswith(asked)
    # The name may be the maker's own, for a model that a reseller was asked for.
    return answered in asked and answered_listing.provider.id != asked_listing.provider.id
