"""A policy as it applies to the model that is really called."""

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
    """Only those that are certain: anyone can serve an open model, with any window."""
    listing = find_listing(None, model) if model else None
    is_open = listing is not None and listing.guessed
    return (
        Limits()
        if is_open or not model or SELF_HOSTED.search(provider or "")
        else Models().limits_of(provider, model)
    )


@lru_cache(maxsize=256)
def cache_of(provider: str | None, model: str | None) -> Cache:
    return Models().cache_of(provider, model)


def for_route(policy: Policy, provider: str | None, model: str | None, own_cap: int | None) -> Policy:
    """With the model's limits and cache prices, and room for the application's own output cap."""
    changes = _tighter_limits(policy, provider, model) | _cache_prices(policy, model or policy.model)
    window = changes.get("context_window", policy.context_window)
    most_output = changes.pop("output_cap", None)
    # Input keeps at least half of the window, unless the policy itself says otherwise.
    half = window // 2 if window < policy.context_window else max(window // 2, policy.output_cap)
    if (cap := min(own_cap or most_output or policy.output_cap, half)) != policy.output_cap:
        changes |= {"reserves": {"output": cap, "reasoning": 0}, "adaptive_output": None}
    if window < policy.context_window:
        safety = policy.reserves.safety * window // policy.context_window
        changes["reserves"] = changes.get("reserves", {}) | {"safety": safety}
    return replace(policy, learned=None).override(changes) if changes else policy


def _tighter_limits(policy: Policy, provider: str | None, model: str | None) -> dict[str, Any]:
    """The changes that bring a policy within a model's limits. One that was written for the model is trusted."""
    if model in (None, policy.model) or (limits := limits_of(provider, model)) == limits_of(
        None, policy.model
    ):
        return {}
    changes: dict[str, Any] = {}
    for key in ("context_window", "max_input_tokens", "max_tools"):
        if (most := getattr(limits, key)) and most < (getattr(policy, key) or policy.context_window):
            changes[key] = most
    if limits.max_output_tokens and limits.max_output_tokens < policy.output_cap:
        changes["output_cap"] = limits.max_output_tokens
    return changes


def _cache_prices(policy: Policy, model: str | None) -> dict[str, Any]:
    """The changes that give `[clear]` the model's prices, where it has none of its own."""
    if (
        policy.clear is None
        or policy.clear.when != "pays"
        or (policy.clear.read_price and policy.clear.write_price)
    ):
        return {}
    seconds = lifetime(policy.cache_lifetime)
    read = 0.0
    write = 2.0 if policy.cache_lifetime == "1h" else 0.0
    if (price := model and find_price(None, model, 0)) and price.input:
        rates = all_rates(price)
        rule = cache_of(None, model)
        rates = Rates._make(map(float, rates))
        short, long = write_rates(rates, rule.long_lifetime_seconds or 0)
        paid = long if seconds and seconds == rule.long_lifetime_seconds else short
        read = round(rates.cache_read / rates.input, 3)
        write = round(paid / rates.input, 3)
    return {
        "clear": {
            "read_price": policy.clear.read_price or read,
            "write_price": policy.clear.write_price or write,
        }
    }
