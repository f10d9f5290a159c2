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
_NEXT_DOCUMENT = re.compile(r"\n(?=\ufeff?\{)")
_TOO_LONG = object()


class Documents:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at, self._line = stream, "", 0, 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yields a Malformed in place of a document that is not JSON."""
        while self._peek():
            try:
                yield from self._pieces(0)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                reached = f" on line {line}" if line > self._line + 1 else ""
                yield self._line, Malformed(f"not valid JSON ({error.msg.removesuffix(' at')}{reached})")
                self._skip_to_next_document()
            except (RecursionError, ValueError):
                yield self._line, Malformed("the JSON is nested too deeply, or one value in it is too large")
                self._skip_to_next_document()

    def _pieces(self, depth: int) -> Iterator[tuple[int, Any]]:
        opener, line = self._peek(), self._line
        value = self._value(WHOLE if opener in "[{" else MAX_VALUE)
        if value is not _TOO_LONG:
            yield line, value
            return
        if opener not in "[{" or depth > MAX_PIECE_DEPTH:
            raise ValueError
        self._expect(opener)
        siblings: dict[str, Any] = {}
        while True:
            if opener == "[":
                yield from ((line, [piece]) for line, piece in self._pieces(depth + 1))
            else:
                yield from self._member(siblings, depth)
            if self._expect(",]" if opener == "[" else ",}") != ",":
                return

    def _member(self, siblings: dict[str, Any], depth: int) -> Iterator[tuple[int, Any]]:
        self._peek()
        key = self._value(WHOLE)
        if not isinstance(key, str):
            raise ValueError
        self._expect(":")
        self._peek()
        if (value := self._value(WHOLE)) is _TOO_LONG:
            yield from ((line, {**siblings, key: piece}) for line, piece in self._pieces(depth + 1))
        else:
            siblings[key] = value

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

    def _skip_to_next_document(self) -> None:
        self._advance(min(self._at + 1, len(self._text)))
        if not self._seek(_NEXT_DOCUMENT):
            self._advance(len(self._text))

    def _seek(self, pattern: re.Pattern[str]) -> bool:
        while not (match := pattern.search(self._text, self._at)):
            self._advance(max(self._at, len(self._text) - 2))
            if not self._read(BLOCK):
                return False
        self._advance(match.start())
        return True

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self, size: int) -> bool:
        if more := self._stream.read(size):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
