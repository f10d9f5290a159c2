"""Takes each HTTP attempt of a wrapped client through the interceptor: fit it, wait for its budgets, record it."""

import asyncio
import atexit
import threading
import time
from collections.abc import Callable, Mapping

from lanescope.errors import LanescopeError
from lanescope.host.addresses import is_loopback
from lanescope.intercept.answers import Answer
from lanescope.intercept.background import BackgroundResponses
from lanescope.intercept.endpoints import Endpoint
from lanescope.intercept.exchange import Exchange
from lanescope.intercept.interceptor import Interceptor
from lanescope.intercept.requests import Caller, WireRequest
from lanescope.request.scope import CallScope
from lanescope.spend.amounts import Amount
from lanescope.spend.holds import BudgetExhausted, in_thread
from lanescope.telemetry.emitter import guard

# A call waits for the holds of other calls for as long as they keep ending, and this long after the last one did.
WAIT_SECONDS = 60
FIRST_PAUSE_SECONDS = 0.01
LONGEST_PAUSE_SECONDS = 0.25
JOIN_SECONDS = 2


class Attempts:
    """Opens and ends the exchanges of one Budgeter's wrapped clients."""

    def __init__(self, interceptor: Interceptor, current_scope: Callable[[], CallScope]) -> None:
        self._interceptor = interceptor
        self._current_scope = current_scope
        self._background = BackgroundResponses()
        atexit.register(self._background.close)

    def open(self, endpoint: Endpoint, host: str, headers: Mapping[str, str], body: bytes) -> Exchange:
        """Fit a request, in the scope of the code that sends it."""
        if headers.get("authorization", "").startswith("AWS4-"):
            message = (
                "this client signs its requests, so they cannot be fitted. Give it an API key, or use fit."
            )
            raise LanescopeError("invalid_request", message)
        scope = self._current_scope()
        request = WireRequest(
            endpoint=endpoint,
            body=body,
            caller=Caller(
                tenant=scope.tenant,
                task=scope.task,
                conversation=scope.conversation,
                root_conversation=scope.root_conversation,
            ),
            scope=scope,
            start_ns=time.time_ns(),
            betas=headers.get("anthropic-beta", ""),
            is_local=is_loopback(host),
        )
        return self._interceptor.open(request)

    def end(self, exchange: Exchange | None, answer: Answer | None, error: BaseException | None) -> None:
        """Record and charge an attempt. With no `exchange`, it only asked how a background response is doing."""
        with guard:
            reply = answer.reply() if answer else None
            if exchange:
                self._background.finish_or_keep(exchange, reply, error, time.time_ns())
            elif reply:
                self._background.see(reply, time.time_ns())

    async def aend(
        self, exchange: Exchange | None, answer: Answer | None, error: BaseException | None
    ) -> None:
        if exchange and not exchange.charged_tenant:
            self.end(exchange, answer, error)
        else:
            await in_thread(lambda: self.end(exchange, answer, error))

    def end_abandoned(self, exchange: Exchange | None, answer: Answer) -> None:
        """Record an attempt whose answer was not read to its end.

        The garbage collector can call this at any point, even while this thread holds a lock that recording needs.
        So another thread does the work.
        """
        thread = threading.Thread(target=self.end, args=(exchange, answer, asyncio.CancelledError()))
        try:
            thread.start()
        except RuntimeError:
            # No thread can start once the interpreter is exiting.
            thread.run()
        else:
            thread.join(JOIN_SECONDS)


class _Wait:
    """One call's wait for other calls to release their holds."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._pause = FIRST_PAUSE_SECONDS
        self._available: Amount | None = None
        self._deadline = time.monotonic() + WAIT_SECONDS

    def try_to_hold(self) -> float | None:
        """Return None if the hold was placed, or else the seconds to pause before the next try."""
        will_retry = time.monotonic() < self._deadline
        try:
            self._exchange.hold(will_retry=will_retry)
        except BudgetExhausted as refusal:
            if not (refusal.retryable and will_retry):
                raise
            if refusal.available != self._available:
                self._available = refusal.available
                self._deadline = time.monotonic() + WAIT_SECONDS
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
            return self._pause
        return None


def hold(exchange: Exchange) -> None:
    """Place the call's holds, after waiting for other calls if only their holds are in the way."""
    if not exchange.is_charged:
        return
    wait = _Wait(exchange)
    while pause := wait.try_to_hold():
        time.sleep(pause)


async def ahold(exchange: Exchange) -> None:
    if not exchange.is_charged:
        return
    wait = _Wait(exchange)
    while True:
        if exchange.charged_tenant:
            pause = await in_thread(wait.try_to_hold, undo=lambda _: exchange.abandon())
        else:
            # A run's balance is in memory, so this does not block.
            pause = wait.try_to_hold()
        if pause is None:
            return
        await asyncio.sleep(pause)
