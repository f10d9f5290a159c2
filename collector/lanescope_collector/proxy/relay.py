"""The proxy's server. It relays bytes as they arrive, and no fault in recording them can fail a call."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp_socks import ProxyConnectionError, ProxyError, ProxyTimeoutError
from msgspec import Struct
from multidict import CIMultiDict
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.exposition import choose_encoder
from yarl import URL

from lanescope.errors import InvalidInput
from lanescope.intercept.answers import Answer
from lanescope.intercept.endpoints import Endpoint, endpoint_of, is_stored_response_path
from lanescope.intercept.exchange import EditedRequest
from lanescope.intercept.requests import WireRequest
from lanescope.providers.overflows import is_overflow
from lanescope.request.scope import CallScope
from lanescope_collector.ingest.compression import MAX_BODY_BYTES
from lanescope_collector.proxy.callers import OWN_PREFIX, Naming, is_codex
from lanescope_collector.proxy.conversations import ConversationBudgets
from lanescope_collector.proxy.encodings import decoder_for
from lanescope_collector.proxy.recorder import Incoming, Recorder, Recording
from lanescope_collector.proxy.refusals import budget_refusal, refusal
from lanescope_collector.proxy.routes import Destination, Misdirected, Route, ToAnyOrigin, provider_for
from lanescope_collector.proxy.upstreams import Sessions
from lanescope_collector.proxy.websockets import tunnel
from lanescope_collector.server.access import is_own_origin

OUTCOMES = (
    "recorded",
    "unfitted",
    "unrecorded",
    "relayed",
    "overloaded",
    "unreachable",
    "deferred",
    "refused",
)
_OUTCOME_BY_STATUS = {429: "deferred", 502: "unreachable", 503: "overloaded"}
_HOP_BY_HOP = {
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
# These errors mean that the request never reached the upstream.
_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
    ProxyConnectionError,
    ProxyError,
    ProxyTimeoutError,
)
_log = logging.getLogger("lanescope")
OnEnd = Callable[[Answer | None, BaseException | None], None]


class _EditRefused(Exception):
    """The provider called an edited request invalid. Nothing has gone to the client yet."""


class _RoutedRequest(Struct, frozen=True):
    """A client's request, and where it goes."""

    request: web.BaseRequest
    destination: Destination
    body: bytes


