"""Splits a stream of JSON into documents, with their line numbers.

Streaming parsers stop at the first fault and cannot say which line it is on. This goes on with the next
document, and hands a very large one over in pieces of the same shape.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lanescope_collector.ingest.spans import Malformed

BLOCK = 2**20  # The stream is read this many characters at a time.
WHOLE = 8 * 2**20  # A document of more characters than this is read in pieces.
MAX_VALUE_CHARS = 64 * 2**20
MAX_PIECE_DEPTH = 8
_MAX_INDENT_CHARS = 64
_SEARCH_OVERLAP_CHARS = 80  # A match may straddle two blocks, so this much of the first is searched again.
_CUT_TOKEN_CHARS = 16  # An error this near the end of the buffer may only be a token that is cut in two.
_decode = json.JSONDecoder().raw_decode
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# A large document is split at these keys, which lead to its spans.
_CONTAINERS = {"resourceSpans", "resource_spans", "batches", "trace", "data", "spans"}
_CONTAINERS |= {"scopeSpans", "scope_spans", "instrumentationLibrarySpans"}
_TOO_LONG = object()


class Documents:
    """Iterates over the JSON documents in a stream.

    `_text` is a buffer of the stream, `_position` is its first unread character, and `_line` is that character's line.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._text = ""
        self._position = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yield each document after its line number, with a Malformed in place of one that is not valid JSON."""
        while opener := self._peek():
            try:
                if opener == "[":
                    yield from self._read_top_level_array()
                else:
                    yield from self._read_pieces(depth=0)
            except (RecursionError, ValueError) as error:
                yield self._line, self._problem(error)
                self._skip_to_object(indent="")

    def _read_top_level_array(self) -> Iterator[tuple[int, Any]]:
        """Yield each entry as a document. After a bad entry that starts a line, continue with the next entry."""
        self._expect("[")
        while self._peek() != "]":
            start = max(0, self._position - _MAX_INDENT_CHARS)
            _, newline, indent = self._text[start : self._position].rpartition("\n")
            try:
                yield from self._read_pieces(depth=1)
                if self._peek() != "]":
                    self._expect(",")
            except (RecursionError, ValueError) as error:
                if not newline or indent.strip():
                    raise
                yield self._line, self._problem(error)
                if not self._skip_to_object(indent):
                    return
        self._expect("]")

    def _problem(self, error: Exception) -> Malformed:
        if not isinstance(error, json.JSONDecodeError):
            return Malformed("the JSON is nested too deeply, or one value in it is over 64 MiB")
        line = self._line + self._text.count("\n", self._position, error.pos)
        reached = f" on line {line}" if line > self._line + 1 else ""
        return Malformed(f"not valid JSON ({error.msg.removesuffix(' at')}{reached})")

    def _read_pieces(self, depth: int) -> Iterator[tuple[int, Any]]:
        """Yield the next value whole or, if it is too long, as several values that each hold a part of it."""
        opener = self._peek()
        line = self._line
        value = self._read_value(WHOLE)
        if value is not _TOO_LONG:
            yield line, value
        elif opener not in "[{" or depth > MAX_PIECE_DEPTH:
            raise ValueError
        elif self._expect(opener) == "{":
            yield from self._read_object_pieces(depth)
        else:
            while True:
                for piece_line, piece in self._read_pieces(depth + 1):
                    yield piece_line, [piece]
                if self._expect(",]") == "]":
                    return

    def _read_object_pieces(self, depth: int) -> Iterator[tuple[int, Any]]:
        """Yield a long object once for each piece of its containers, together with the members that came before."""
        line = self._line
        siblings = dict[str, Any]()
        was_split = False
        while True:
            self._peek()
            key = self._read_value(WHOLE)
            if not isinstance(key, str):
                raise ValueError
            self._expect(":")
            self._peek()
            # A Jaeger trace names its services after its spans, so it is kept in one piece.
            if key in _CONTAINERS and "traceID" not in siblings:
                was_split = True
                for piece_line, piece in self._read_pieces(depth + 1):
                    yield piece_line, {**siblings, key: piece}
            else:
                value = self._read_value(MAX_VALUE_CHARS)
                if value is _TOO_LONG:
                    raise ValueError
                siblings[key] = value
            if self._expect(",}") == "}":
                break
        if not was_split:
            yield line, siblings

    def _read_value(self, limit: int) -> Any:
        """Consume and return the next value. If it exceeds `limit` characters, consume nothing and return _TOO_LONG."""
        while True:
            try:
                value, end = _decode(self._text, self._position)
                may_be_cut_number = end == len(self._text) and isinstance(value, int | float)
                if may_be_cut_number and self._fill_buffer(BLOCK):
                    continue
                self._advance(end)
                return value
            except json.JSONDecodeError as error:
                buffered = len(self._text) - self._position
                is_near_end = error.pos >= len(self._text) - _CUT_TOKEN_CHARS
                if not is_near_end and not error.msg.startswith("Unterminated"):
                    raise
                if buffered >= limit:
                    return _TOO_LONG
                if not self._fill_buffer(max(BLOCK, buffered)):
                    raise

    def _expect(self, characters: str) -> str:
        """Consume and return the next character, which must be one of these."""
        found = self._peek()
        if not found or found not in characters:
            raise json.JSONDecodeError(f"Expecting one of {characters}", self._text, self._position)
        self._advance(self._position + 1)
        return found

    def _peek(self) -> str:
        """Skip white space, and return the next character without consuming it, or "" at the end."""
        return self._text[self._position] if self._seek(_NOT_SPACE) else ""

    def _skip_to_object(self, indent: str) -> bool:
        """Move to the next line that opens an object at this indentation."""
        self._advance(min(self._position + 1, len(self._text)))
        object_start = re.compile(rf"\n{re.escape(indent)}\ufeff?\{{")
        found = self._seek(object_start)
        if not found:
            self._advance(len(self._text))
        return found

    def _seek(self, pattern: re.Pattern[str]) -> bool:
        """Move to the next match, and return whether there is one."""
        while not (match := pattern.search(self._text, self._position)):
            self._advance(max(self._position, len(self._text) - _SEARCH_OVERLAP_CHARS))
            if not self._fill_buffer(BLOCK):
                return False
        self._advance(match.start())
        return True

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._position, to)
        self._position = to

    def _fill_buffer(self, size: int) -> bool:
        """Read more of the stream, drop what has been consumed, and return whether there was more."""
        if more := self._stream.read(size):
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(more)
