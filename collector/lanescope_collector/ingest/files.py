"""Reads trace files as streams, and stores what they hold."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.ingest import compression, protobuf
from lanescope_collector.ingest.documents import Documents
from lanescope_collector.ingest.rows import Row, RowMaker, to_arrow
from lanescope_collector.ingest.shapes import Unfinished, read_document
from lanescope_collector.ingest.spans import Malformed, Span
from lanescope_collector.store.store import Store

BATCH_WEIGHT = 100_000  # A span weighs 10, and each of its candidates 1.
MAX_PROBLEMS = 100
MAX_ALIKE = 3  # More of one problem in one file are only counted.
_PROTOBUF = {".pb", ".binpb", ".proto", ".protobuf", ".bin"}
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".log", ".otlp", ".gz", ".zst", ".zstd", *_PROTOBUF}
Found = Iterator[tuple[str, Span | Malformed]]  # With its place in the file.


class Report(Struct):
    stored: int = 0
    duplicates: int = 0
    unfinished: int = 0
    rejected: int = 0
    without_spans: list[str] = []  # Files that are empty, or hold only logs or metrics.
    problems: list[str] = []  # The first MAX_PROBLEMS.

    def summary(self) -> str:
        others = {
            "already stored": self.duplicates,
            "not ended, so skipped": self.unfinished,
            "rejected": self.rejected,
        }
        notes = "".join(f"; {count:,} {what}" for what, count in others.items() if count)
        return f"Stored {self.stored:,} span{'s' * (self.stored != 1)}{notes}."


def find_files(paths: Iterable[Path]) -> list[Path]:
    files = []
    for path in paths:
        if path.is_dir():
            found = sorted(p for p in path.rglob("[!.]*") if p.is_file() and p.suffix.lower() in _SUFFIXES)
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


class Importer:
    """Add files, then call `finish`. A bad record is reported, and the rest are kept."""

    def __init__(self, store: Store, keep: Sequence[str] = ()) -> None:
        self._store, self._maker, self._report = store, RowMaker(keep), Report()
        self._rows: list[Row] = []
        self._weight = 0
        self._alike = Counter[str]()

    def add_path(self, path: Path, wrap: Callable[[IO[bytes]], IO[bytes]] = lambda stream: stream) -> None:
        try:
            file = path.open("rb")
        except OSError as error:
            self._reject(str(path), error.strerror or "cannot be read")
            return
        with file:
            self.add_stream(wrap(file), str(path))

    def add_stream(self, stream: IO[bytes], name: str) -> None:
        found = None
        self._alike.clear()
        for place, found in read_stream(stream, name):
            self.add(found, f"{name}{place}")
        if found is None:
            self._report.without_spans.append(name)

    def add(self, found: Span | Malformed, place: str = "") -> None:
        row = found if isinstance(found, Malformed) else self._maker.make(found)
        if isinstance(row, Unfinished):
            self._report.unfinished += 1
        elif isinstance(row, Malformed):
            self._reject(place, str(row))
        else:
            self._rows.append(row)
            self._weight += 10 + (len(row.candidates.id) if row.candidates else 0)
            if self._weight >= BATCH_WEIGHT:
                self._flush()
                self._store.compact()

    def finish(self) -> Report:
        self._flush()
        self._store.compact()
        return self._report

    def _flush(self) -> None:
        if self._rows:
            stored = len(self._store.append(to_arrow(self._rows)))
            self._report.stored += stored
            self._report.duplicates += len(self._rows) - stored
            self._rows, self._weight = [], 0

    def _reject(self, place: str, problem: str) -> None:
        self._report.rejected += 1
        if len(self._report.problems) < MAX_PROBLEMS:
            self._alike[problem] += 1
            message = f"{place}: {problem}."
            if self._alike[problem] <= MAX_ALIKE and message not in self._report.problems[-1:]:
                self._report.problems.append(message)


def read_stream(raw: IO[bytes], name: str) -> Found:
    """The format is told from the first bytes, so a file's name hardly matters."""
    try:
        outer: Any = io.BufferedReader(raw)
        stream: Any = io.BufferedReader(compression.opened(outer, compression.encoding_of(outer.peek(4))))
        head = stream.peek(4)[:4]
        if head.startswith((b"\xff\xfe", b"\xfe\xff")) or (
            head[1::2] == b"\0\0" and head[:1] in (b"{", b"[")
        ):
            yield "", Malformed("this is UTF-16 text. Save it as UTF-8")
        elif head and head[0] < 4:
            yield from _framed(stream)
        elif _PROTOBUF & {suffix.lower() for suffix in Path(name).suffixes}:
            body = compression.decompress(stream.read(compression.MAX_BODY_BYTES + 1), "identity")
            yield from (("", found) for found in protobuf.read_request(body))
        else:
            yield from _json(stream)
    except Malformed as problem:
        yield "", problem
    except compression.ERRORS as error:
        yield "", Malformed(f"the file is damaged or cut short ({error})")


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
