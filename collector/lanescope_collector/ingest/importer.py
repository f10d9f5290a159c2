"""Stores what trace files and agents' logs hold."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO

from lanescope.prompts.digests import Digester
from lanescope_collector.ingest.files import FileContent, may_hold_traces, read_stream
from lanescope_collector.ingest.logs.lines import Log, LogProgress, recognise
from lanescope_collector.ingest.logs.read_ahead import read_ahead
from lanescope_collector.ingest.logs.spans import Logged, SpanMaker
from lanescope_collector.ingest.report import MAX_PROBLEMS, TRACES, Report
from lanescope_collector.ingest.rows import BATCH_LOAD, Row, RowMaker, Settings, store_rows
from lanescope_collector.ingest.shapes import Unfinished
from lanescope_collector.ingest.spans import Malformed, Span
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import many

BATCH_LOGGED_CALLS = 10_000
MAX_ALIKE = 3  # More of one problem in one file are only counted.
MAX_COUNTED_SPANS = 50_000


class Importer:
    """Add files, then call `finish`. A bad record is reported, and the rest are kept."""

    def __init__(self, store: Store, settings: Settings | None = None) -> None:
        self._store = store
        self._maker = RowMaker(settings or Settings())
        self.report = Report()
        self.digester = Digester.from_environment()
        self._spans_of_logs = SpanMaker(store, self.digester)
        self._rows: list[Row] = []
        self._logged: list[Logged] = []
        self._weight = 0
        self._alike = Counter[str]()
        self._noticed: set[str] = set()
        self._counted: set[str] = set()
        self._call_ids: list[str] = []

    def add_paths(
        self, paths: Sequence[Path], named: Collection[Path], advance: Callable[[int], None]
    ) -> None:
        """A file that was not `named`, only found in a folder, is passed over if it is of no known kind.

        `advance` is told of bytes as they are read.
        """
        sizes = {path: path.stat().st_size for path in paths}
        with closing(read_ahead(sizes)) as readings:
            for (path, size), reading in zip(sizes.items(), readings, strict=True):
                if reading:
                    self.add_log(reading, str(path))
                    advance(size)
                else:
                    self._add_path(path, path in named, advance)

    def _add_path(self, path: Path, named: bool, advance: Callable[[int], None]) -> None:
        try:
            file = path.open("rb")
        except OSError as error:
            self._reject(str(path), error.strerror or "cannot be read")
            return
        with file:
            self._add_content(FileContent(file, advance), str(path), named)

    def add_stream(self, stream: IO[bytes], name: str, *, named: bool = True) -> None:
        self._add_content(FileContent(stream), name, named)

    def _add_content(self, content: FileContent, name: str, named: bool) -> None:
        self._alike.clear()
        if log_format := recognise(content.head):
            self.add_log(Log(log_format, self.digester).read(content.buffered()), name)
        elif named or may_hold_traces(content, name):
            self._add_traces(content, name)
        else:
            self.report.passed_over.append(name)

    def add_log(self, reading: LogProgress, name: str) -> None:
        self.report.files[reading.title] += 1
        for problem, number in reading.bad_lines.items():
            self._notice(name, number, problem)
        if reading.damage:
            self._alike.clear()
            self._reject(name, reading.damage)
        for call in reading.calls:
            if self._counted.isdisjoint([call.key, *call.copy_of]):
                self._counted.add(call.key)
                self.report.calls[reading.title] += 1
            self._logged.append((reading.service, call))
            if len(self._logged) >= BATCH_LOGGED_CALLS:
                self.flush()

    def add(self, found: Span | Malformed, place: str = "") -> None:
        if row := self._row(found, place):
            self._weight += row.load
            if row.kind in ("call", "model_call"):
                self.report.calls[TRACES] += 1
                if len(self._call_ids) <= MAX_COUNTED_SPANS:
                    self._call_ids.append(row.span_id)
            if self._weight >= BATCH_LOAD:
                self.flush()

    def flush(self) -> None:
        if self._logged:
            self._add_logged()
        if self._rows:
            stored = len(store_rows(self._store, self._rows))
            self.report.stored += stored
            self.report.duplicates += len(self._rows) - stored
            self._rows = []
            self._weight = 0
        self._store.compact()

    def finish(self) -> Report:
        self.flush()
        return self.report

    def settle_count(self, reader: DuckDbReader) -> None:
        """Several spans can tell of one call, which only the views can settle. Past a limit, the spans are counted."""
        if 0 < len(self._call_ids) <= MAX_COUNTED_SPANS:
            reader.refresh()
            (row,) = reader.rows(
                f"SELECT count(*) AS calls FROM calls WHERE call_id IN {many(self._call_ids)}"
            )
            self.report.calls[TRACES] = row["calls"]

    def _add_traces(self, content: FileContent, name: str) -> None:
        found = None
        for place, found in read_stream(content, name):
            self.add(found, f"{name}{place}")
        if found is None:
            self.report.without_spans.append(name)
        else:
            self.report.files[TRACES] += 1

    def _add_logged(self) -> None:
        logged = self._logged
        self._logged = []
        for (service, _), span in zip(logged, self._spans_of_logs.new_spans(logged), strict=True):
            if span is None:
                self.report.duplicates += 1
            else:
                self._row(span, f"a call in a log of {service}")

    def _row(self, found: Span | Malformed, place: str) -> Row | None:
        row = found if isinstance(found, Malformed) else self._maker.make(found)
        if isinstance(row, Unfinished):
            self.report.unfinished += 1
        elif isinstance(row, Malformed):
            self._reject(place, str(row))
        else:
            self._rows.append(row)
            return row
        return None

    def _notice(self, name: str, number: int, problem: str) -> None:
        """What is unknown is said once for all files, and what is damaged once for each."""
        key = problem if "not known" in problem else f"{name} {problem}"
        if key not in self._noticed and len(self.report.notices) < MAX_PROBLEMS:
            self._noticed.add(key)
            self.report.notices.append(f"{name}:{number}: {problem}.")

    def _reject(self, place: str, problem: str) -> None:
        self.report.rejected += 1
        if len(self.report.problems) < MAX_PROBLEMS:
            self._alike[problem] += 1
            message = f"{place}: {problem}."
            if self._alike[problem] <= MAX_ALIKE and message not in self.report.problems[-1:]:
                self.report.problems.append(message)
