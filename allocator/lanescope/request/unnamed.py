"""Tells which requests are one conversation when the application names none, so that a rollout keeps them in one arm.

A history is known by its ending: a hash of its last two messages. That survives a client that trims its oldest ones.
"""

import secrets
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

from msgspec import Struct

from lanescope.content.receipts import message_identity
from lanescope.content.wire import plain_copy
from lanescope.host import forks
from lanescope.prompts.messages import read_any
from lanescope.prompts.parts import Message
from lanescope.telemetry.records import JOINED_MIDWAY

MAX_ENDINGS = 50_000
MAX_TWINS = 256  # Of the requests that end in the same words, this many of the latest are kept.
# This allows for retries and side calls. Without a limit, all chats that start from one prepared history would share an arm.
MAX_CONTINUATIONS = 5


class _EarlierRequest(Struct, gc=False):
    conversation: str
    is_first: bool  # It began its conversation.
    continuations: int = 0


class UnnamedConversations:
    """Names a conversation at its first request, and knows each later one by the request that it continues."""

    def __init__(self) -> None:
        self._by_ending: OrderedDict[int, list[_EarlierRequest]] = OrderedDict()
        self._lock = forks.Lock()

    def name_of(self, tenant: str | None, messages: Sequence[Any]) -> str | None:
        """Return the name of this request's conversation, or None if it has only instructions."""
        endings = _endings(tenant, messages)
        own_ending = next(endings, None)
        if own_ending is None:
            return None
        known_ending = next((ending for ending in endings if ending in self._by_ending), None)
        with self._lock:
            continued = self._take(known_ending)
            if continued is None and self._is_retry(own_ending):
                continued = self._by_ending[own_ending][-1]
                continued.continuations += 1
                return continued.conversation
            name = continued.conversation if continued else _new_name(messages)
            self._remember(own_ending, _EarlierRequest(name, is_first=continued is None))
        return name

    def _is_retry(self, ending: int) -> bool:
        """Return whether a request with this ending repeats one. Two first requests may only have opened alike."""
        if ending not in self._by_ending:
            return False
        latest = self._by_ending[ending][-1]
        return not latest.is_first and latest.continuations < MAX_CONTINUATIONS

    def _take(self, ending: int | None) -> _EarlierRequest | None:
        """Return the latest request with this ending, if there is one."""
        if ending is None or ending not in self._by_ending:
            return None
        twins = self._by_ending[ending]
        latest = twins[-1]
        latest.continuations += 1
        # Many conversations open with the same words, and each must get an arm of its own.
        if latest.is_first or len(twins) > 1 or latest.continuations >= MAX_CONTINUATIONS:
            twins.pop()
        if not twins:
            del self._by_ending[ending]
        return latest

    def _remember(self, ending: int, request: _EarlierRequest) -> None:
        twins = self._by_ending.setdefault(ending, [])
        twins.append(request)
        del twins[:-MAX_TWINS]
        self._by_ending.move_to_end(ending)
        if len(self._by_ending) > MAX_ENDINGS:
            self._by_ending.popitem(last=False)


def _new_name(messages: Sequence[Any]) -> str:
    """Return a name that also says whether the conversation's start was seen, which `rollout status` needs to know."""
    has_answers = any(message.role == "assistant" for message in _latest_first(messages))
    prefix = JOINED_MIDWAY if has_answers else "unnamed-"
    return prefix + secrets.token_hex(8)


def _endings(tenant: str | None, messages: Sequence[Any]) -> Iterator[int]:
    """Yield the ending of the history, and then of each shorter one."""
    # Instructions are left out, because they often hold something that changes, such as the time.
    identities = (
        message_identity(message) for message in _latest_first(messages) if message.role != "system"
    )
    for last, before in pairwise(chain(identities, [None])):
        yield hash((tenant, before, last))


def _latest_first(messages: Sequence[Any]) -> Iterator[Message]:
    """Read the messages only as they are needed, since the last few nearly always do."""
    for message in reversed(messages):
        yield read_any(plain_copy(message))
