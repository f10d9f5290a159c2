"""Collects the usage from an answer as it is relayed. It never raises: an unreadable answer has no usage."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from lanescope.content.wire import Json
from lanescope.providers.written import written_tokens
from lanescope.telemetry.emitter import guard

# Most of a stream is pieces of text, which are skipped unparsed. This matches the other events.
_is_informative = re.compile(
    rb'"usage": ?\{|"finish_reason": ?"|"error"|"message_|"content_block_start"|"response\.(completed|incomplete|failed)"'
).search
MAX_ANSWER_BYTES = 64 * 2**20
FIRST_EVENTS = 4
LAST_EVENTS = 64
Decode = Callable[[bytes], bytes]


class Reply(Struct, frozen=True):
    """The provider's answer to an intercepted request."""

    status: int
    body: Json = {}
    events: list[Json] | None = None  # Set for a stream.
    written_tokens: int | None = None  # An estimate of its text. None if it could not be read.
    is_done: bool = False  # A Chat stream has sent its last line.

    @property
    def response(self) -> Json:
        """The body, or the last state of it that a Responses stream gave."""
        states = [event["response"] for event in self.events or () if isinstance(event.get("response"), dict)]
        return states[-1] if states else self.body


class Answer:
    """Keeps an answer's whole body or, for a stream, its first events and its last informative ones.

    `_decode` is None once the answer is unreadable or too large, and later chunks are then ignored.
    """

    def __init__(self, status: int, headers: Mapping[str, str], decode: Decode | None = bytes) -> None:
        """`decode` undoes the content encoding, a chunk at a time. It is None for an unknown encoding."""
        self._status = status
        # ChatGPT's backend streams with no Content-Type. There, an answer that is not JSON is a stream.
        content_type = headers.get("content-type")
        self._is_stream = None if content_type is None else "text/event-stream" in content_type
        self._decode = decode
        self._pending = bytearray()
        self._first_events: list[bytes] = []
        self._last_events: deque[bytes] = deque(maxlen=LAST_EVENTS)
        self._written_tokens = 0
        self._is_done = False

    def feed(self, chunk: bytes) -> None:
        decode = self._decode
        if decode is None:
            return
        # The guard swallows any error, so the decoder is put back only if the block reaches its end.
        self._decode = None
        with guard:
            data = decode(chunk)
            self._pending += data
            if self._is_stream is None and self._pending.strip():
                self._is_stream = not self._pending.lstrip().startswith(b"{")
            if self._is_stream and b"\n" in data:
                *lines, self._pending = self._pending.split(b"\n")
                for line in lines:
                    if line.startswith(b"data:"):
                        self._take_event(bytes(line.removeprefix(b"data:")))
            if len(self._pending) <= MAX_ANSWER_BYTES:
                self._decode = decode

    def reply(self) -> Reply:
        # An error can come as plain JSON, whatever the Content-Type says.
        body = _parsed(self._pending)
        if not self._is_stream:
            return Reply(self._status, body, written_tokens=written_tokens(self._pending) if body else None)
        lines = [*self._first_events, *self._last_events, bytes(self._pending).removeprefix(b"data:")]
        return Reply(
            self._status,
            body,
            events=[event for event in map(_parsed, lines) if event],
            written_tokens=self._written_tokens if self._decode else None,
            is_done=self._is_done,
        )

    def _take_event(self, event: bytes) -> None:
        self._written_tokens += written_tokens(event)
        self._is_done = event.strip() == b"[DONE]"
        if len(self._first_events) < FIRST_EVENTS:
            self._first_events.append(event)
        elif _is_informative(event):
            self._last_events.append(event)


def _parsed(data: bytes | bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}
