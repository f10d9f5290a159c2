"""Decides where a request goes. Each port has one route, so that `run` need not guess where a request was meant for."""

import secrets
import socket
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.intercept.endpoints import endpoint_of
from lanescope_collector.proxy.upstreams import Upstream
from lanescope_collector.server.access import same_secret
from lanescope_collector.server.run import listen

DEFAULT_BASE_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
CHATGPT = "https://chatgpt.com/backend-api/codex"
ORIGIN_HEADER = "x-lanescope-origin"
SECRET_HEADER = "x-lanescope-secret"
# Other companies' keys start with these. One of these in a request means that it was not meant for OpenAI or Anthropic.
_FOREIGN_KEYS = (
    "sk-or-",
    "gsk_",
    "xai-",
    "AIza",
    "pplx-",
    "nvapi-",
    "hf_",
    "fw_",
    "csk-",
    "vck_",
    "ghp_",
    "gho_",
)
_OTHER_PROVIDERS_KEYS = {"openai": ("sk-ant-",), "anthropic": ("sk-proj-", "sk-svcacct-")}

Headers = Mapping[str, str]


class Misdirected(Exception):
    """The request is not relayed, since its key could go to a host that it is not for."""


class Destination(Struct, frozen=True):
    upstream: Upstream
    path: str  # With its query, as the client encoded it.


class Route(Protocol):
    def resolve(self, path: str, headers: Headers) -> Destination:
        """Return where a request goes, or raise Misdirected. `path` is as the client wrote it, with its query."""


class ToOrigin(Struct, frozen=True):
    """Routes to the host that the program was set to call, with the path unchanged."""

    upstream: Upstream

    def resolve(self, path: str, headers: Headers) -> Destination:
        return Destination(self.upstream, path)


class ToProvider(Struct, frozen=True):
    """Routes to a provider, or to the upstream that the user named in its place."""

    provider: str
    named: Upstream | None
    # `run` set this address by default, so a client that picks it up may have meant another provider.
    unasked: bool = False
    azure: Upstream | None = None  # Where an Azure client would have gone without it.

    def resolve(self, path: str, headers: Headers) -> Destination:
        if self.provider == "anthropic" and path.startswith("/messages"):
            path = f"/v1{path}"  # Vercel AI takes the base URL to hold the version.
        may_be_misdirected = self.unasked or not self.named
        if self.provider == "openai" and may_be_misdirected and _is_for_azure(path, headers):
            if self.azure:
                return Destination(self.azure, f"{self.azure.path}/openai{path.removeprefix('/v1')}")
            named_is_azure = self.named is not None and "azure" in self.named.origin
            if not named_is_azure:
                raise Misdirected(
                    "this request is for Azure. Set AZURE_OPENAI_ENDPOINT, or name it with --openai."
                )
        upstream = self.named or self._default(headers)
        root = upstream.path.removesuffix("/v1")
        if self.provider == "openai" and upstream.path and path.startswith("/v1/"):
            return Destination(upstream, upstream.path + path.removeprefix("/v1"))
        return Destination(upstream, root + path)

    def _default(self, headers: Headers) -> Upstream:
        """Return the provider's own upstream, unless the request's key shows that it is for another."""
        key = headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]
        if key.startswith(_FOREIGN_KEYS + _OTHER_PROVIDERS_KEYS[self.provider]):
            raise Misdirected(
                f"this request's key is not for {DEFAULT_BASE_URLS[self.provider]}. Name its host with --{self.provider}."
            )
        if self.provider == "openai" and "chatgpt-account-id" in headers:
            return Upstream.of(CHATGPT)
        return Upstream.of(DEFAULT_BASE_URLS[self.provider])


class ToEither(Struct, frozen=True):
    """Routes to the provider whose API the request is in."""

    providers: dict[str, ToProvider]

    def resolve(self, path: str, headers: Headers) -> Destination:
        return self.providers[provider_for(path, headers)].resolve(path, headers)


