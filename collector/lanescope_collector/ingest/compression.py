"""Decompression that stops at a stated size, however far a body would expand."""

import gzip
import io
import zlib
from typing import IO, Any, cast

import zstandard

from lanescope_collector.ingest.spans import Malformed

MAX_BODY_BYTES = 64 * 2**20
ERRORS = (OSError, EOFError, zlib.error, zstandard.ZstdError)
ENCODINGS = ("identity", "gzip", "deflate", "zstd")
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class TooLarge(Malformed):
    def __init__(self, over: str = "is over 64 MiB once decompressed") -> None:
        super().__init__(over)

    def __str__(self) -> str:
        return f"the request {self.args[0]}. Send smaller batches"


def encoding_of(head: bytes) -> str:
    """Return the compression that these first bytes show."""
    if head.startswith(_GZIP_MAGIC):
        return "gzip"
    if head.startswith(_ZSTD_MAGIC):
        return "zstd"
    return "identity"


def opened(stream: IO[bytes], encoding: str) -> IO[bytes]:
    """Return a stream of the decompressed bytes."""
    if encoding == "gzip":
        return cast(IO[bytes], gzip.GzipFile(fileobj=stream))
    if encoding == "zstd":
        return cast(IO[bytes], _Zstd(stream))
    return stream


def decompress(body: bytes, encoding: str) -> bytes:
    try:
        if encoding == "deflate":
            inflater = zlib.decompressobj()
            data = inflater.decompress(body, MAX_BODY_BYTES + 1)
            if not inflater.eof and len(data) <= MAX_BODY_BYTES:
                raise EOFError
        else:
            stream: Any = opened(io.BytesIO(body), encoding)
            data = io.BufferedReader(stream).read(MAX_BODY_BYTES + 1)
    except ERRORS:
        raise Malformed(f"the body is not valid {encoding}") from None
    if len(data) > MAX_BODY_BYTES:
        raise TooLarge
    return data


class _Zstd(io.RawIOBase):
    """A zstd stream that raises EOFError if its input is cut short, which zstandard's own reader does not.

    `_frame` is None between frames, which is the only place where the input may end.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._unused = b""
        self._ready = io.BytesIO()
        self._frame: zstandard.ZstdDecompressionObj | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)):
            # zstd can expand 32,000 times, so the input is taken in small steps.
            data = self._unused or self._stream.read(1024)
            if not data:
                if self._frame:
                    raise EOFError("the zstd data ends in the middle of a frame")
                return 0
            if self._frame is None:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._ready = io.BytesIO(self._frame.decompress(data))
            self._unused = b""
            if self._frame.eof:
                self._unused = self._frame.unused_data
                self._frame = None
        return count