class Relay:
    """Handles each request to the proxy, and counts it under one of OUTCOMES."""

    def __init__(self, recorder: Recorder, naming: Naming, registry: CollectorRegistry) -> None:
        self._recorder = recorder
        self._naming = naming
        self._registry = registry
        self._sessions = Sessions()
        self._conversation_budgets = ConversationBudgets(recorder.rules.conversation_limits)
        self.counts = dict.fromkeys(OUTCOMES, 0)
        self._requests = Counter(
            "lanescope_proxy_requests", "Requests to the proxy.", ["outcome"], registry=registry
        )
        for outcome in OUTCOMES:
            self._requests.labels(outcome)

    @property
    def calls(self) -> int:
        """Return the number of model calls that were sent upstream."""
        return self.counts["recorded"] + self.counts["unfitted"] + self.counts["unrecorded"]

    async def close(self, seconds: float) -> None:
        await self._sessions.close()
        await self._recorder.close(seconds)

    async def handle(self, route: Route, request: web.BaseRequest) -> web.StreamResponse:
        has_secret = isinstance(route, ToAnyOrigin) and route.admits(request.headers)
        is_trusted = has_secret or is_own_origin(request.headers, on_loopback=True)
        if not is_trusted or not request.raw_path.startswith("/"):
            return self._refuse(request, 403, "requests from other origins, or for other hosts, are refused.")
        if request.path == "/healthz":
            return web.Response(text="ok")
        if request.path == "/metrics":
            encode, content_type = choose_encoder(request.headers.get("accept", ""))
            metrics = await asyncio.to_thread(encode, self._registry)
            return web.Response(body=metrics, headers={"Content-Type": content_type})
        body = await _read_body(request)
        if body is None:
            return self._refuse(request, 413, "the request is over 64 MiB.")
        try:
            routed = _RoutedRequest(request, route.resolve(request.raw_path, request.headers), body)
        except Misdirected as error:
            return self._refuse(request, 403, str(error))
        if "websocket" in request.headers.get("upgrade", "").lower():
            return await self._relay_websocket(routed)
        path, _, _query = routed.destination.path.partition("?")
        if endpoint := endpoint_of(request.method, path):
            return await self._relay_call(routed, endpoint)
        self._count("relayed")
        if is_stored_response_path(request.path):
            return await self._send(routed, self._see_response)
        return await self._send(routed)

    async def _relay_websocket(self, routed: _RoutedRequest) -> web.StreamResponse:
        request = routed.request
        upstream = routed.destination.upstream
        # Calls over a WebSocket are not read, so they would bypass a policy or a limit. Codex is always refused,
        # because it then falls back to HTTP, where its calls are recorded.
        if is_codex(request.headers) or self._recorder.governs_calls:
            return self._refuse(request, 426, "calls over a WebSocket cannot be fitted or charged. Use HTTP.")
        handshake = [name.lower() for name in request.headers if name.lower().startswith("sec-websocket-")]
        protocols = request.headers.get("sec-websocket-protocol", "").replace(",", " ").split()
        session, forward_proxy = self._sessions.for_upstream(upstream)
        try:
            socket = await session.ws_connect(
                URL(upstream.origin + routed.destination.path, encoded=True),
                headers=_forwarded_headers(request.headers, "host", *handshake),
                protocols=protocols,
                proxy=forward_proxy,
                max_msg_size=0,
            )
        except aiohttp.WSServerHandshakeError as error:
            return self._refuse(request, error.status, f"{upstream.origin} refused the WebSocket.")
        except (aiohttp.ClientError, OSError, *_NEVER_SENT) as error:
            return self._unreachable(routed, error)
        self._count("relayed")
        _log.warning("a WebSocket is being relayed, and the calls over it are not recorded")
        async with socket:
            return await tunnel(request, socket)

    async def _relay_call(self, routed: _RoutedRequest, endpoint: Endpoint) -> web.StreamResponse:
        """Relay and record a model call. If the provider rejects the fitted request, send the original instead."""
        try:
            call = self._incoming(routed, endpoint)
        except InvalidInput as error:
            return self._refuse(routed.request, 400, str(error))
        if not self._recorder.has_room(call):
            if self._recorder.must_wait(call):
                return self._refuse(routed.request, 503, "too many requests are waiting. Try again.")
            self._count("unrecorded")
            return await self._send(routed)
        recording = self._recorder.start(call)
        try:
            return await self._attempt(routed, call, recording)
        except _EditRefused:
            retry = self._recorder.start(call, refused=await recording.opened)
            response = await self._attempt(routed, call, retry, counted=False)
            edit_was_at_fault = response.status < 400
            if edit_was_at_fault:
                self._recorder.record_refused_edit(call, recording)
            self._count("unfitted" if edit_was_at_fault else "recorded")
            return response

    async def _attempt(
        self, routed: _RoutedRequest, call: Incoming, recording: Recording, *, counted: bool = True
    ) -> web.StreamResponse:
        """Send the call once, after waiting for its fit and its budget hold if it needs them."""
        edit = None
        is_unfitted = False
        if self._recorder.must_wait(call):
            try:
                exchange = await self._recorder.prepare(call, recording)
                edit = exchange.edit
                is_unfitted = exchange.unfitted is not None
            except asyncio.CancelledError:
                self._recorder.abandon(recording)
                raise
            except Exception as error:
                if self._recorder.is_charged(call):
                    status, message = budget_refusal(error)
                    return self._refuse(routed.request, status, message)
                is_unfitted = True
                _log.warning("a request went out unfitted, because fitting raised %s", type(error).__name__)
        if counted:
            self._count("unfitted" if is_unfitted else "recorded")
        return await self._send(
            routed, lambda answer, error: self._recorder.end(recording, answer, error), edit
        )

    def _incoming(self, routed: _RoutedRequest, endpoint: Endpoint) -> Incoming:
        headers = routed.request.headers
        service, caller = self._naming.of(headers)
        request = WireRequest(
            endpoint=endpoint,
            body=routed.body,
            caller=caller,
            scope=CallScope(runs=self._conversation_budgets.of(service, caller, headers)),
            start_ns=time.time_ns(),
            betas=",".join(headers.getall("anthropic-beta", ())),
            is_local=routed.destination.upstream.local,
        )
        return Incoming(service, request, headers)

    def _see_response(self, answer: Answer | None, error: BaseException | None) -> None:
        if answer:
            self._recorder.see_response(answer)

    async def _send(
        self, routed: _RoutedRequest, on_end: OnEnd | None = None, edit: EditedRequest | None = None
    ) -> web.StreamResponse:
        """Send the request upstream, stream the answer to the client, and call `on_end` however that ends."""
        request = routed.request
        response = web.StreamResponse()
        answer = None
        failure = None
        try:
            async with self._upstream_request(routed, edit) as reply:
                answer = Answer(reply.status, reply.headers, decoder_for(reply.headers)) if on_end else None
                error_body = b""
                if answer and edit and reply.status in (400, 422):
                    error_body = await reply.read()
                    answer.feed(error_body)
                    # If the fitted request is too long, the client's longer one would be too.
                    edit_is_longer = len(edit.body) > len(routed.body)
                    if edit_is_longer or not is_overflow(answer.reply().body):
                        raise _EditRefused
                headers = _answer_headers(reply.headers, routed)
                response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
                await response.prepare(request)
                if error_body:
                    await response.write(error_body)
                async for chunk in reply.content.iter_any():
                    if answer:
                        answer.feed(chunk)
                    await response.write(chunk)
        except (aiohttp.ClientError, OSError, *_NEVER_SENT) as error:
            hung_up = request.transport is None or request.transport.is_closing()
            failure = _error_to_record(error, hung_up=hung_up)
            if not response.prepared:
                return self._unreachable(routed, error)
            if request.transport:
                # Closing without the last chunk shows the client that the answer was cut short.
                request.transport.close()
        except asyncio.CancelledError:
            failure = asyncio.CancelledError()
            raise
        finally:
            if on_end:
                on_end(answer, failure)
        return response

    def _upstream_request(self, routed: _RoutedRequest, edit: EditedRequest | None) -> Any:
        request = routed.request
        upstream = routed.destination.upstream
        headers = _forwarded_headers(request.headers, "host", "content-length", "expect")
        body = routed.body
        if edit:
            body = edit.body
            headers.popall("content-encoding", None)
            headers.update(edit.headers)
        session, forward_proxy = self._sessions.for_upstream(upstream)
        return session.request(
            request.method,
            URL(upstream.origin + routed.destination.path, encoded=True),
            headers=headers,
            data=body or None,
            allow_redirects=False,
            proxy=forward_proxy,
        )

    def _unreachable(self, routed: _RoutedRequest, error: Exception) -> web.Response:
        message = f"{routed.destination.upstream.origin} cannot be reached ({type(error).__name__})."
        return self._refuse(routed.request, 502, message)

    def _refuse(self, request: web.BaseRequest, status: int, message: str) -> web.Response:
        self._count(_OUTCOME_BY_STATUS.get(status, "refused"))
        return refusal(provider_for(request.path, request.headers), status, message)

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        self._requests.labels(outcome).inc()


