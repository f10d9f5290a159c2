"""Keeps open the calls whose responses the provider writes in the background, until the client sees them end."""

import time

from lanescope.host import forks
from lanescope.intercept.answers import Reply
from lanescope.intercept.exchange import Exchange

MAX_RESPONSES = 10_000


class BackgroundResponses:
    """The exchanges whose responses are still being written, by response id, oldest first."""

    def __init__(self) -> None:
        self._exchanges: dict[str, Exchange] = {}
        self._lock = forks.Lock()

    def finish_or_keep(
        self, exchange: Exchange, reply: Reply | None, error: BaseException | None, end_ns: int
    ) -> None:
        """Finish the exchange, unless its reply says that the provider goes on writing."""
        if reply is None or not _is_running(reply):
            exchange.finish(reply, error, end_ns)
            return
        with self._lock:
            same_id = self._exchanges.pop(_response_id(reply), None)
            self._exchanges[_response_id(reply)] = exchange
        if same_id:
            same_id.finish(None, None, end_ns)
        self._give_up(keep=MAX_RESPONSES)

    def see(self, reply: Reply, end_ns: int) -> None:
        """Finish a call, if this answer to the client's polling shows that it has ended."""
        if _is_running(reply):
            return
        with self._lock:
            exchange = self._exchanges.pop(_response_id(reply), None)
        if exchange:
            exchange.finish(reply, None, end_ns)

    def close(self) -> None:
        self._give_up(keep=0)

    def _give_up(self, keep: int) -> None:
        """Record all but the newest `keep` calls without their usage."""
        while True:
            with self._lock:
                if len(self._exchanges) <= keep:
                    return
                oldest = self._exchanges.pop(next(iter(self._exchanges)))
            oldest.finish(None, None, time.time_ns())


def _response_id(reply: Reply) -> str:
    return str(reply.response.get("id"))


def _is_running(reply: Reply) -> bool:
    response = reply.response
    return bool(response.get("background")) and response.get("status") in ("queued", "in_progress")
