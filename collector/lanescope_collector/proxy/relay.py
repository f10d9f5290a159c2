"""The server. Bytes pass as they come, and no fault in recording them can fail a call."""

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

from lanescope.intercept.endpoints import Endpoint, asks_for_a_response, endpoint_of
from lanescope.intercept.exchange import Edit
from lanescope.intercept.requests import WireRequest
from lanescope.providers.reports import is_overflow
from lanescope.selection.policy import Policy
from lanescope.spend import BudgetExhausted
from lanescope_collector.ingest.compression import MAX_BODY_BYTES
from lanescope_collector.proxy.answers import Answer
from lanescope_collector.proxy.callers import OWN_PREFIX, Naming, is_codex
from lanescope_collector.proxy.recorder import Incoming, Recorder, Recording
from lanescope_collector.proxy.refusals import refusal
from lanescope_collector.proxy.routes import Destination, Misdirected, Route, ToAnyOrigin, provider_for
from lanescope_collector.proxy.upstreams import Sessions
from lanescope_collector.proxy.websockets import tunnel
from lanescope_collector.server.access import is_own_origin

OUTCOMES = ("recorded", "unfitted", "unrecorded", "relayed", "overloaded", "unreachable", "refused")
_OUTCOME_BY_STATUS = {502: "unreachable", 503: "overloaded"}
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


class _Passage(Struct, frozen=True):
    """A client's request, and where it goes."""

    request: web.BaseRequest
    destination: Destination
    body: bytes


