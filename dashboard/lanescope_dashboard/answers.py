"""The one cache. It can serve the last answer to a question while it works out the next."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, field

MAX_QUESTIONS = 48
WAIT_SECONDS = 0.25  # For a new answer, before the last one is served.


class CachedAnswer(Struct, frozen=True):
    version: object  # Of the store.
    began: datetime
    deadline: float
    result: Future[Any] = field(default_factory=Future)

    @property
    def is_good(self) -> bool:
        return self.result.done() and self.result.exception() is None


class _Question(Struct):
    newest: CachedAnswer | None = None
    last_good: CachedAnswer | None = None


class AnswerCache:
    """Safe to share between threads. A question is worked on by one at a time."""

    def __init__(self) -> None:
        self._questions: OrderedDict[str, _Question] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str, version: object, work: Callable[[], Any], *, may_be_old: bool) -> CachedAnswer:
        """A finished answer. Its result raises what `work` raised."""
        while True:
            newest, last_good = self._ask(key, version, work)
            if may_be_old and last_good:
                wait([newest.result], timeout=max(0, newest.deadline - time.monotonic()))
                return newest if newest.result.done() else last_good
            wait([newest.result])
            if newest.version == version:
                return newest

    def forget(self) -> None:
        with self._lock:
            self._questions.clear()

    def _ask(
        self, key: str, version: object, work: Callable[[], Any]
    ) -> tuple[CachedAnswer, CachedAnswer | None]:
        with self._lock:
            question = self._questions.setdefault(key, _Question())
            self._questions.move_to_end(key)
            if len(self._questions) > MAX_QUESTIONS:
                self._questions.popitem(last=False)
            newest = question.newest
            if newest and newest.is_good:
                question.last_good = newest
            if newest is None or (
                newest.result.done() and not (newest.is_good and newest.version == version)
            ):
                newest = question.newest = CachedAnswer(
                    version, datetime.now(UTC), time.monotonic() + WAIT_SECONDS
                )
                threading.Thread(target=_work_out, args=(newest.result, work), daemon=True).start()
            return newest, question.last_good


def _work_out(result: Future[Any], work: Callable[[], Any]) -> None:
    try:
        result.set_result(work())
    except BaseException as error:
        result.set_exception(error)
