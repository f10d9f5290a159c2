"""Collects the usage from an answer as it is relayed. It never raises: an unreadable answer has no usage."""

import re
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import brotli
import msgspec
import zstandard

from lanescope.intercept.exchange import Reply
from lanescope.telemetry.emitter import guard
from lanescope_collector.ingest.compression import MAX_BODY_BYTES

# Most of a stream is pieces of text, which are skipped unparsed. This matches the other events.
_is_informative = re.compile(
    rb'"usage": ?\{|"finish_reason": ?"|"error"|"message_|"content_block_start"|"response\.(completed|incomplete|failed)"'
).search
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # With this, zlib detects either header.
_DECODERS: dict[str, Callable[[], Callable[[bytes], bytes]]] = {
    "identity": lambda: bytes,
    "gzip": lambda: zlib.decompressobj(_GZIP_OR_ZLIB).decompress,
    "deflate": lambda: zlib.decompressobj(_GZIP_OR_ZLIB).decompress,
    "br": lambda: brotli.Decompressor().process,
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj().decompress,
}
FIRST_EVENTS = 4
LAST_EVENTS = 64


class Answer:
    """Keeps an answer's whole body or, for a stream, its first events and its last informative ones.

    `_decode` is None once the answer is unreadable or too large, and later chunks are then ignored.
    """

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        # ChatGPT's backend streams with no Content-Type. There, an answer that is not JSON is a stream.
        content_type = headers.get("content-type")
        self._is_stream = None if content_type is None else "text/event-stream" in content_type
        decoder = _DECODERS.get(headers.get("content-encoding", "identity").strip().lower())
        self._decode = decoder() if decoder else None
        self._pending = bytearray()
        self._first_events: list[bytes] = []
        self._last_events: deque[bytes] = deque(maxlen=LAST_EVENTS)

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
                    if not line.startswith(b"data:"):
                        continue
                    event = bytes(line.removeprefix(b"data:"))
                    if len(self._first_events) < FIRST_EVENTS:
                        self._first_events.append(event)
                    elif _is_informative(event):
                        self._last_events.append(event)
            if len(self._pending) <= MAX_BODY_BYTES:
                self._decode = decode

    def reply(self) -> Reply:
        if not self._is_stream:
            return Reply(self._status, _parsed(self._pending))
        lines = [*self._first_events, *self._last_events, bytes(self._pending).removeprefix(b"data:")]
        events = [event for event in map(_parsed, lines) if event]
        # An error can come as plain JSON, whatever the Content-Type says.
        return Reply(self._status, _parsed(self._pending), events)


def _parsed(data: bytes | bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}