class ToAnyOrigin(Struct, frozen=True):
    """Routes to the origin that the request names. Only the program that was given the `secret` can use it."""

    secret: str
    named: dict[str, Upstream]  # What the user put in place of a provider.

    def admits(self, headers: Headers) -> bool:
        return same_secret(headers.get(SECRET_HEADER, ""), self.secret)

    def resolve(self, path: str, headers: Headers) -> Destination:
        if not self.admits(headers):
            raise Misdirected("this port is only for the program that `lanescope run` started.")
        origin = headers.get(ORIGIN_HEADER, "")
        for provider, upstream in self.named.items():
            if origin == DEFAULT_BASE_URLS[provider].removesuffix("/v1"):
                return ToProvider(provider, upstream).resolve(path, headers)
        try:
            return Destination(Upstream.of(origin), path)
        except LanescopeError as error:
            raise Misdirected(str(error)) from None


class Ports:
    """The proxy's sockets, each with its route. Open all that are needed before the proxy starts."""

    def __init__(self, named: Mapping[str, str | None]) -> None:
        """`named` has the upstream that the user put in place of each provider."""
        self.routes: list[tuple[socket.socket, Route]] = []
        self.named = {provider: Upstream.of(url) for provider, url in named.items() if url}

    @property
    def origins(self) -> list[str]:
        return [_origin_of(listener) for listener, _ in self.routes]

    def to_either(self, port: int, otherwise: Mapping[str, str | None] = {}) -> str:
        """Open a port for both APIs, and return its origin. `otherwise` has upstreams for providers with none named."""
        upstreams = {provider: Upstream.of(url) for provider, url in otherwise.items() if url}
        upstreams.update(self.named)
        providers = {name: ToProvider(name, upstreams.get(name)) for name in DEFAULT_BASE_URLS}
        origin = self._open(ToEither(providers), port)
        for upstream in upstreams.values():
            if upstream.local and _port_of(upstream.origin) == _port_of(origin):
                message = "an upstream is the proxy's own address. Name the provider's."
                raise LanescopeError("invalid_request", message)
        return origin

    def to_provider(self, name: str, *, unasked: bool = False, azure: str | None = None) -> str:
        """Open a port for one provider, and return the base URL that its SDK takes."""
        azure_upstream = Upstream.of(azure) if azure else None
        route = ToProvider(name, named=self.named.get(name), unasked=unasked, azure=azure_upstream)
        origin = self._open(route)
        return f"{origin}/v1" if name == "openai" else origin

    def to_url(self, url: str) -> str:
        """Open a port for one upstream, and return the base URL that stands for `url` exactly."""
        upstream = Upstream.of(url)
        base_url = self._open(ToOrigin(upstream)) + upstream.path
        if url.endswith("/"):
            base_url += "/"
        return base_url

    def to_any_origin(self) -> tuple[str, str]:
        """Open a port that relays to any origin, and return its own origin and the secret that it requires."""
        secret = secrets.token_urlsafe(16)
        return self._open(ToAnyOrigin(secret, self.named)), secret

    def _open(self, route: Route, port: int = 0) -> str:
        listener = listen("127.0.0.1", port, "--port")
        self.routes.append((listener, route))
        return _origin_of(listener)


def provider_for(path: str, headers: Headers) -> str:
    """Return the provider whose API a request uses."""
    path = path.partition("?")[0]
    if endpoint := endpoint_of("POST", path):
        return endpoint.provider
    has_anthropic_header = "anthropic-version" in headers or "x-api-key" in headers
    if has_anthropic_header or path.startswith(("/v1/messages/", "/api/")):
        return "anthropic"
    return "openai"


def _is_for_azure(path: str, headers: Headers) -> bool:
    return "api-key" in headers or "api-version=" in path.partition("?")[2]


def _origin_of(listener: socket.socket) -> str:
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def _port_of(origin: str) -> str:
    return origin.rpartition(":")[2]
