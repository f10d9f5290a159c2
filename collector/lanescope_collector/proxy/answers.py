"""Keeps what a passing answer says of its usage. It never raises: an answer that cannot be read has no usage."""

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

# Most of a stream is pieces of text, which are passed over unparsed.
_TELLING = re.compile(
    rb'"usage": ?\{|"finish_reason": ?"|"error"|"message_|"content_block_start"|"response\.(completed|incomplete|failed)"'
).search
_DECODERS: dict[str, Callable[[], Callable[[bytes], bytes]]] = {
    "identity": lambda: bytes,
    "gzip": lambda: zlib.decompressobj(47).decompress,
    "deflate": lambda: zlib.decompressobj(47).decompress,
    "br": lambda: brotli.Decompressor().process,
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj().decompress,
}
FIRST_EVENTS = 4
LAST_EVENTS = 64


class Answer:
    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self._status = status
        # ChatGPT's backend streams with no Content-Type. There, an answer that is not JSON is a stream.
        content_type = headers.get("content-type")
        self._is_stream = None if content_type is None else "text/event-stream" in content_type
        decoder = _DECODERS.get(headers.get("content-encoding", "identity").strip().lower())
        self._decode = decoder() if decoder else None
        self._pending = bytearray()
        self._first: list[bytes] = []
        self._last: deque[bytes] = deque(maxlen=LAST_EVENTS)

    def feed(self, chunk: bytes) -> None:
        if (decode := self._decode) is None:
            return
        self._decode = None
        with guard:
            self._pending += (data := decode(chunk))
            if self._is_stream is None and self._pending.strip():
                self._is_stream = not self._pending.lstrip().startswith(b"{")
            if self._is_stream and b"\n" in data:
                *lines, self._pending = self._pending.split(b"\n")
                for line in (bytes(line[5:]) for line in lines if line.startswith(b"data:")):
                    if len(self._first) < FIRST_EVENTS:
                        self._first.append(line)
                    elif _TELLING(line):
                        self._last.append(line)
            self._decode = decode if len(self._pending) <= MAX_BODY_BYTES else None

    def reply(self) -> Reply:
        if not self._is_stream:
            return Reply(self._status, _parsed(self._pending))
        lines = [*self._first, *self._last, bytes(self._pending).removeprefix(b"data:")]
        events = list(filter(None, map(_parsed, lines)))
        # An error can come as plain JSON, whatever the Content-Type says.
        return Reply(self._status, _parsed(self._pending), events)


def _parsed(data: bytes | bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}