class Relay:
    def __init__(self, recorder: Recorder, naming: Naming, registry: CollectorRegistry) -> None:
        self._recorder = recorder
        self._naming = naming
        self._registry = registry
        self._sessions = Sessions()
        self.counts = dict.fromkeys(OUTCOMES, 0)
        self._requests = Counter(
            "lanescope_proxy_requests", "Requests to the proxy.", ["outcome"], registry=registry
        )
        for outcome in OUTCOMES:
            self._requests.labels(outcome)

    @property
    def calls(self) -> int:
        """The model calls that went out."""
        return self.counts["recorded"] + self.counts["unfitted"] + self.counts["unrecorded"]

    @property
    def policy_in_shadow(self) -> Policy | None:
        rules = self._recorder.rules
        return None if rules.enforce else rules.policy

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
        if (body := await _read(request)) is None:
            return self._refuse(request, 413, "the request is over 64 MiB.")
        try:
            passage = _Passage(request, route.resolve(request.raw_path, request.headers), body)
        except Misdirected as error:
            return self._refuse(request, 403, str(error))
        if "websocket" in request.headers.get("upgrade", "").lower():
            return await self._websocket(passage)
        if endpoint := endpoint_of(request.method, passage.destination.path.partition("?")[0]):
            return await self._call(passage, endpoint)
        self._count("relayed")
        if asks_for_a_response(request.path):
            return await self._send(passage, self._see_response)
        return await self._send(passage)

    async def _websocket(self, passage: _Passage) -> web.StreamResponse:
        request = passage.request
        upstream = passage.destination.upstream
        # Codex then uses HTTP, where its calls are seen. No call may pass a policy or a limit unseen.
        if is_codex(request.headers) or self._recorder.governs_calls:
            return self._refuse(request, 426, "calls over a WebSocket cannot be fitted or charged. Use HTTP.")
        handshake = [name.lower() for name in request.headers if name.lower().startswith("sec-websocket-")]
        protocols = request.headers.get("sec-websocket-protocol", "").replace(",", " ").split()
        session, forward_proxy = self._sessions.to(upstream)
        try:
            socket = await session.ws_connect(
                URL(upstream.origin + passage.destination.path, encoded=True),
                headers=_end_to_end(request.headers, "host", *handshake),
                protocols=protocols,
                proxy=forward_proxy,
                max_msg_size=0,
            )
        except aiohttp.WSServerHandshakeError as error:
            return self._refuse(request, error.status, f"{upstream.origin} refused the WebSocket.")
        except (aiohttp.ClientError, OSError, *_NEVER_SENT) as error:
            return self._unreachable(passage, error)
        self._count("relayed")
        _log.warning("a WebSocket is being relayed, and the calls over it are not recorded")
        async with socket:
            return await tunnel(request, socket)

    async def _call(self, passage: _Passage, endpoint: Endpoint) -> web.StreamResponse:
        call = self._incoming(passage, endpoint)
        if not self._recorder.has_room(call):
            if self._recorder.must_wait(call):
                return self._refuse(passage.request, 503, "too many requests are waiting. Try again.")
            self._count("unrecorded")
            return await self._send(passage)
        recording = self._recorder.start(call)
        try:
            return await self._attempt(passage, call, recording)
        except _EditRefused:
            again = self._recorder.start(call, with_policy=False)
            response = await self._attempt(passage, call, again, counted=False)
            was_our_fault = response.status < 400
            if was_our_fault:
                self._recorder.record_refused_edit(call, recording)
            self._count("unfitted" if was_our_fault else "recorded")
            return response

    async def _attempt(
        self, passage: _Passage, call: Incoming, recording: Recording, *, counted: bool = True
    ) -> web.StreamResponse:
        edit = None
        is_unfitted = False
        if self._recorder.must_wait(call):
            try:
                exchange = await self._recorder.prepare(call, recording)
                edit = exchange.edit
                is_unfitted = exchange.unfitted is not None
            except BudgetExhausted as error:
                return self._refuse(passage.request, 402, str(error))
            except asyncio.CancelledError:
                self._recorder.abandon(recording)
                raise
            except Exception as error:
                is_unfitted = True
                _log.warning("a request went out unfitted, after %s", type(error).__name__)
        if counted:
            self._count("unfitted" if is_unfitted else "recorded")
        return await self._send(
            passage, lambda answer, error: self._recorder.end(recording, answer, error), edit
        )

    def _incoming(self, passage: _Passage, endpoint: Endpoint) -> Incoming:
        headers = passage.request.headers
        service, caller = self._naming.of(headers)
        request = WireRequest(
            endpoint=endpoint,
            body=passage.body,
            caller=caller,
            start_ns=time.time_ns(),
            betas=",".join(headers.getall("anthropic-beta", ())),
            is_local=passage.destination.upstream.local,
        )
        return Incoming(service, request, headers)

    def _see_response(self, answer: Answer | None, error: BaseException | None) -> None:
        if answer:
            self._recorder.see_response(answer)

    async def _send(
        self, passage: _Passage, on_end: OnEnd | None = None, edit: Edit | None = None
    ) -> web.StreamResponse:
        request = passage.request
        response = web.StreamResponse()
        answer = None
        failure = None
        try:
            async with self._upstream_request(passage, edit) as reply:
                answer = Answer(reply.status, reply.headers) if on_end else None
                error_body = b""
                if answer and edit and reply.status in (400, 422):
                    error_body = await reply.read()
                    answer.feed(error_body)
                    # If the fitted request is too long, the client's longer one would be too.
                    if len(edit.body) > len(passage.body) or not is_overflow(answer.reply().body):
                        raise _EditRefused
                headers = _answer_headers(reply.headers, passage)
                response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
                await response.prepare(request)
                if error_body:
                    await response.write(error_body)
                async for chunk in reply.content.iter_any():
                    if answer:
                        answer.feed(chunk)
                    await response.write(chunk)
        except (aiohttp.ClientError, OSError, *_NEVER_SENT) as error:
            failure = _as_recorded(error, hung_up=request.transport is None or request.transport.is_closing())
            if not response.prepared:
                return self._unreachable(passage, error)
            if request.transport:
                request.transport.close()  # Without the last chunk, so that the client sees that the answer was cut.
        except asyncio.CancelledError:
            failure = asyncio.CancelledError()
            raise
        finally:
            if on_end:
                on_end(answer, failure)
        return response

    def _upstream_request(self, passage: _Passage, edit: Edit | None) -> Any:
        request = passage.request
        upstream = passage.destination.upstream
        headers = _end_to_end(request.headers, "host", "content-length", "expect")
        if edit:
            headers.popall("content-encoding", None)
            headers.update(edit.headers)
        session, forward_proxy = self._sessions.to(upstream)
        return session.request(
            request.method,
            URL(upstream.origin + passage.destination.path, encoded=True),
            headers=headers,
            data=(edit.body if edit else passage.body) or None,
            allow_redirects=False,
            proxy=forward_proxy,
        )

    def _unreachable(self, passage: _Passage, error: Exception) -> web.Response:
        message = f"{passage.destination.upstream.origin} cannot be reached ({type(error).__name__})."
        return self._refuse(passage.request, 502, message)

    def _refuse(self, request: web.BaseRequest, status: int, message: str) -> web.Response:
        self._count(_OUTCOME_BY_STATUS.get(status, "refused"))
        return refusal(provider_for(request.path, request.headers), status, message)

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        self._requests.labels(outcome).inc()


async def _read(request: web.BaseRequest) -> bytes | None:
    """None if it is too large."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return None
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks = []
    size = 0
    async for chunk in request.content.iter_any():
        if (size := size + len(chunk)) > MAX_BODY_BYTES:
            return None
        chunks.append(chunk)
    return b"".join(chunks)


def _answer_headers(given: Mapping[str, str], passage: _Passage) -> CIMultiDict[str]:
    headers = _end_to_end(given)
    origin = passage.destination.upstream.origin
    is_exact = passage.destination.path == passage.request.raw_path
    if is_exact and headers.get("location", "").startswith(f"{origin}/"):
        # A client drops its key when it is sent to another origin, and to it the upstream is one.
        headers["Location"] = f"http://{passage.request.host}{headers['location'].removeprefix(origin)}"
    return headers


def _end_to_end(headers: Mapping[str, str], *others: str) -> CIMultiDict[str]:
    named = {name.strip().lower() for name in headers.get("connection", "").split(",")}
    dropped = _HOP_BY_HOP.union(named, others)
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in dropped and not name.lower().startswith(OWN_PREFIX)
    )


def _as_recorded(error: Exception, *, hung_up: bool) -> BaseException:
    """Without its words, which can hold a URL with a key in it."""
    if hung_up:
        return asyncio.CancelledError()
    return ConnectionRefusedError() if isinstance(error, _NEVER_SENT) else ConnectionError()
