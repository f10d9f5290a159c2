"""HTTP transports that fit and record a client's model calls, and send them with the client's own HTTP client."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2

from lanescope.intercept.answers import Answer
from lanescope.intercept.attempts import Attempts, ahold, hold
from lanescope.intercept.endpoints import endpoint_of, is_stored_response_path
from lanescope.intercept.exchange import Exchange

# The original client decodes the answer, so these headers no longer describe it.
_ENCODING_HEADERS = (b"content-encoding", b"content-length")


class Transport(httpx2.BaseTransport):
    """Sends through `original`, which keeps its proxies, certificates, hooks and connections, and is never closed."""

    def __init__(self, attempts: Attempts, original: httpx2.Client) -> None:
        self._attempts = attempts
        self._original = original

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = None
        if endpoint := endpoint_of(request.method, request.url.path):
            exchange = self._attempts.open(endpoint, request.url.host, request.headers, request.read())
            hold(exchange)
        try:
            response = self._original.send(_outgoing(self._original, request, exchange), stream=True)
        except BaseException as error:
            self._attempts.end(exchange, None, error)
            raise
        observer = _Observer(self._attempts, request, exchange, response)
        return _relayed(response, _Body(response, observer))


class AsyncTransport(httpx2.AsyncBaseTransport):
    """The same as `Transport`, for an async client."""

    def __init__(self, attempts: Attempts, original: httpx2.AsyncClient) -> None:
        self._attempts = attempts
        self._original = original

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = None
        if endpoint := endpoint_of(request.method, request.url.path):
            exchange = self._attempts.open(endpoint, request.url.host, request.headers, await request.aread())
            await ahold(exchange)
        try:
            response = await self._original.send(_outgoing(self._original, request, exchange), stream=True)
        except BaseException as error:
            await self._attempts.aend(exchange, None, error)
            raise
        observer = _Observer(self._attempts, request, exchange, response)
        return _relayed(response, _AsyncBody(response, observer))


class _Observer:
    """Reads one answer as it passes, and ends its attempt once: at its end, or when it is closed or dropped."""

    def __init__(
        self,
        attempts: Attempts,
        request: httpx2.Request,
        exchange: Exchange | None,
        response: httpx2.Response,
    ) -> None:
        self._attempts = attempts
        self._exchange = exchange
        self._answer = Answer(response.status_code, response.headers)
        self.abandon = weakref.finalize(self, attempts.end_abandoned, exchange, self._answer)
        if exchange is None and not is_stored_response_path(request.url.path):
            self.abandon.detach()

    def feed(self, chunk: bytes) -> None:
        if self.abandon.alive:
            self._answer.feed(chunk)

    def end(self, error: BaseException | None) -> None:
        if self.abandon.detach():
            self._attempts.end(self._exchange, self._answer, error)

    async def aend(self, error: BaseException | None) -> None:
        if self.abandon.detach():
            await self._attempts.aend(self._exchange, self._answer, error)


class _Body(httpx2.SyncByteStream):
    def __init__(self, response: httpx2.Response, observer: _Observer) -> None:
        self._response = response
        self._observer = observer
        # An SDK may read on from a second iterator, to drain the connection after the last event.
        self._chunks = response.iter_bytes()

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._chunks:
                self._observer.feed(chunk)
                yield chunk
        except Exception as error:
            self._observer.end(error)
            raise
        self._observer.end(None)

    def close(self) -> None:
        self._response.close()
        self._observer.abandon()


class _AsyncBody(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response, observer: _Observer) -> None:
        self._response = response
        self._observer = observer
        self._chunks = response.aiter_bytes()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._chunks:
                self._observer.feed(chunk)
                yield chunk
        except (Exception, asyncio.CancelledError) as error:
            await self._observer.aend(error)
            raise
        await self._observer.aend(None)

    async def aclose(self) -> None:
        try:
            await self._response.aclose()
        finally:
            await self._observer.aend(asyncio.CancelledError())


def _outgoing(
    original: httpx2.Client | httpx2.AsyncClient, request: httpx2.Request, exchange: Exchange | None
) -> httpx2.Request:
    """Return the request to send. The original client builds it, so that it adds its own headers and cookies."""
    headers = request.headers.copy()
    content: Any
    if exchange and exchange.edit:
        content = exchange.edit.body
        headers.update(exchange.edit.headers)
        headers.pop("content-length", None)
    elif isinstance(request.stream, httpx2.ByteStream):
        content = request.read()
    else:
        # This is an upload, which is passed on without being held in memory.
        stream: Any = request.stream
        content = aiter(stream) if hasattr(original, "aclose") else iter(stream)
    return original.build_request(
        request.method, str(request.url), headers=headers.raw, content=content, extensions=request.extensions
    )


def _relayed(response: httpx2.Response, body: _Body | _AsyncBody) -> httpx2.Response:
    headers = response.headers.raw
    if "content-encoding" in response.headers:
        headers = [(name, value) for name, value in headers if name.lower() not in _ENCODING_HEADERS]
    return httpx2.Response(response.status_code, headers=headers, stream=body, extensions=response.extensions)
