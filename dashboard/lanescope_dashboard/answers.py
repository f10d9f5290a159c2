"""The dashboard's cache. It can serve the last answer to a question while it computes the next."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct, field

MAX_QUESTIONS = 48
# A caller waits this long for a new answer before it is served the last one.
WAIT_SECONDS = 0.25


class CachedAnswer(Struct, frozen=True):
    """One computation of an answer, which may still be running."""

    version: object  # The version of the store that it reads.
    began: datetime
    deadline: float  # The monotonic time until which callers wait, if they could use an older answer.
    result: Future[Any] = field(default_factory=Future)

    @property
    def succeeded(self) -> bool:
        return self.result.done() and self.result.exception() is None


class _Question(Struct):
    """The answers for one key. `last_good` has always succeeded, while `newest` may be running or have failed."""

    newest: CachedAnswer | None = None
    last_good: CachedAnswer | None = None


class AnswerCache:
    """A thread-safe cache of the most recently asked questions. Each has at most one computation running."""

    def __init__(self) -> None:
        self._questions: OrderedDict[str, _Question] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str, version: object, work: Callable[[], Any], *, may_be_old: bool) -> CachedAnswer:
        """Return a finished answer, whose result is what `work` returned or raised.

        With `may_be_old`, the answer may be for an earlier version of the store.
        """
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
        """Start a computation if one is needed, and return the newest answer and the last good one."""
        with self._lock:
            question = self._questions.setdefault(key, _Question())
            self._questions.move_to_end(key)
            if len(self._questions) > MAX_QUESTIONS:
                self._questions.popitem(last=False)
            newest = question.newest
            if newest and newest.succeeded:
                question.last_good = newest
            if newest is None or _needs_recomputing(newest, version):
                newest = _start(version, work)
                question.newest = newest
            return newest, question.last_good


def _needs_recomputing(answer: CachedAnswer, version: object) -> bool:
    if not answer.result.done():
        return False
    return not answer.succeeded or answer.version != version


def _start(version: object, work: Callable[[], Any]) -> CachedAnswer:
    answer = CachedAnswer(version=version, began=datetime.now(UTC), deadline=time.monotonic() + WAIT_SECONDS)
    threading.Thread(target=_compute, args=(answer.result, work), daemon=True).start()
    return answer


def _compute(result: Future[Any], work: Callable[[], Any]) -> None:
    try:
        result.set_result(work())
    except BaseException as error:
        result.set_exception(error)
