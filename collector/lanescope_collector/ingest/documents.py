"""Splits a stream of JSON into documents, with their line numbers.

Streaming parsers stop at the first fault and cannot say which line it is on. This goes on with the next
document, and hands a very large one over in pieces of the same shape.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lanescope_collector.ingest.spans import Malformed

BLOCK = 2**20
WHOLE = 8 * 2**20  # Characters. A longer document is read in pieces.
MAX_VALUE = 64 * 2**20
MAX_PIECE_DEPTH = 8
_decode = json.JSONDecoder().raw_decode
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_CONTAINERS = {"resourceSpans", "resource_spans", "batches", "trace", "data", "spans"}
_CONTAINERS |= {"scopeSpans", "scope_spans", "instrumentationLibrarySpans"}
_TOO_LONG = object()


class Documents:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._text = ""
        self._at = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yields a Malformed in place of a document that is not JSON."""
        while opener := self._peek():
            try:
                yield from self._entries() if opener == "[" else self._pieces(0)
            except (RecursionError, ValueError) as error:
                yield self._line, self._problem(error)
                self._skip_to("")

    def _entries(self) -> Iterator[tuple[int, Any]]:
        """A top-level array. Where each entry begins a line, a bad one costs only itself."""
        self._expect("[")
        while self._peek() != "]":
            before = self._text[max(0, self._at - 64) : self._at].rpartition("\n")
            try:
                yield from self._pieces(1)
                if self._peek() != "]":
                    self._expect(",")
            except (RecursionError, ValueError) as error:
                if not before[1] or before[2].strip():
                    raise
                yield self._line, self._problem(error)
                if not self._skip_to(before[2]):
                    return
        self._expect("]")

    def _problem(self, error: Exception) -> Malformed:
        if not isinstance(error, json.JSONDecodeError):
            return Malformed("the JSON is nested too deeply, or one value in it is over 64 MiB")
        line = self._line + self._text.count("\n", self._at, error.pos)
        reached = f" on line {line}" if line > self._line + 1 else ""
        return Malformed(f"not valid JSON ({error.msg.removesuffix(' at')}{reached})")

    def _pieces(self, depth: int) -> Iterator[tuple[int, Any]]:
        opener = self._peek()
        line = self._line
        value = self._value(WHOLE)
        if value is not _TOO_LONG:
            yield line, value
        elif opener not in "[{" or depth > MAX_PIECE_DEPTH:
            raise ValueError
        elif self._expect(opener) == "{":
            yield from self._members(depth)
        else:
            while True:
                yield from ((line, [piece]) for line, piece in self._pieces(depth + 1))
                if self._expect(",]") == "]":
                    return

    def _members(self, depth: int) -> Iterator[tuple[int, Any]]:
        line = self._line
        siblings = dict[str, Any]()
        split = False
        while True:
            self._peek()
            if not isinstance(key := self._value(WHOLE), str):
                raise ValueError
            self._expect(":")
            self._peek()
            # A Jaeger trace names its services after its spans, so it is kept in one piece.
            if key in _CONTAINERS and "traceID" not in siblings:
                split = True
                yield from ((line, {**siblings, key: piece}) for line, piece in self._pieces(depth + 1))
            elif (value := self._value(MAX_VALUE)) is _TOO_LONG:
                raise ValueError
            else:
                siblings[key] = value
            if self._expect(",}") == "}":
                break
        if not split:
            yield line, siblings

    def _value(self, limit: int) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
                if end == len(self._text) and isinstance(value, int | float) and self._read(BLOCK):
                    continue  # The number may go on.
                self._advance(end)
                return value
            except json.JSONDecodeError as error:
                held = len(self._text) - self._at
                if error.pos < len(self._text) - 16 and not error.msg.startswith("Unterminated"):
                    raise
                if held >= limit:
                    return _TOO_LONG
                if not self._read(max(BLOCK, held)):
                    raise

    def _expect(self, characters: str) -> str:
        found = self._peek()
        if not found or found not in characters:
            raise json.JSONDecodeError(f"Expecting one of {characters}", self._text, self._at)
        self._advance(self._at + 1)
        return found

    def _peek(self) -> str:
        return self._text[self._at] if self._seek(_NOT_SPACE) else ""

    def _skip_to(self, indent: str) -> bool:
        """Move to the next line that opens an object at this indentation."""
        self._advance(min(self._at + 1, len(self._text)))
        if not (found := self._seek(re.compile(rf"\n{re.escape(indent)}\ufeff?\{{"))):
            self._advance(len(self._text))
        return found

    def _seek(self, pattern: re.Pattern[str]) -> bool:
        while not (match := pattern.search(self._text, self._at)):
            self._advance(max(self._at, len(self._text) - 80))
            if not self._read(BLOCK):
                return False
        self._advance(match.start())
        return True

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self, size: int) -> bool:
        if more := self._stream.read(size):
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)
