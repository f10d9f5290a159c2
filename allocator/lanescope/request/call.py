"""The block around one provider call: its span, its usage, and the budgets that pay for it."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar, overload

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from opentelemetry import context as otel_context
from opentelemetry import trace

from lanescope.errors import LanescopeError
from lanescope.providers import reports
from lanescope.providers.overflows import is_overflow
from lanescope.providers.streams import StreamReader
from lanescope.providers.usage import Usage
from lanescope.providers.written import written_tokens
from lanescope.request.billing import never_served, unseen_answer_tokens
from lanescope.request.prepared import OpenCall, OutgoingRequest
from lanescope.spend.charges import Charges
from lanescope.spend.holds import BudgetExhausted, in_thread
from lanescope.spend.pricing import Pricing
from lanescope.spend.run import RunBudget
from lanescope.telemetry.emitter import guard, span_id
from lanescope.telemetry.records import CallRecord
from lanescope.telemetry.summaries import describe_pass, describe_usage

T = TypeVar("T")
# Under `async with`, a request that is not rendered yet holds this much more input, for what rendering adds.
_HEADROOM_SHARE = 0.25
_HEADROOM_TOKENS = 256
_MAX_BLOCKING_SECONDS = 0.25


class Relayed(Struct):
    """What an interceptor knows of a call. It records the call afterwards, so it passes these in."""

    start_ns: int | None = None
    end_ns: int | None = None
    agent: str | None = None
    parent_conversation: str | None = None
    written_tokens: int | None = None  # The estimated length of the answer that was relayed.
    will_retry: bool = False  # A refusal that is due only to open holds is a wait, and is not recorded.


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
        runs: Sequence[RunBudget],
        tenant: str | None,
        relayed: Relayed | None = None,
    ) -> None:
        self._relayed = relayed or Relayed()
        self._outgoing = outgoing
        self._emitter = outgoing.shared.emitter
        self._record = CallRecord(
            provider=provider,
            model=model,
            tenant=tenant or outgoing.origin.tenant,
            task=outgoing.origin.task,
            conversation=outgoing.origin.conversation,
            agent=self._relayed.agent,
            parent_conversation=self._relayed.parent_conversation,
        )
        outgoing.origin.describe_arm(self._record)
        self._open = OpenCall(provider=provider, model=model, on_render=self._renew_hold)
        self._is_async = False
        self._charges = None
        if runs or tenant is not None:
            pricing = Pricing(provider, model, outgoing.shared.own_prices)
            self._charges = Charges(pricing, runs, outgoing.shared.ledger, tenant)
        self._usage = Usage()
        self._stream: StreamReader | None = None
        self._written_tokens: int | None = None  # Estimated for a whole response that came without usage.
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
            if self._usage.output_tokens is None:
                self._written_tokens = written_tokens(msgspec.json.encode(body, enc_hook=str)) or None
        if error := body.get("error"):
            self._record.error = "context_overflow" if is_overflow(error) else "provider_error"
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
        self._is_async = True
        if self._charges:
            await in_thread(lambda: self._hold(with_headroom=True), undo=lambda _: self._release())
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
            self._estimate_missing_usage(error)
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
        if reported == "context_overflow" or (error is not None and is_overflow(error)):
            return "context_overflow"
        if isinstance(error, asyncio.CancelledError | GeneratorExit | KeyboardInterrupt):
            return "cancelled"
        return reported if error is None else type(error).__name__

    def _estimate_missing_usage(self, error: BaseException | None) -> None:
        """Record estimates for the counts that a billed call lacks. Its cost and its budgets both go by them."""
        usage = self.usage
        if None not in (usage.input_tokens, usage.output_tokens) or not self._was_billed(error):
            return
        is_limited = self._charges is not None and self._charges.is_limited
        answer_length = self._answer_length
        # Without an answer to go by, the cost is unknown. A budget must still be charged something.
        if not is_limited and not answer_length:
            return
        size = self._outgoing.call_size(self._open.provider, self._open.model)
        if usage.input_tokens is None:
            self._record.estimated_input_tokens = size.input_tokens
        if usage.output_tokens is None:
            self._record.estimated_output_tokens = (
                unseen_answer_tokens(size) if answer_length is None else answer_length
            )

    @property
    def _answer_length(self) -> int | None:
        """The estimated tokens in the answer's text, or None if no answer was seen."""
        if self._relayed.written_tokens is not None:
            return self._relayed.written_tokens
        return self._stream.written_tokens if self._stream else self._written_tokens

    def _was_billed(self, error: BaseException | None) -> bool:
        if self.usage != Usage():
            return True
        if not self._sent or never_served(error):
            return False
        # A provider can refuse in the body of a response with a good status, or in the first event of a stream.
        reported = self._stream.error() if self._stream else self._record.error
        was_refused = reported in ("provider_error", "context_overflow")
        return bool(self._answer_length) or not was_refused

    def _hold(self, *, with_headroom: bool = False) -> None:
        assert self._charges
        size = self._outgoing.call_size(self._open.provider, self._open.model)
        if with_headroom and self._outgoing.needs_rendering:
            headroom = int(_HEADROOM_SHARE * size.input_tokens) + _HEADROOM_TOKENS
            size = replace(size, max_input_tokens=size.max_input_tokens + headroom)
        try:
            self._charges.hold(size)
        except LanescopeError as error:
            self._sent = False
            is_wait = self._relayed.will_retry and isinstance(error, BudgetExhausted) and error.retryable
            if not is_wait:
                self._report_spend()
            raise

    def _renew_hold(self) -> None:
        """Hold again if the request, rendered inside the block, may cost more than what was held.

        Under `async with`, this blocks the event loop, which the headroom makes rare. A ledger that is stuck is not
        waited for there, if the request fits the balance that it last gave. The call is still charged in full.
        """
        if not self._charges:
            return
        size = self._outgoing.call_size(self._open.provider, self._open.model)
        if self._charges.covers(size):
            return
        may_skip = self._is_async and self._charges.would_admit(size)
        if may_skip and not self._charges.ledger_answers_within(_MAX_BLOCKING_SECONDS):
            return
        self._charges.release()
        self._hold()

    def _release(self) -> None:
        assert self._charges
        self._charges.release()

    def _settle(self, error: BaseException | None) -> None:
        assert self._charges
        usage = self.usage
        if self._was_billed(error):
            completed = replace(
                usage,
                input_tokens=usage.input_tokens or self._record.estimated_input_tokens,
                output_tokens=usage.output_tokens or self._record.estimated_output_tokens,
            )
            self._charges.settle(completed, estimated=None in (usage.input_tokens, usage.output_tokens))
        else:
            self._charges.release()
        self._report_spend()

    def _report_spend(self) -> None:
        assert self._charges
        for record in self._charges.records():
            record.allocation_id = span_id(self._outgoing.span)
            record.policy_release = self._outgoing.release
            record.tenant = self._record.tenant
            record.task = self._record.task
            self._emitter.emit(record, self._outgoing.span)
