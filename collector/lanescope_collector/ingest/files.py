"""Finds files, tells what each holds from its first bytes, and reads the spans in a trace file."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.ingest import compression, protobuf
from lanescope_collector.ingest.documents import Documents
from lanescope_collector.ingest.shapes import read_document
from lanescope_collector.ingest.spans import Malformed, Span

HEAD_BYTES = 2**16
BUFFER_BYTES = 2**18
MAX_HEAD_BYTES = 8 * 2**20
_PROTOBUF_SUFFIXES = {".pb", ".binpb", ".proto", ".protobuf", ".bin"}
SUFFIXES = {".json", ".jsonl", ".ndjson", ".log", ".otlp", ".gz", ".zst", ".zstd", *_PROTOBUF_SUFFIXES}
_find_trace_key = re.compile(
    rb'"(resource_?(Spans|spans|Metrics|metrics|Logs|logs)|batches|traceID|trace_?[iI]d)"'
).search
_find_timestamp = re.compile(rb'"timestamp": ?"([^"]{10,40})"').search
_UTF16_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")
_LENGTH_PREFIX_BYTES = 4
# Each span or problem comes with its place in the file, such as ":12", which is appended to the file's name.
LocatedSpans = Iterator[tuple[str, Span | Malformed]]


class FileContent(io.RawIOBase):
    """A stream of a file's decompressed bytes, whose start can be inspected as `head` without consuming it.

    Reading yields `head` and then the rest. If the file is damaged within its head, the error is raised only once
    the bytes before the damage have been read.
    """

    def __init__(self, raw: IO[bytes], advance: Callable[[int], None] | None = None) -> None:
        """If the file is seekable, `advance` is called with the number of bytes read since its last call."""
        self._raw = raw
        self._advance = advance if raw.seekable() else None
        self._reported_position = 0
        buffered_raw: Any = io.BufferedReader(raw, BUFFER_BYTES)
        encoding = compression.encoding_of(buffered_raw.peek(4))
        self.compressed = encoding != "identity"
        self._rest: Any = io.BufferedReader(compression.opened(buffered_raw, encoding))
        self._head_error: Exception | None = None
        self.head = b""
        try:
            while len(self.head) < HEAD_BYTES:
                chunk = self._rest.read1(HEAD_BYTES)
                if not chunk:
                    break
                self.head += chunk
            # A log is recognised by whole lines, so the head runs to the end of one.
            self.head += self._rest.readline(MAX_HEAD_BYTES)
        except compression.ERRORS as error:
            self._head_error = error
        self._unread_head = io.BytesIO(self.head)

    @property
    def damaged(self) -> bool:
        return self._head_error is not None

    def buffered(self) -> IO[bytes]:
        return io.BufferedReader(self, BUFFER_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._advance:
            position = self._raw.tell()
            self._advance(position - self._reported_position)
            self._reported_position = position
        if count := self._unread_head.readinto(buffer):
            return count
        if self._head_error:
            raise self._head_error
        return int(self._rest.readinto1(buffer))


class _LogAge(Struct, frozen=True, order=True):
    """A sort key that puts older logs first, after the files that have no timestamp."""

    first_timestamp: bytes = b""
    # A resumed log starts with the same line as its original, which is the shorter of the two.
    size: int = 0


def paths_with_known_suffix(folder: Path) -> Iterator[Path]:
    """Yield the paths under a folder whose names suggest a trace file or a log, except hidden ones."""
    seen_folders = {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, followlinks=True):
        unseen = []
        for name in sorted(folders):
            # A link can lead to a folder above it, or to one that is reached another way too.
            real_path = os.path.realpath(Path(parent, name))
            if real_path not in seen_folders:
                seen_folders.add(real_path)
                unseen.append(name)
        folders[:] = unseen
        for name in names:
            path = Path(parent, name)
            if not name.startswith(".") and path.suffix.lower() in SUFFIXES:
                yield path


def find_files(paths: Iterable[Path]) -> list[Path]:
    """Return the paths, with each folder replaced by the files in it that may be traces or logs."""
    files = []
    for path in paths:
        if path.is_dir():
            found = sorted(file for file in paths_with_known_suffix(path) if file.is_file())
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
    """Sort logs by their first timestamp.

    A resumed or forked log repeats an earlier log's calls, and a call belongs to whichever log is read first.
    """
    return sorted(paths, key=_log_age)


def _log_age(path: Path) -> _LogAge:
    if not path.is_file():  # A pipe can be read only once.
        return _LogAge()
    try:
        with path.open("rb") as file:
            match = _find_timestamp(FileContent(file).head)
        if match is None:
            return _LogAge()
        return _LogAge(first_timestamp=match[1], size=path.stat().st_size)
    except OSError:
        return _LogAge()


def may_hold_traces(content: FileContent, name: str) -> bool:
    """Return whether a file that was found in a folder is worth reading as traces."""
    if content.damaged or _has_protobuf_suffix(name):
        return True
    # A length prefix and UTF-16 text both have a zero among their first bytes.
    if b"\0" in content.head[:4]:
        return True
    return _find_trace_key(content.head) is not None


def read_stream(content: FileContent, name: str) -> LocatedSpans:
    """Yield the spans in a trace file, and a Malformed for each part that cannot be read.

    The first bytes decide the format. Only a single protobuf message has to be recognised by the file's name.
    """
    stream = content.buffered()
    try:
        if _is_utf16(content.head):
            yield "", Malformed("this is UTF-16 text. Save it as UTF-8")
        elif _is_length_prefixed(content.head):
            yield from _read_length_prefixed(stream)
        elif _has_protobuf_suffix(name):
            body = stream.read(compression.MAX_BODY_BYTES + 1)
            if len(body) > compression.MAX_BODY_BYTES:
                raise compression.TooLarge
            for span in protobuf.read_request(body):
                yield "", span
        else:
            yield from _read_json(stream)
    except Malformed as problem:
        yield "", problem
    except compression.ERRORS as error:
        yield "", Malformed(f"the file is damaged or cut short ({error})")


def _is_utf16(head: bytes) -> bool:
    if head.startswith(_UTF16_BYTE_ORDER_MARKS):
        return True
    # Without a mark, JSON in UTF-16 shows as a zero byte after each of its first two characters.
    return head.startswith((b"{\0", b"[\0")) and head[3:4] == b"\0"


def _is_length_prefixed(head: bytes) -> bool:
    """Return whether the file starts with a big-endian length under 64 MiB, as no text or bare protobuf does."""
    if not head:
        return False
    smallest_length = head[0] * 2**24
    return smallest_length < compression.MAX_BODY_BYTES


def _has_protobuf_suffix(name: str) -> bool:
    return any(suffix.lower() in _PROTOBUF_SUFFIXES for suffix in Path(name).suffixes)


def _read_json(stream: IO[bytes]) -> LocatedSpans:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
    for line_number, document in Documents(text):
        place = f":{line_number}"
        if isinstance(document, Malformed):
            yield place, document
        else:
            for span in read_document(document):
                yield place, span


def _read_length_prefixed(stream: IO[bytes]) -> LocatedSpans:
    """Read the output of the OpenTelemetry Collector's file exporter, which puts a length before each message."""
    number = 0
    while prefix := stream.read(_LENGTH_PREFIX_BYTES):
        number += 1
        body = _read_message(stream, prefix)
        if body is None:
            raise Malformed(f"message {number} is cut short or over 64 MiB, or this is not a trace file")
        place = f", message {number}"
        try:
            # The exporter compresses each message separately.
            body = compression.decompress(body, compression.encoding_of(body))
            if body.startswith(b"{"):
                for _, span in _read_json(io.BytesIO(body)):
                    yield place, span
            else:
                for span in protobuf.read_request(body):
                    yield place, span
        except Malformed as problem:
            yield place, problem


def _read_message(stream: IO[bytes], prefix: bytes) -> bytes | None:
    """Return the message that follows a length prefix, or None if it is cut short or too large."""
    size = int.from_bytes(prefix)
    if len(prefix) < _LENGTH_PREFIX_BYTES or size > compression.MAX_BODY_BYTES:
        return None
    body = stream.read(size)
    return body if len(body) == size else None
