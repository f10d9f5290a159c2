"""Decompression that stops at a stated size, however far a body would expand."""

import gzip
import io
import zlib
from typing import IO, cast

import zstandard

from lanescope_collector.ingest.spans import Malformed

MAX_BODY_BYTES = 64 * 2**20
ERRORS = (OSError, EOFError, zlib.error, zstandard.ZstdError)
ENCODINGS = ("identity", "gzip", "deflate", "zstd")


class TooLarge(Malformed):
    def __init__(self, over: str = "is over 64 MiB once decompressed") -> None:
        super().__init__(over)

    def __str__(self) -> str:
        return f"the request {self.args[0]}. Send smaller batches"


def encoding_of(head: bytes) -> str:
    return (
        "gzip"
        if head.startswith(b"\x1f\x8b")
        else "zstd"
        if head.startswith(b"\x28\xb5\x2f\xfd")
        else "identity"
    )


def opened(stream: IO[bytes], encoding: str) -> IO[bytes]:
    if encoding == "gzip":
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream))
    return cast(IO[bytes], _Zstd(stream)) if encoding == "zstd" else stream


def decompress(body: bytes, encoding: str) -> bytes:
    try:
        if encoding == "deflate":
            data = (inflater := zlib.decompressobj()).decompress(body, MAX_BODY_BYTES + 1)
            if not inflater.eof and len(data) <= MAX_BODY_BYTES:
                raise EOFError
        else:
            data = io.BufferedReader(opened(io.BytesIO(body), encoding)).read(MAX_BODY_BYTES + 1)  # type: ignore[type-var]
    except ERRORS:
        raise Malformed(f"the body is not valid {encoding}") from None
    if len(data) > MAX_BODY_BYTES:
        raise TooLarge
    return data


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a complete one."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._unused = b""
        self._ready = io.BytesIO()
        self._frame: zstandard.ZstdDecompressionObj | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "bytearray | memoryview") -> int:  # type: ignore[override]
        while not (count := self._ready.readinto(buffer)):
            # zstd can expand 32,000 times, so the input is taken in small steps.
            if not (data := self._unused or self._stream.read(1024)):
                if self._frame:
                    raise EOFError("the zstd data ends in the middle of a frame")
                return 0
            self._frame = self._frame or zstandard.ZstdDecompressor().decompressobj()
            self._ready = io.BytesIO(self._frame.decompress(data))
            self._unused = b""
            if self._frame.eof:
                self._unused = self._frame.unused_data
                self._frame = None
        return count
