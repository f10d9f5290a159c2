"""Who may reach the collector and the dashboard."""

import hmac
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lanescope.host.addresses import is_loopback

_WEBSOCKET_POLICY_VIOLATION = 1008


class Access(Struct, frozen=True):
    """The address that the servers listen on, and the credentials that protect them."""

    host: str = "127.0.0.1"
    token: str | None = None  # For ingest and /metrics.
    password: str | None = None  # For the dashboard.
    certificate: Path | None = None
    key: Path | None = None

    def authorizes(self, header: str | None) -> bool:
        """Return whether a request with this Authorization header may send spans and read metrics."""
        if not self.token:
            return True
        scheme, _, given = (header or "").partition(" ")
        return scheme.lower() == "bearer" and same_secret(given.strip(), self.token)

    def url(self, port: int) -> str:
        scheme = "https" if self.certificate else "http"
        return f"{scheme}://{self.address(port)}"

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


def same_secret(given: str, expected: str) -> bool:
    """Compare two secrets in constant time."""
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


class SameOriginOnly:
    """ASGI middleware that refuses requests made by other sites' web pages."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._on_loopback = is_loopback(access.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_own_origin(Headers(scope=scope), on_loopback=self._on_loopback):
            await self._app(scope, receive, send)
        else:
            await refuse(
                scope, receive, send, PlainTextResponse("Requests from other origins are refused.", 403)
            )


def is_own_origin(headers: Mapping[str, str], *, on_loopback: bool) -> bool:
    """Return whether the Origin header, if there is one, matches the Host header.

    On loopback the Host must be a loopback name too, which defeats DNS rebinding.
    """
    host = headers.get("host", "")
    try:
        if on_loopback and not is_loopback(urlsplit(f"//{host}").hostname):
            return False
        return "origin" not in headers or urlsplit(headers["origin"]).netloc == host
    except ValueError:
        return False


async def refuse(scope: Scope, receive: Receive, send: Send, response: PlainTextResponse) -> None:
    """Reject a connection: close it if it is a WebSocket, and otherwise send `response`."""
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": _WEBSOCKET_POLICY_VIOLATION})
    else:
        await response(scope, receive, send)
