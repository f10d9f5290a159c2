"""Decoders for the content encodings of an answer. The answer itself is relayed as it was encoded."""

import zlib
from collections.abc import Mapping

import brotli
import zstandard

from lanescope.intercept.answers import Decode

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # With this, zlib detects either header.


def decoder_for(headers: Mapping[str, str]) -> Decode | None:
    """Return a function that decodes one answer a chunk at a time, or None if its encoding is unknown."""
    encoding = headers.get("content-encoding", "identity").strip().lower()
    if encoding == "identity":
        return bytes
    if encoding in ("gzip", "deflate"):
        return zlib.decompressobj(_GZIP_OR_ZLIB).decompress
    if encoding == "br":
        process: Decode = brotli.Decompressor().process
        return process
    if encoding == "zstd":
        return zstandard.ZstdDecompressor().decompressobj().decompress
    return None