async def _read_body(request: web.BaseRequest) -> bytes | None:
    """Return the request's body, or None if it is too large."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return None
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks = []
    size = 0
    async for chunk in request.content.iter_any():
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            return None
        chunks.append(chunk)
    return b"".join(chunks)


def _answer_headers(given: Mapping[str, str], routed: _RoutedRequest) -> CIMultiDict[str]:
    headers = _forwarded_headers(given)
    origin = routed.destination.upstream.origin
    path_is_unchanged = routed.destination.path == routed.request.raw_path
    if path_is_unchanged and headers.get("location", "").startswith(f"{origin}/"):
        # A client drops its key on a redirect to another origin, so point the redirect back at the proxy.
        headers["Location"] = f"http://{routed.request.host}{headers['location'].removeprefix(origin)}"
    return headers


def _forwarded_headers(headers: Mapping[str, str], *others: str) -> CIMultiDict[str]:
    """Return the headers to pass on: all but the hop-by-hop ones, the proxy's own, and `others`."""
    named = {name.strip().lower() for name in headers.get("connection", "").split(",")}
    dropped = _HOP_BY_HOP.union(named, others)
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in dropped and not name.lower().startswith(OWN_PREFIX)
    )


def _error_to_record(error: Exception, *, hung_up: bool) -> BaseException:
    """Return a stand-in for the error without its message, which can hold a URL with a key in it."""
    if hung_up:
        return asyncio.CancelledError()
    return ConnectionRefusedError() if isinstance(error, _NEVER_SENT) else ConnectionError()
