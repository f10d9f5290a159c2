"""The two APIs that are relayed: where each goes, which of its paths are model calls, and the shape of its errors."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api
from lanescope_collector.server.access import is_loopback

DEFAULTS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
CALLS: dict[str, Api] = {"/v1/messages": ANTHROPIC, "/v1/chat/completions": CHAT, "/v1/responses": RESPONSES}
_ANTHROPIC_ERRORS = {
    402: "billing_error",
    403: "permission_error",
    413: "request_too_large",
    502: "api_error",
}


class Upstream(Struct, frozen=True):
    name: str
    base: str  # What stands for the client's `/v1`.
    root: str  # What stands for the client's `/`.
    address: str  # Its host and port, which are safe to show.
    local: bool
    via: str | None  # A forward proxy, from HTTPS_PROXY and its like.

    @classmethod
    def of(cls, name: str, url: str | None) -> "Upstream":
        """`url` is as that provider's SDK takes it, though a bare host works for both."""
        url = (url or DEFAULTS[name]).strip().rstrip("/")
        try:
            parts = urlsplit(url)
            if (
                parts.scheme not in ("http", "https")
                or not parts.hostname
                or parts.port == 0
                or "@" in parts.netloc
                or parts.query
                or parts.fragment
            ):
                raise ValueError
        except ValueError:
            message = f"the {name} upstream must be like {DEFAULTS[name]}, with no password or query in it."
            raise LanescopeError("invalid_request", message) from None
        root, local = url.removesuffix("/v1"), is_loopback(parts.hostname)
        via = None if local or proxy_bypass(parts.hostname) else getproxies().get(parts.scheme)
        return cls(
            name, url if name == "openai" and parts.path else f"{root}/v1", root, parts.netloc, local, via
        )

    def url(self, path: str) -> str:
        """`path` is as the client wrote it, with its query."""
        return self.base + path[3:] if path.startswith("/v1/") else self.root + path

    def error(self, status: int, message: str) -> dict[str, Any]:
        message = f"lanescope proxy: {message}"
        if self.name == "anthropic":
            return {
                "type": "error",
                "error": {"type": _ANTHROPIC_ERRORS.get(status, "invalid_request_error"), "message": message},
            }
        kind = {402: "insufficient_quota", 502: "server_error"}.get(status, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": kind}}


def provider_for(path: str, headers: Mapping[str, str]) -> str:
    if path in CALLS:
        return "anthropic" if CALLS[path] == ANTHROPIC else "openai"
    signs = (
        path.startswith(("/v1/messages/", "/api/"))
        or "anthropic-version" in headers
        or "x-api-key" in headers
    )
    return "anthropic" if signs else "openai"
