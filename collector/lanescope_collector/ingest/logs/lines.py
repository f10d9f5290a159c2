"""Feeds a log's lines to its format's reader. A bad line costs only itself."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.prompts.digests import Digester
from lanescope.prompts.itemizer import Itemizer
from lanescope_collector.ingest import compression
from lanescope_collector.ingest.logs.calls import Line, LogFormat, LoggedCall, UnknownLine
from lanescope_collector.ingest.logs.formats import log_formats
from lanescope_collector.ingest.report import MAX_PROBLEMS

MAX_LINE_BYTES = 64 * 2**20
FIRST_LINES = 50  # A log is known by one of these.
_TYPE_NAME = re.compile(r"[a-zA-Z_-]{1,40}").fullmatch
_MISSHAPEN = (
    AttributeError,
    KeyError,
    TypeError,
    ValueError,
    IndexError,
    OverflowError,
    RecursionError,
    LanescopeError,
)


def recognise(head: bytes) -> LogFormat | None:
    for text in head.split(b"\n", FIRST_LINES)[:FIRST_LINES]:
        if line := _parse(text):
            for log_format in log_formats():
                with suppress(*_MISSHAPEN):
                    if log_format.recognises(line):
                        return log_format
    return None


class LogProgress(Struct):
    """What one reading of a log has found."""

    service: str
    title: str
    calls: list[LoggedCall]  # Those that are new, or better known.
    bad_lines: dict[
        str, int
    ]  # Words for each problem, which quote no content, and the first line that has it.
    damage: str | None  # Why the rest could not be read.


class Log:
    """One log, which may be read in parts as it grows."""

    def __init__(self, log_format: LogFormat, digester: Digester) -> None:
        self.format = log_format
        self.offset = 0
        self._number = 0
        self._itemizer = Itemizer(digester)
        self._reader = log_format.reader(self._itemizer)

    def read(self, stream: IO[bytes], *, growing: bool = False) -> LogProgress:
        """Read on from `offset`."""
        reading = LogProgress(self.format.service, self.format.title, [], {}, None)
        try:
            for number, problem in self._read_lines(stream, growing):
                if len(reading.bad_lines) < MAX_PROBLEMS:
                    reading.bad_lines.setdefault(problem, number)
        except compression.ERRORS as error:
            reading.damage = f"the file is damaged or cut short ({error})"
        reading.calls += self._reader.take()
        return reading

    def _read_lines(self, stream: IO[bytes], growing: bool) -> Iterator[tuple[int, str]]:
        while text := stream.readline(MAX_LINE_BYTES):
            size = len(text)
            line = _parse(text)
            if size == MAX_LINE_BYTES:
                while not text.endswith(b"\n") and (text := stream.readline(2**20)):
                    size += len(text)
            elif line is None and growing and not text.endswith(b"\n"):
                return  # The rest of it has yet to be written.
            self.offset += size
            self._number += text.endswith(b"\n")
            number = self._number + (not text.endswith(b"\n"))
            if size >= MAX_LINE_BYTES:
                yield number, "the line is over 64 MiB"
            elif line is not None:
                for problem in self._feed(line):
                    yield number, problem
            elif text.strip():
                yield number, "the line is torn, or is not a JSON object"

    def _feed(self, line: Line) -> Iterator[str]:
        try:
            self._reader.read(line)
        except UnknownLine:
            yield f"{self.format.title} lines of {_named(line.get('type'))} are not known, and are passed over"
        except _MISSHAPEN:
            yield "the line does not have the fields that its type should"
        while self._itemizer.unknown_types:
            yield f"blocks of {_named(self._itemizer.unknown_types.pop())} are not known, and count as `other`"


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None


def _named(kind: object) -> str:
    return f"type {kind!r}" if isinstance(kind, str) and _TYPE_NAME(kind) else "some other type"
