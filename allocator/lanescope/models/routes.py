"""Adapts a policy to the route, which is the provider and the model that are really called."""

from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from lanescope.models.cost import Rates
from lanescope.models.prices import SELF_HOSTED, all_rates, find_listing, find_price, write_rates
from lanescope.models.rules import Cache, Limits, Models
from lanescope.prompts.requests import lifetime
from lanescope.selection.policy import Policy


@lru_cache(maxsize=256)
def limits_of(provider: str | None, model: str | None) -> Limits:
    """Return the route's limits, as far as they are certain. Anyone can serve an open model, with any window."""
    if not model:
        return Limits()
    listing = find_listing(None, model)
    is_open_model = listing is not None and listing.guessed
    if is_open_model or SELF_HOSTED.search(provider or ""):
        return Limits()
    return Models().limits_of(provider, model)


@lru_cache(maxsize=256)
def cache_of(provider: str | None, model: str | None) -> Cache:
    """Return the route's built-in cache rules."""
    return Models().cache_of(provider, model)


def for_route(
    policy: Policy, provider: str | None, model: str | None, requested_output_cap: int | None
) -> Policy:
    """Return the policy with the model's limits and cache prices, and room for the application's own output cap."""
    changes = _tighter_limits(policy, provider, model) | _cache_prices(policy, model or policy.model)
    window = changes.get("context_window", policy.context_window)
    window_shrank = window < policy.context_window
    model_cap = changes.pop("output_cap", None)

    # Input keeps at least half of the window, unless the policy itself says otherwise.
    largest_cap = window // 2
    if not window_shrank:
        largest_cap = max(largest_cap, policy.output_cap)
    cap = min(requested_output_cap or model_cap or policy.output_cap, largest_cap)
    if cap != policy.output_cap:
        changes["reserves"] = {"output": cap, "reasoning": 0}
        changes["adaptive_output"] = None
    if window_shrank:
        safety = policy.reserves.safety * window // policy.context_window
        changes["reserves"] = changes.get("reserves", {}) | {"safety": safety}
    if not changes:
        return policy
    return replace(policy, learned=None).override(changes)


def _tighter_limits(policy: Policy, provider: str | None, model: str | None) -> dict[str, Any]:
    """Return the changes that bring a policy within a model's limits. A policy written for those limits needs none."""
    if model is None or model == policy.model:
        return {}
    limits = limits_of(provider, model)
    if limits == limits_of(None, policy.model):
        return {}
    changes: dict[str, Any] = {}
    for key in ("context_window", "max_input_tokens", "max_tools"):
        model_limit = getattr(limits, key)
        policy_limit = getattr(policy, key) or policy.context_window
        if model_limit and model_limit < policy_limit:
            changes[key] = model_limit
    if limits.max_output_tokens and limits.max_output_tokens < policy.output_cap:
        changes["output_cap"] = limits.max_output_tokens
    return changes


def _cache_prices(policy: Policy, model: str | None) -> dict[str, Any]:
    """Return the changes that give `[clear]` the model's cache prices, where the policy sets none.

    These prices are multiples of the price of uncached input.
    """
    clear = policy.clear
    if clear is None or clear.when != "pays":
        return {}
    if clear.read_price and clear.write_price:
        return {}

    read_price = 0.0
    write_price = 2.0 if policy.cache_lifetime == "1h" else 0.0
    price = find_price(None, model, input_tokens=0) if model else None
    if price and price.input:
        rates = Rates._make(float(rate) for rate in all_rates(price))
        long_seconds = cache_of(None, model).long_lifetime_seconds
        usual_rate, long_rate = write_rates(rates, long_seconds or 0)
        seconds = lifetime(policy.cache_lifetime)
        write_rate = long_rate if seconds and seconds == long_seconds else usual_rate
        read_price = round(rates.cache_read / rates.input, 3)
        write_price = round(write_rate / rates.input, 3)
    return {
        "clear": {
            "read_price": clear.read_price or read_price,
            "write_price": clear.write_price or write_price,
        }
    }
