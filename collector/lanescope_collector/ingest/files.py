"""Finds files, tells what each holds from its first bytes, and reads the spans in a trace file."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from lanescope.errors import LanescopeError
from lanescope_collector.ingest import compression, protobuf
from lanescope_collector.ingest.documents import Documents
from lanescope_collector.ingest.shapes import read_document
from lanescope_collector.ingest.spans import Malformed, Span

HEAD_BYTES = 2**16
BUFFER_BYTES = 2**18
MAX_HEAD_BYTES = 8 * 2**20
_PROTOBUF = {".pb", ".binpb", ".proto", ".protobuf", ".bin"}
SUFFIXES = {".json", ".jsonl", ".ndjson", ".log", ".otlp", ".gz", ".zst", ".zstd", *_PROTOBUF}
_TRACE_KEY = re.compile(
    rb'"(resource_?(Spans|spans|Metrics|metrics|Logs|logs)|batches|traceID|trace_?[iI]d)"'
).search
_FIRST_TIME = re.compile(rb'"timestamp": ?"([^"]{10,40})"').search
Found = Iterator[tuple[str, Span | Malformed]]  # With its place in the file.


class FileContent(io.RawIOBase):
    """A file's bytes, decompressed, with their `head` read ahead."""

    def __init__(self, raw: IO[bytes], advance: Callable[[int], None] | None = None) -> None:
        """`advance` is told how much further the file has been read, if it is one that can tell."""
        self._raw = raw
        self._advance = advance if advance and raw.seekable() else None
        self._told = 0
        outer: Any = io.BufferedReader(raw, BUFFER_BYTES)
        encoding = compression.encoding_of(outer.peek(4))
        self.compressed = encoding != "identity"
        self._rest: Any = io.BufferedReader(compression.opened(outer, encoding))
        self._fault: Exception | None = None
        self.head = b""
        try:
            while len(self.head) < HEAD_BYTES and (more := self._rest.read1(HEAD_BYTES)):
                self.head += more
            self.head += self._rest.readline(MAX_HEAD_BYTES)
        except compression.ERRORS as error:
            self._fault = error  # Raised once what came before it has been read.
        self._ahead = io.BytesIO(self.head)

    @property
    def damaged(self) -> bool:
        return self._fault is not None

    def buffered(self) -> IO[bytes]:
        return io.BufferedReader(self, BUFFER_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._advance:
            self._advance((place := self._raw.tell()) - self._told)
            self._told = place
        if count := self._ahead.readinto(buffer):
            return count
        if self._fault:
            raise self._fault
        return int(self._rest.readinto1(buffer))


def find_files(paths: Iterable[Path]) -> list[Path]:
    files = []
    for path in paths:
        if path.is_dir():
            found = sorted(p for p in path.rglob("[!.]*") if p.is_file() and p.suffix.lower() in SUFFIXES)
            if not found:
                raise LanescopeError(
                    "invalid_trace", f"{path} holds no .json, .jsonl, .log, .pb, .gz or .zst file."
                )
            files += found
        elif path.exists():
            files.append(path)
        else:
            raise LanescopeError("invalid_trace", f"{path} does not exist. Check the path.")
    return files


def oldest_first(paths: Iterable[Path]) -> list[Path]:
    """A resumed or forked log repeats an earlier one's calls, and they belong to whichever is read first."""

    def began(path: Path) -> tuple[bytes, int]:
        try:
            with path.open("rb") as file:
                found = _FIRST_TIME(FileContent(file).head)
                return (found[1], path.stat().st_size) if found else (b"", 0)
        except OSError:
            return b"", 0

    return sorted(paths, key=lambda path: began(path) if path.is_file() else (b"", 0))


def may_hold_traces(content: FileContent, name: str) -> bool:
    head = content.head
    return content.damaged or _is_protobuf(name) or b"\0" in head[:4] or bool(_TRACE_KEY(head))


def read_stream(content: FileContent, name: str) -> Found:
    """The format is told from the first bytes, so a file's name hardly matters."""
    stream = content.buffered()
    head = content.head[:4]
    try:
        if head.startswith((b"\xff\xfe", b"\xfe\xff")) or (
            head[1::2] == b"\0\0" and head[:1] in (b"{", b"[")
        ):
            yield "", Malformed("this is UTF-16 text. Save it as UTF-8")
        elif head and head[0] < 4:
            yield from _framed(stream)
        elif _is_protobuf(name):
            body = compression.decompress(stream.read(compression.MAX_BODY_BYTES + 1), "identity")
            yield from (("", found) for found in protobuf.read_request(body))
        else:
            yield from _json(stream)
    except Malformed as problem:
        yield "", problem
    except compression.ERRORS as error:
        yield "", Malformed(f"the file is damaged or cut short ({error})")


def _is_protobuf(name: str) -> bool:
    return bool(_PROTOBUF & {suffix.lower() for suffix in Path(name).suffixes})


def _json(stream: IO[bytes]) -> Found:
    for line, document in Documents(io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")):
        place = f":{line}"
        for found in [document] if isinstance(document, Malformed) else read_document(document):
            yield place, found


def _framed(stream: IO[bytes]) -> Found:
    """The Collector's file exporter puts a four-byte length before each message, and compresses each alone."""
    number = 0
    while prefix := stream.read(4):
        number += 1
        size = int.from_bytes(prefix)
        if size > compression.MAX_BODY_BYTES or len(prefix) < 4 or len(body := stream.read(size)) < size:
            raise Malformed(f"message {number} is cut short or over 64 MiB, or this is not a trace file")
        place = f", message {number}"
        try:
            body = compression.decompress(body, compression.encoding_of(body))
            spans = (
                (f for _, f in _json(io.BytesIO(body))) if body[:1] == b"{" else protobuf.read_request(body)
            )
            yield from ((place, found) for found in spans)
        except Malformed as problem:
            yield place, problem
