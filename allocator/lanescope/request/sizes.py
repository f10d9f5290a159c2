"""Works out how large a call may be from its request, for the budgets that hold it."""

from msgspec import Struct

from lanescope.content.wire import Json
from lanescope.models.routes import limits_of
from lanescope.providers.reports import tier_of
from lanescope.providers.settings import requested_output_cap
from lanescope.spend.pricing import CallSize

# These stand in for the limits of a model that is not known.
ASSUMED_MAX_INPUT_TOKENS = 1_000_000
ASSUMED_MAX_OUTPUT_TOKENS = 128_000
# The provider's count of an intercepted request can be far above ours, and has a framing that ours may lack.
INTERCEPTED_INPUT_FACTOR = 2
INTERCEPTED_FRAMING_TOKENS = 512


class BillingSettings(Struct, frozen=True, kw_only=True):
    """The settings of a request that bear on its bill."""

    output_cap: int | None = None
    answers: int = 1
    tier: str | None = None
    has_stored_history: bool = False  # The provider adds earlier messages, which it keeps.

    @classmethod
    def of(cls, request: Json) -> "BillingSettings":
        answers = request.get("n")
        tiers = [request.get(key) for key in ("service_tier", "speed", "inference_geo")]
        return cls(
            output_cap=requested_output_cap(request),
            answers=answers if type(answers) is int and answers > 0 else 1,
            tier=tier_of(*(tier for tier in tiers if isinstance(tier, str))),
            has_stored_history=bool(request.get("previous_response_id") or request.get("conversation")),
        )


def call_size(
    settings: BillingSettings,
    provider: str,
    model: str,
    *,
    input_tokens: int,
    cache_seconds: int | None,
    intercepted: bool,
) -> CallSize:
    """Return the size of a call whose input is predicted to be `input_tokens`."""
    max_input_tokens = input_tokens
    if intercepted:
        max_input_tokens = INTERCEPTED_INPUT_FACTOR * input_tokens + INTERCEPTED_FRAMING_TOKENS
    if settings.has_stored_history:
        input_limit = limits_of(provider, model).input_limit or ASSUMED_MAX_INPUT_TOKENS
        max_input_tokens = max(max_input_tokens, input_limit)
    longest_answer = settings.output_cap
    if longest_answer is None:
        longest_answer = limits_of(provider, model).max_output_tokens or ASSUMED_MAX_OUTPUT_TOKENS
    return CallSize(
        input_tokens=input_tokens,
        max_input_tokens=max_input_tokens,
        max_output_tokens=settings.answers * longest_answer,
        has_output_cap=settings.output_cap is not None,
        cache_seconds=cache_seconds,
        tier=settings.tier,
    )
