"""Takes each call through the allocator, on threads beside the event loop that relays it."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from opentelemetry import context as otel_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lanescope.intercept.answers import Answer
from lanescope.intercept.background import BackgroundResponses
from lanescope.intercept.exchange import Exchange
from lanescope.intercept.requests import WireRequest
from lanescope_collector.ingest.compression import decompress
from lanescope_collector.ingest.spans import Malformed
from lanescope_collector.proxy.services import Services

# These two limit the queue of requests that wait to be read.
MAX_QUEUED_BYTES = 256 * 2**20
MAX_QUEUED_FITS = 1000
USAGE_WAIT_SECONDS = 1  # How long a fit waits for the counts of answers that have already ended.
WORKERS = 4
_log = logging.getLogger("lanescope")


class Incoming(Struct, frozen=True):
    """A call as it arrived."""

    service: str
    request: WireRequest  # Its body is still encoded.
    headers: Mapping[str, str]


class Recording(Struct):
    """One attempt at a call. Give it to the recorder's `end` or `abandon`, once."""

    opened: asyncio.Task[Exchange]
    held: asyncio.Future[None] | None = None


class Recorder:
    """Records calls without blocking the event loop.

    Reading requests, holding budgets and finishing calls each have their own threads, so that a queue for one never
    delays another. A task is in `_queued_bytes` until its request is read, and in `_ending` until its call is recorded.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self.rules = services.rules
        self._readers = ThreadPoolExecutor(WORKERS)
        self._holders = ThreadPoolExecutor(WORKERS)
        self._finishers = ThreadPoolExecutor(WORKERS)
        self._queued_bytes: dict[asyncio.Task[Exchange], int] = {}
        self._ending: set[asyncio.Task[None]] = set()
        self._background = BackgroundResponses()

    @property
    def governs_calls(self) -> bool:
        return (
            self.rules.may_enforce or self.rules.ledger is not None or self.rules.conversation_limits.is_set
        )

    def must_wait(self, call: Incoming) -> bool:
        """Return whether the request must wait for the policy or for its budgets before it goes out."""
        return self._is_enforced(call) or self.is_charged(call)

    def is_charged(self, call: Incoming) -> bool:
        has_tenant_account = self.rules.ledger and call.request.caller.tenant
        return bool(has_tenant_account or call.request.scope.runs)

    def has_room(self, call: Incoming) -> bool:
        if self.must_wait(call) and len(self._queued_bytes) >= MAX_QUEUED_FITS:
            return False
        return sum(self._queued_bytes.values()) + len(call.request.body) <= MAX_QUEUED_BYTES

    def start(self, call: Incoming, refused: Exchange | None = None) -> Recording:
        """Start reading a call's request in the background. After a `refused` edit, it goes out as it came."""
        opened = asyncio.create_task(self._open(call, refused, set(self._ending)))
        self._queued_bytes[opened] = len(call.request.body)
        opened.add_done_callback(self._queued_bytes.pop)
        return Recording(opened)

    async def prepare(self, call: Incoming, recording: Recording) -> Exchange:
        """Wait for the fit, however long it takes, and for the hold. Raises if the call is not admitted."""
        exchange = await recording.opened
        if self.is_charged(call):
            hold = partial(exchange.hold, will_retry=True)
            recording.held = asyncio.get_running_loop().run_in_executor(self._holders, hold)
            await asyncio.shield(recording.held)
        return exchange

    def end(self, recording: Recording, answer: Answer | None, error: BaseException | None) -> None:
        """Record, in the background, how a request that was sent ended."""
        end_ns = time.time_ns()
        self._when_ready(recording, lambda exchange: self._finish(exchange, answer, error, end_ns))

    def abandon(self, recording: Recording) -> None:
        """Give up the recording of a request that was never sent."""
        if not recording.opened.cancel():
            self._when_ready(recording, Exchange.abandon)

    def record_refused_edit(self, call: Incoming, recording: Recording) -> None:
        self._when_ready(recording, self._services.interceptor(call.service).record_refused_edit)

    def see_response(self, answer: Answer) -> None:
        """Finish a background call, if this answer to the client's polling shows that it has ended."""
        end_ns = time.time_ns()

        async def run(ending: set[asyncio.Task[None]]) -> None:
            if ending:  # One of them may be the call that began this response.
                await asyncio.wait(ending)
            await self._on_finisher(lambda: self._background.see(answer.reply(), end_ns))

        self._start_ending_task(run(set(self._ending)))

    async def close(self, seconds: float) -> None:
        if self._ending:
            await asyncio.wait(self._ending, timeout=seconds)
        await self._on_finisher(self._background.close)

    def _is_enforced(self, call: Incoming) -> bool:
        return self.rules.may_enforce and call.request.endpoint.fits

    async def _open(
        self, call: Incoming, refused: Exchange | None, ending: set[asyncio.Task[None]]
    ) -> Exchange:
        if ending and self.rules.rollout:
            # One of them may be this conversation's last call, whose count decides what fits now.
            await asyncio.wait(ending, timeout=USAGE_WAIT_SECONDS)
        loop = asyncio.get_running_loop()
        # A fresh context keeps one request's traceparent from staying on the thread for the next.
        return await loop.run_in_executor(self._readers, contextvars.Context().run, self._read, call, refused)

    def _read(self, call: Incoming, refused: Exchange | None) -> Exchange:
        if traceparent := call.headers.get("traceparent"):
            otel_context.attach(TraceContextTextMapPropagator().extract({"traceparent": traceparent}))
        request = call.request
        encoding = call.headers.get("content-encoding", "identity").strip().lower()
        if encoding != "identity":
            with suppress(Malformed):  # The provider says what is wrong with it.
                request = replace(request, body=decompress(request.body, encoding))
        interceptor = self._services.interceptor(call.service)
        return interceptor.observe(request, refused) if refused else interceptor.open(request)

    def _finish(
        self, exchange: Exchange, answer: Answer | None, error: BaseException | None, end_ns: int
    ) -> None:
        reply = answer.reply() if answer else None
        self._background.finish_or_keep(exchange, reply, error, end_ns)

    def _when_ready(self, recording: Recording, work: Callable[[Exchange], object]) -> None:
        """Run `work` on a finisher thread, once the request has been read and any hold has been decided."""

        async def run() -> None:
            exchange = await recording.opened
            if recording.held:
                await asyncio.wait([recording.held])
            await self._on_finisher(lambda: work(exchange))

        self._start_ending_task(run())

    async def _on_finisher(self, work: Callable[[], object]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._finishers, work)

    def _start_ending_task(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._ending.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._ending.discard(task)
        if task.cancelled():
            return
        if failure := task.exception():
            # Only its class is logged, since its message could quote the prompt.
            _log.warning(
                "a call was relayed but not recorded, because recording raised %s", type(failure).__name__
            )
