"""The servers that calls are relayed to, and the connections to them."""

import os
import ssl
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp_socks import ProxyConnector
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.host.addresses import is_loopback

# A program may trust a company's certificates through one of these, and the proxy must then trust them too.
_CERTIFICATE_VARIABLES = (
    "NODE_EXTRA_CA_CERTS",
    "CODEX_CA_CERTIFICATE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
)
# aiohttp would add these, but a relayed request must have only the client's headers.
_NEVER_ADDED = ("Accept", "Accept-Encoding", "User-Agent", "Content-Type")


class Upstream(Struct, frozen=True):
    origin: str  # Its scheme, host and port, which are safe to show.
    path: str  # The rest of its base URL, such as /v1.
    local: bool
    via: str | None  # A forward proxy, from HTTPS_PROXY and its like.

    @classmethod
    def of(cls, url: str) -> "Upstream":
        try:
            parts = urlsplit(url.strip().rstrip("/"))
            is_http = parts.scheme in ("http", "https")
            has_extras = "@" in parts.netloc or parts.query or parts.fragment
            if not is_http or not parts.hostname or has_extras or parts.port == 0:
                raise ValueError
        except ValueError:
            message = "an upstream must be like https://api.openai.com/v1, with no password or query in it."
            raise LanescopeError("invalid_request", message) from None
        local = is_loopback(parts.hostname)
        is_direct = local or proxy_bypass(parts.netloc) or _is_in_a_bypassed_network(parts.hostname)
        via = None if is_direct else _forward_proxy(parts.scheme)
        return cls(origin=f"{parts.scheme}://{parts.netloc}", path=parts.path, local=local, via=via)


def _is_in_a_bypassed_network(host: str) -> bool:
    """Return whether NO_PROXY names the host's network, such as 10.0.0.0/8. urllib does not check networks."""
    for entry in getproxies().get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False


def _forward_proxy(scheme: str) -> str | None:
    proxies = getproxies()
    via = proxies.get(scheme) or proxies.get("all")
    if via is not None and "://" not in via:
        return f"http://{via}"
    return via


class Sessions:
    """The connections to upstreams. A SOCKS proxy needs a pool of its own, and every other way shares one."""

    def __init__(self) -> None:
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}
        self._tls = ssl.create_default_context()
        for path in filter(None, map(os.environ.get, _CERTIFICATE_VARIABLES)):
            # The program that the variable is for says what is wrong with a missing or empty file.
            with suppress(OSError):
                self._tls.load_verify_locations(path)

    def for_upstream(self, upstream: Upstream) -> tuple[aiohttp.ClientSession, str | None]:
        """Return the session for an upstream, and the HTTP proxy to name in each of its requests."""
        if upstream.via and upstream.via.startswith("socks"):
            socks = upstream.via
            http_proxy = None
        else:
            socks = None
            http_proxy = upstream.via
        if socks not in self._sessions:
            self._sessions[socks] = aiohttp.ClientSession(
                connector=self._connector(socks),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                skip_auto_headers=_NEVER_ADDED,
                max_field_size=2**16,
            )
        return self._sessions[socks], http_proxy

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    def _connector(self, socks: str | None) -> aiohttp.TCPConnector:
        if socks is None:
            return aiohttp.TCPConnector(limit=0, ssl=self._tls)
        return ProxyConnector.from_url(
            socks.replace("socks5h:", "socks5:"), rdns=True, limit=0, ssl=self._tls
        )
