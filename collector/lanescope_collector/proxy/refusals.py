"""The proxy's own errors, in the shape that each provider's SDK reads."""

from aiohttp import web

_ANTHROPIC_TYPES = {
    402: "billing_error",
    403: "permission_error",
    413: "request_too_large",
    502: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {402: "insufficient_quota", 502: "server_error", 503: "server_error"}


def refusal(provider: str, status: int, message: str) -> web.Response:
    """Return an error response that the provider's SDK understands, and retries only if the status is 5xx."""
    message = f"lanescope proxy: {message}"
    headers = {"x-should-retry": "true" if status >= 500 else "false"}
    if status == 503:
        headers["retry-after"] = "1"
    if provider == "anthropic":
        error = {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
        return web.json_response({"type": "error", "error": error}, status=status, headers=headers)
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    body = {"error": {"message": message, "type": kind, "param": None, "code": kind}}
    return web.json_response(body, status=status, headers=headers)
