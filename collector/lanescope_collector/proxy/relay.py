"""The server. Bytes pass as they come, and nothing that we do beside that can fail or hold up a call."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.exposition import choose_encoder
from yarl import URL

from lanescope.spend import BudgetExhausted
from lanescope_collector.ingest.compression import MAX_BODY_BYTES
from lanescope_collector.proxy.answers import Answer
from lanescope_collector.proxy.callers import OWN_PREFIX, Caller
from lanescope_collector.proxy.exchanges import MAX_SERVICES, Edit, Exchange, Services
from lanescope_collector.proxy.upstreams import CALLS, Upstream, provider_for
from lanescope_collector.server.access import is_own_origin

PATIENCE_SECONDS = 2  # For a policy or a ledger. After that the client's own request goes out.
BACKLOG_BYTES = 256 * 2**20  # Of requests that wait to be read. Past it, calls are relayed and not recorded.
WORKERS = 4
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
_NEVER_ADDED = ("Accept", "Accept-Encoding", "User-Agent", "Content-Type")
_log = logging.getLogger("lanescope")


class _EditRefused(Exception):
    """The provider called an edited request invalid. Nothing has gone to the client yet."""


class _Tracked:
    """An exchange, whose two steps run in order on the workers."""

    def __init__(
        self, workers: ThreadPoolExecutor, exchange: Exchange, begin: Callable[[], Edit | None]
    ) -> None:
        self._workers, self._exchange, self._context = workers, exchange, contextvars.Context()
        self.begun = workers.submit(self._context.run, begin)
        self.ended = Future[None]()

    def end(
        self, answer: Answer | None = None, error: BaseException | None = None, *, sent: bool = True
    ) -> None:
        self._exchange.relayed.end_ns = time.time_ns()

        def finish() -> None:
            try:
                if not isinstance(self.begun.exception(), BudgetExhausted):
                    self.begun.result()
                    self._context.run(self._exchange.end, answer, error, sent=sent)
            except Exception as failure:  # Its words could quote the prompt.
                _log.warning("a call was relayed but not recorded, after %s", type(failure).__name__)
            self.ended.set_result(None)

        self.begun.add_done_callback(lambda _: self._workers.submit(finish))


class Relay:
    def __init__(
        self,
        upstreams: Mapping[str, Upstream],
        services: Services,
        caller: Caller,
        registry: CollectorRegistry,
    ) -> None:
        self._upstreams, self._services, self._caller, self._registry = upstreams, services, caller, registry
        # What no call waits for is done by one thread, and so in the order that the calls came.
        self._urgent, self._in_order = ThreadPoolExecutor(WORKERS), ThreadPoolExecutor(1)
        self._open: set[Future[None]] = set()
        self._unread: dict[object, int] = {}
        self.calls, self.services = 0, set[str]()
        text = "Requests to the proxy: recorded, relayed, refused, unreachable, or unrecorded under too much load."
        self._requests = Counter("lanescope_proxy_requests", text, ["outcome"], registry=registry)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=_NEVER_ADDED,
            max_field_size=2**16,
        )

    async def close(self, seconds: float) -> None:
        await self._session.close()
        if waiting := [asyncio.wrap_future(each) for each in list(self._open)]:
            await asyncio.wait(waiting, timeout=seconds)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        upstream = self._upstreams[provider_for(request.path, request.headers)]
        if not is_own_origin(request.headers, on_loopback=True) or not request.raw_path.startswith("/"):
            return self._refuse(
                upstream, 403, "requests from other origins, or for other hosts, are refused."
            )
        if request.path == "/healthz":
            return web.Response(text="ok")
        if request.path == "/metrics":
            encode, content_type = choose_encoder(request.headers.get("accept", ""))
            return web.Response(
                body=await asyncio.to_thread(encode, self._registry), headers={"Content-Type": content_type}
            )
        if "websocket" in request.headers.get("upgrade", "").lower():
            return self._refuse(upstream, 426, "WebSockets are not relayed. Use HTTP.")
        if (body := await _read(request)) is None:
            return self._refuse(upstream, 413, "the request is over 64 MiB.")
        is_call = request.method == "POST" and request.path in CALLS
        if is_call and sum(self._unread.copy().values()) + len(body) <= BACKLOG_BYTES:
            return await self._call(request, upstream, body)
        self._requests.labels("unrecorded" if is_call else "relayed").inc()
        return await self._send(request, upstream, body)

    async def _call(self, request: web.BaseRequest, upstream: Upstream, body: bytes) -> web.StreamResponse:
        rules, caller = self._services.rules, self._caller.told(request.headers)
        waits = rules.enforce or bool(rules.ledger and caller.tenant)
        track = partial(self._track, request, upstream, caller, body)
        tracked, edit = track(fit=True, refuse=waits), None
        try:
            if waits:
                begun = asyncio.wrap_future(tracked.begun)
                begun.add_done_callback(asyncio.Future.exception)
                edit = await asyncio.wait_for(asyncio.shield(begun), PATIENCE_SECONDS)
        except BaseException as error:
            tracked.end(sent=False)
            if isinstance(error, BudgetExhausted):
                return self._refuse(upstream, 402, str(error))
            if not isinstance(error, Exception):
                raise
            tracked = track(fit=False, refuse=False)
        self.calls += 1
        self.services.add(caller.service if len(self.services) < MAX_SERVICES else "other")
        self._requests.labels("recorded").inc()
        try:
            return await self._send(request, upstream, body, tracked, edit)
        except _EditRefused:
            return await self._send(request, upstream, body, track(fit=False, refuse=False))

    def _track(
        self, request: web.BaseRequest, upstream: Upstream, caller: Caller, body: bytes, **options: bool
    ) -> _Tracked:
        exchange = Exchange(self._services, caller, upstream, CALLS[request.path], time.time_ns())
        encoding = request.headers.get("content-encoding", "identity").strip().lower()
        betas = ",".join(request.headers.getall("anthropic-beta", ()))
        tracked = _Tracked(
            self._urgent if options["refuse"] else self._in_order,
            exchange,
            partial(exchange.begin, body, encoding, betas, **options),
        )
        self._open.add(tracked.ended)
        self._unread[tracked.begun] = len(body)
        tracked.ended.add_done_callback(self._open.discard)
        tracked.begun.add_done_callback(self._unread.pop)
        return tracked

    async def _send(
        self,
        request: web.BaseRequest,
        upstream: Upstream,
        body: bytes,
        tracked: _Tracked | None = None,
        edit: Edit | None = None,
    ) -> web.StreamResponse:
        headers = _end_to_end(
            request.headers, "host", "content-length", "expect", *["content-encoding"] * bool(edit)
        )
        headers.update(edit.headers if edit else {})
        response, answer, failure = web.StreamResponse(), None, None
        try:
            async with self._session.request(
                request.method,
                URL(upstream.url(request.raw_path), encoded=True),
                headers=headers,
                data=(edit.body if edit else body) or None,
                allow_redirects=False,
                proxy=upstream.via,
            ) as reply:
                answer = Answer(reply.status, reply.headers) if tracked else None
                if answer and edit and reply.status in (400, 422):
                    answer.feed(await reply.read())
                    raise _EditRefused
                response = web.StreamResponse(
                    status=reply.status, reason=reply.reason, headers=_end_to_end(reply.headers)
                )
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    if answer:
                        answer.feed(chunk)
                    await response.write(chunk)
        except (aiohttp.ClientError, OSError) as error:
            failure = _as_recorded(error, hung_up=request.transport is None or request.transport.is_closing())
            if not response.prepared:
                return self._refuse(
                    upstream, 502, f"{upstream.address} cannot be reached ({type(error).__name__})."
                )
            if request.transport:
                request.transport.close()  # Without the last chunk, so that the client sees that the answer was cut.
        except asyncio.CancelledError:
            failure = asyncio.CancelledError()
            raise
        finally:
            if tracked:
                tracked.end(answer, failure)
        return response

    def _refuse(self, upstream: Upstream, status: int, message: str) -> web.Response:
        self._requests.labels("unreachable" if status == 502 else "refused").inc()
        headers = {} if status == 502 else {"x-should-retry": "false"}
        return web.json_response(upstream.error(status, message), status=status, headers=headers)


async def _read(request: web.BaseRequest) -> bytes | None:
    """None if it is too large."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return None
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    async for chunk in request.content.iter_any():
        if (size := size + len(chunk)) > MAX_BODY_BYTES:
            return None
        chunks.append(chunk)
    return b"".join(chunks)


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
    never_sent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    return ConnectionRefusedError() if never_sent else ConnectionError()
