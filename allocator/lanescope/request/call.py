"""The block around one provider call: its span, its usage, and the budgets that pay for it."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from msgspec import Struct
from opentelemetry import context as otel_context
from opentelemetry import trace

from lanescope.errors import LanescopeError
from lanescope.providers import reports
from lanescope.providers.streams import StreamReader
from lanescope.providers.usage import Usage
from lanescope.request.prepared import OpenCall, OutgoingRequest
from lanescope.spend.charges import Charges
from lanescope.spend.holds import in_thread
from lanescope.telemetry.emitter import guard, span_id
from lanescope.telemetry.records import CallRecord
from lanescope.telemetry.summaries import describe_pass, describe_usage

if TYPE_CHECKING:
    from lanescope.spend import RunBudget

T = TypeVar("T")
_NEVER_CONNECTED = {"ConnectError", "ConnectTimeout", "ConnectionRefusedError", "EndpointConnectionError"}
# A request that gets one of these statuses is not billed. One that timed out (408, 499) may have been.
_REFUSAL_STATUSES = {*range(400, 499), 503, 529} - {408}
_MAX_CAUSE_DEPTH = 10


class Relayed(Struct):
    """The times and the caller of a proxied call. The proxy records a call later, so it passes these in."""

    start_ns: int | None = None
    end_ns: int | None = None
    agent: str | None = None
    parent_conversation: str | None = None


class Call:
    """The `with` block around one attempt to call the provider. `Context.call` makes it.

    Entering it holds the worst-case cost on the budgets and starts the span. Leaving it ends the span, and
    settles or releases the hold. Use a new Call for each attempt.
    """

    id: str | None  # For `Budgeter.score`. None when tracing is off.

    def __init__(
        self,
        outgoing: OutgoingRequest,
        provider: str,
        model: str,
        run: "RunBudget | None",
        tenant: str | None,
        relayed: Relayed | None = None,
    ) -> None:
        self._relayed = relayed or Relayed()
        self._outgoing = outgoing
        self._emitter = outgoing.shared.emitter
        self._record = CallRecord(provider=provider, model=model, tenant=tenant)
        self._record.agent = self._relayed.agent
        self._record.parent_conversation = self._relayed.parent_conversation
        self._open = OpenCall(provider=provider, model=model, on_render=self._renew_hold)
        self._blocking = True
        self._charges = None
        if run is not None or tenant is not None:
            self._charges = Charges(outgoing.shared.ledger, run, tenant, provider, model)
        self._usage = Usage()
        self._stream: StreamReader | None = None
        self._sent = True
        self.id = None

    @property
    def usage(self) -> Usage:
        """The usage that has been reported so far."""
        if self._stream is not None:
            with guard:
                return Usage._of(self._stream.fields())
        return self._usage

    def record(self, response: T, *, api: str | None = None) -> T:
        """Take the usage from a response, or from a Usage. Returns its argument."""
        self._stream = None
        if isinstance(response, Usage):
            self._usage = response
            return response
        body = reports.as_dict(response)
        reports.check_api(api)
        with guard:  # A provider's odd usage must not cost the application its answer.
            self._usage = Usage.from_response(body, api=api)
        if error := body.get("error"):
            self._record.error = "context_overflow" if reports.is_overflow(error) else "provider_error"
        return response

    @overload
    def stream(self, events: AsyncIterable[T], *, api: str | None = None) -> AsyncIterator[T]: ...
    @overload
    def stream(self, events: Iterable[T], *, api: str | None = None) -> Iterator[T]: ...
    def stream(self, events: Any, *, api: str | None = None) -> Any:
        """Pass a stream's events through, taking the usage from them. Read it inside the block."""
        reader = StreamReader(api)
        self._stream = reader

        def observe(event: T) -> T:
            with guard:
                reader.feed(event)
            return event

        if isinstance(events, AsyncIterable):
            return (observe(event) async for event in events)
        return map(observe, events)

    def score(self, value: float, *, name: str = "quality") -> None:
        """Rate this call. Higher is better."""
        self._outgoing.shared.score(self.id, value, name)

    def not_sent(self) -> None:
        """Say that the request never went out, so that it costs nothing and is not counted as a call."""
        self._sent = False

    def __enter__(self) -> Self:
        if self._charges:
            self._hold()
        return self._start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._end(error)
        if self._charges:
            self._settle(error)

    async def __aenter__(self) -> Self:
        self._blocking = False
        if self._charges:
            await in_thread(self._hold, undo=lambda _: self._release())
        return self._start()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end(error)
        if self._charges:
            await in_thread(lambda: self._settle(error))

    def _start(self) -> Self:
        self._span = self._emitter.start(CallRecord, self._outgoing.span, self._relayed.start_ns)
        self._token = None
        self._outgoing.open_calls.append(self._open)
        with guard:
            self.id = span_id(self._span)
            self._token = otel_context.attach(trace.set_span_in_context(self._span))
        return self

    def _end(self, error: BaseException | None) -> None:
        usage = self.usage
        record = self._record
        self._outgoing.open_calls.remove(self._open)
        with guard:
            if self._token is not None:
                otel_context.detach(self._token)
        if usage == Usage() and error is not None and self._outgoing.needs_rendering:
            self._sent = False
        if not self._sent:
            return  # A span that is never ended is never exported.
        with guard:
            self._outgoing.describe(record)
            describe_usage(record, usage)
            record.error = self._error_label(error)
            self._outgoing.learn(record.model, usage, final=self._usage_is_final)
        self._emitter.finish(self._span, record, end_ns=self._relayed.end_ns)
        for extra in usage.passes:
            self._emitter.emit(describe_pass(record, extra), self._span)

    @property
    def _usage_is_final(self) -> bool:
        return self._stream is None or self._stream.finished

    def _error_label(self, error: BaseException | None) -> str | None:
        """Return the error to record. It is a code or a class name, since an exception's text can quote the prompt."""
        reported = self._stream.error() if self._stream else self._record.error
        if reported == "context_overflow" or (error is not None and reports.is_overflow(error)):
            return "context_overflow"
        if isinstance(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt):
            return "cancelled"
        return reported if error is None else type(error).__name__

    def _hold(self) -> None:
        assert self._charges
        input_tokens, output_tokens = self._outgoing.worst_case(self._open.model)
        self._held_tokens = input_tokens + output_tokens
        self._held_cache_seconds = self._outgoing.cache_seconds
        try:
            self._charges.hold(input_tokens, output_tokens, self._held_cache_seconds)
        except LanescopeError:
            self._report_spend()
            self._sent = False
            raise

    def _renew_hold(self) -> None:
        """Hold again if the request, rendered inside the block, may cost more than what was held.

        Under `async with`, waiting for the ledger here would block the event loop, so the hold stays as it is.
        The call is still charged in full when it ends.
        """
        if not (self._charges and self._blocking):
            return
        larger = sum(self._outgoing.worst_case(self._open.model)) > self._held_tokens
        if larger or self._outgoing.cache_seconds != self._held_cache_seconds:
            self._charges.release()
            self._hold()

    def _release(self) -> None:
        assert self._charges
        self._charges.release()

    def _settle(self, error: BaseException | None) -> None:
        assert self._charges
        usage = self.usage
        if usage == Usage() and self._was_not_billed(error):
            self._charges.release()
        else:
            self._charges.settle(usage if self._usage_is_final else Usage())
        self._report_spend()

    def _was_not_billed(self, error: BaseException | None) -> bool:
        if not self._sent or _never_served(error):
            return True
        # An error that came as the body of a plain response is a refusal too.
        return bool(self._record.error) and not error and not self._stream

    def _report_spend(self) -> None:
        assert self._charges
        for record in self._charges.records():
            record.allocation_id = span_id(self._outgoing.span)
            record.policy_release = self._outgoing.release
            self._emitter.emit(record, self._outgoing.span)


def _never_served(error: BaseException | None) -> bool:
    """Return whether the request was refused, or never reached the provider.

    After a timeout or a gateway's error this is false, because the request may have been billed.
    """
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            return False
        with guard:
            status = _status(error)
            if (
                type(error).__name__ in _NEVER_CONNECTED
                or status in _REFUSAL_STATUSES
                or reports.is_overflow(error)
            ):
                return True
        error = error.__cause__
    return False


def _status(error: BaseException) -> object:
    """Return the HTTP status of an SDK's exception, wherever that SDK keeps it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's.
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return (
        getattr(error, "status_code", None)
        or getattr(response, "status_code", None)
        or getattr(error, "code", None)
    )
