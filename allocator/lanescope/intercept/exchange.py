"""One intercepted call, from the request that is to be sent to the record of its answer."""

import asyncio
import contextvars
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.wire import Json
from lanescope.intercept.answers import Reply
from lanescope.intercept.requests import WireRequest
from lanescope.providers.usage import Usage
from lanescope.request.call import Call, Relayed
from lanescope.request.prepared import OutgoingRequest
from lanescope.spend.run import RunBudget
from lanescope.telemetry.emitter import guard


class EditedRequest(Struct, frozen=True):
    """What to send in place of the client's request."""

    body: bytes
    headers: dict[str, str]


class Exchange:
    """One intercepted call, from its request to the record of its answer.

    Call `hold` before sending, if it `is_charged`. Afterwards call `finish` or `abandon`, once. Each of these
    may run on a different thread.
    """

    def __init__(
        self,
        request: WireRequest,
        model: str,
        outgoing: OutgoingRequest,
        *,
        is_streamed: bool,
        edit: EditedRequest | None = None,
        unfitted: str | None = None,
    ) -> None:
        self.request = replace(request, body=b"")  # An answer can take minutes, and a body is large.
        self.model = model
        self.outgoing = outgoing
        self.edit = edit  # None if the client's own bytes go out.
        self.unfitted = unfitted  # The code of the error that kept an enforced policy from applying.
        self._is_streamed = is_streamed
        self._relayed = Relayed(
            start_ns=request.start_ns,
            agent=request.caller.agent,
            parent_conversation=request.caller.parent_conversation,
        )
        self._call: Call | None = None
        # A call's span is made current when it opens and must be taken off in the same context.
        self._context = contextvars.copy_context()

    @property
    def charged_tenant(self) -> str | None:
        return self.request.caller.tenant if self.outgoing.shared.ledger else None

    @property
    def is_charged(self) -> bool:
        return bool(self.request.scope.runs or self.charged_tenant)

    def hold(self, *, will_retry: bool) -> None:
        """Hold the worst-case cost on the call's budgets. If this raises, the request must not be sent.

        With `will_retry`, a refusal that is due only to other calls' holds is not recorded.
        """
        self._relayed.will_retry = will_retry
        self._call = self._context.run(self._open, self.request.scope.runs, self.charged_tenant)

    def finish(self, reply: Reply | None, error: BaseException | None, end_ns: int) -> None:
        """Record and charge the call."""
        self._relayed.end_ns = end_ns
        call = self._call or self._context.run(self._open, (), None)
        if reply and reply.status >= 300:
            # A call records its error's class name, so the class is named after the status.
            error_class = type(f"HTTP{reply.status}", (Exception,), {"status_code": reply.status})
            error = error_class(reply.body)
        elif reply and self.request.endpoint.reports_usage:
            self._relayed.written_tokens = reply.written_tokens
            self._take_usage(call, reply)
            is_complete = reply.is_done or call.usage.output_tokens is not None
            if isinstance(error, asyncio.CancelledError) and is_complete:
                error = None  # A client may hang up as soon as it has the last event.
        has_no_answer = reply is None or reply.status >= 300
        if self._is_streamed and error and has_no_answer:
            # A model stops writing when its stream is closed, so a stream that never began has no output.
            self._relayed.written_tokens = 0
        self._context.run(call.__exit__, None, error, None)

    def abandon(self) -> None:
        """Release the hold of a request that never went out."""
        if self._call:
            self._call.not_sent()
            self._context.run(self._call.__exit__, None, None, None)

    def _open(self, runs: Sequence[RunBudget], tenant: str | None) -> Call:
        provider = self.request.provider(self.model)
        call = Call(self.outgoing, provider, self.model, runs=runs, tenant=tenant, relayed=self._relayed)
        return call.__enter__()

    def _take_usage(self, call: Call, reply: Reply) -> None:
        endpoint = self.request.endpoint
        if endpoint.api and reply.events is not None:
            # The call takes the usage from the events as they are read.
            list(call.stream(reply.events, api=endpoint.api))
        elif endpoint.api:
            call.record(reply.body, api=endpoint.api)
        else:
            # The other endpoints' streams give the usage whole, in one event.
            bodies = [reply.body] if reply.events is None else reply.events
            with guard:
                last_with_usage: Json = next((body for body in reversed(bodies) if body.get("usage")), {})
                usage = Usage.from_response(last_with_usage)
                if usage.input_tokens and not endpoint.has_output:
                    usage = replace(usage, output_tokens=0)
                call.record(usage)
