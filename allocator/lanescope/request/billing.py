"""Decides whether the provider bills a call that failed, and what to charge for an answer that nobody saw."""

from lanescope.providers.overflows import is_overflow
from lanescope.spend.pricing import CallSize
from lanescope.telemetry.emitter import guard

# This is the length that is assumed for an answer that nobody saw, if the request had no output cap.
ASSUMED_OUTPUT_TOKENS = 4096
_NEVER_CONNECTED = {
    "ConnectError",
    "ConnectTimeout",
    "ConnectionRefusedError",
    "EndpointConnectionError",
    "PoolTimeout",
    "ProxyError",
}
# An error status is not billed, unless it is a timeout: the model may then have gone on writing.
_UNBILLED_STATUSES = set(range(300, 600)) - {408, 499, 504, 524}
_MAX_CAUSE_DEPTH = 10


def unseen_answer_tokens(size: CallSize) -> int:
    """Return the output to charge for a call that was sent, and whose answer nobody saw."""
    if size.has_output_cap:
        return size.max_output_tokens
    return min(size.max_output_tokens, ASSUMED_OUTPUT_TOKENS)


def never_served(error: BaseException | None) -> bool:
    """Return whether the request got an error status, or never reached the provider."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            return False
        with guard:
            never_connected = type(error).__name__ in _NEVER_CONNECTED
            if never_connected or _status(error) in _UNBILLED_STATUSES or is_overflow(error):
                return True
        error = error.__cause__
    return False


def _status(error: BaseException) -> object:
    """Return the HTTP status of an SDK's exception, wherever that SDK keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's.
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return (
        getattr(error, "status_code", None)
        or getattr(response, "status_code", None)
        or getattr(error, "code", None)
    )
