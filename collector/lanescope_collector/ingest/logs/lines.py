"""Feeds a log's lines to its format's reader. A bad line is reported and skipped, and the rest are read."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from lanescope.prompts.digests import Digester
from lanescope.prompts.itemizer import Itemizer
from lanescope_collector.ingest import compression
from lanescope_collector.ingest.logs.calls import BAD_FIELD_ERRORS, Line, LogFormat, LoggedCall, UnknownLine
from lanescope_collector.ingest.logs.formats import log_formats
from lanescope_collector.ingest.report import MAX_PROBLEMS

MAX_LINE_BYTES = 64 * 2**20
FIRST_LINES = 50  # A log must be recognisable by one of this many lines at its start.
NOT_KNOWN = "not known"  # These words are in every problem that is about an unknown type of line or block.
_decode_strictly = msgspec.json.Decoder(Line).decode
_is_type_name = re.compile(r"[a-zA-Z_-]{1,40}").fullmatch


def recognise(head: bytes) -> LogFormat | None:
    """Return the format of the log that starts with these bytes, or None if it is not a known log."""
    for text in head.split(b"\n", FIRST_LINES)[:FIRST_LINES]:
        if line := parse_line(text):
            for log_format in log_formats():
                with suppress(*BAD_FIELD_ERRORS):
                    if log_format.recognises(line):
                        return log_format
    return None


class LogProgress(Struct):
    """What one reading of a log has found."""

    service: str
    title: str
    calls: list[LoggedCall]  # The calls that are new, or have more detail than before.
    # This maps each problem's description, which quotes no content, to the number of the first line that has it.
    bad_lines: dict[str, int]
    damage: str | None  # Why the rest could not be read.


class Log:
    """One log, which may be read in parts as it grows. The reader has seen exactly the bytes before `offset`."""

    def __init__(self, log_format: LogFormat, digester: Digester, path: Path | None = None) -> None:
        self.format = log_format
        self.offset = 0
        self._whole_lines = 0
        self._itemizer = Itemizer(digester)
        self._reader = log_format.reader(self._itemizer, path)

    def read(self, stream: IO[bytes], *, growing: bool = False) -> LogProgress:
        """Read the rest of the log from a stream that is positioned at `offset`.

        If the log is `growing`, an incomplete last line is left for the next reading.
        """
        reading = LogProgress(
            service=self.format.service, title=self.format.title, calls=[], bad_lines={}, damage=None
        )
        try:
            for number, problem in self._read_lines(stream, growing):
                if len(reading.bad_lines) < MAX_PROBLEMS:
                    reading.bad_lines.setdefault(problem, number)
        except compression.ERRORS as error:
            reading.damage = f"the file is damaged or cut short ({error})"
        reading.calls += self._reader.take()
        return reading

    def _read_lines(self, stream: IO[bytes], growing: bool) -> Iterator[tuple[int, str]]:
        """Feed each line to the reader, and yield the line number and description of each problem."""
        while text := stream.readline(MAX_LINE_BYTES):
            size = len(text)
            line = parse_line(text)
            if size == MAX_LINE_BYTES:
                # Skip the rest of a line that is too long.
                while text and not text.endswith(b"\n"):
                    text = stream.readline(2**20)
                    size += len(text)
            elif line is None and growing and not text.endswith(b"\n"):
                return  # The rest of the line has yet to be written.
            self.offset += size
            number = self._whole_lines + 1
            if text.endswith(b"\n"):
                self._whole_lines += 1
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
            line_type = _describe_type(line.get("type"))
            yield f"{self.format.title} lines of {line_type} are {NOT_KNOWN}, and are skipped"
        except BAD_FIELD_ERRORS:
            yield "the line does not have the fields that its type should"
        while self._itemizer.unknown_types:
            block_type = _describe_type(self._itemizer.unknown_types.pop())
            yield f"blocks of {block_type} are {NOT_KNOWN}, and count as `other`"


def parse_line(text: bytes) -> Line | None:
    with suppress(ValueError, RecursionError):
        return _decode_strictly(text)
    # That decoder is twice as fast, but refuses what real logs can hold, such as half an emoji at the end of a cut result.
    try:
        line = json.loads(text.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None


def _describe_type(kind: object) -> str:
    """Name a type for a message. Anything that does not look like a type's name may be content, and is withheld."""
    if isinstance(kind, str) and _is_type_name(kind):
        return f"type {kind!r}"
    return "some other type"
