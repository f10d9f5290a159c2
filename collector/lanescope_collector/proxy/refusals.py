"""The proxy's own errors, in the shape that each provider's SDK reads."""

from aiohttp import web

from lanescope.errors import LanescopeError
from lanescope.spend import BudgetExhausted
from lanescope.spend.amounts import Amount

_ANTHROPIC_TYPES = {
    402: "billing_error",
    403: "permission_error",
    413: "request_too_large",
    429: "rate_limit_error",
    502: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {
    402: "insufficient_quota",
    429: "rate_limit_exceeded",
    502: "server_error",
    503: "server_error",
}


def refusal(provider: str, status: int, message: str) -> web.Response:
    """Return an error response that the provider's SDK understands, and retries only if the status is 429 or 5xx."""
    message = f"lanescope proxy: {message}"
    headers = {"x-should-retry": "true" if status == 429 or status >= 500 else "false"}
    if status in (429, 503):
        headers["retry-after"] = "1"
    if provider == "anthropic":
        error = {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
        return web.json_response({"type": "error", "error": error}, status=status, headers=headers)
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    body = {"error": {"message": message, "type": kind, "param": None, "code": kind}}
    return web.json_response(body, status=status, headers=headers)


def budget_refusal(error: Exception) -> tuple[int, str]:
    """Return the status and the message for a call whose budgets could not be held."""
    if isinstance(error, BudgetExhausted):
        if error.retryable:
            return (
                429,
                f"other calls in flight hold what is left of the budget of {error.account!r}. Try again.",
            )
        if error.scope == "run":
            return 402, (
                f"conversation {error.account!r} has spent {_amount(error.spent)} of its budget of "
                f"{_amount(error.limit)}, and the next call needs {_amount(error.needed)}."
            )
        return 402, str(error)
    if not isinstance(error, LanescopeError):
        # The text of any other error could quote the prompt.
        return 503, f"the call's budget could not be checked ({type(error).__name__})."
    if error.code in ("unknown_price", "unmetered_endpoint"):
        return 402, str(error)
    return 503, str(error)


def _amount(amount: Amount) -> str:
    return f"{amount:,} tokens" if isinstance(amount, int) else f"${amount:f}"
