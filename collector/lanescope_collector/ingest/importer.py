"""Stores what trace files and agents' logs hold."""

import io
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO

from lanescope.prompts.digests import Digester
from lanescope_collector.ingest import compression
from lanescope_collector.ingest.files import Content, may_hold_traces, read_stream
from lanescope_collector.ingest.logs.lines import Log, recognise
from lanescope_collector.ingest.logs.spans import Logged, SpanMaker
from lanescope_collector.ingest.report import MAX_PROBLEMS, TRACES, Report
from lanescope_collector.ingest.rows import BATCH_LOAD, Row, RowMaker, Settings, store_rows
from lanescope_collector.ingest.shapes import Unfinished
from lanescope_collector.ingest.spans import Malformed, Span
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import literal

BATCH_LOGGED_CALLS = 10_000
MAX_ALIKE = 3  # More of one problem in one file are only counted.
MAX_COUNTED_SPANS = 50_000


class Importer:
    """Add files, then call `finish`. A bad record is reported, and the rest are kept."""

    def __init__(self, store: Store, settings: Settings | None = None) -> None:
        self._store, self._maker, self.report = store, RowMaker(settings or Settings()), Report()
        self.digester = Digester.from_environment()
        self._spans_of_logs = SpanMaker(store, self.digester)
        self._rows: list[Row] = []
        self._logged: list[Logged] = []
        self._weight = 0
        self._alike = Counter[str]()
        self._noticed: set[str] = set()
        self._counted: set[str] = set()
        self._call_ids: list[str] = []

    def add_path(
        self,
        path: Path,
        wrap: Callable[[IO[bytes]], IO[bytes]] = lambda stream: stream,
        *,
        named: bool = True,
    ) -> None:
        """A file that was not `named`, only found in a folder, is passed over if it is of no known kind."""
        try:
            file = path.open("rb")
        except OSError as error:
            self._reject(str(path), error.strerror or "cannot be read")
            return
        with file:
            self.add_stream(wrap(file), str(path), named=named)

    def add_stream(self, stream: IO[bytes], name: str, *, named: bool = True) -> None:
        content = Content(stream)
        self._alike.clear()
        if log_format := recognise(content.head):
            self.report.files[log_format.title] += 1
            self.add_log(Log(log_format, self.digester), io.BufferedReader(content), name)
        elif named or may_hold_traces(content, name):
            self._add_traces(content, name)
        else:
            self.report.passed_over.append(name)

    def add_log(self, log: Log, stream: IO[bytes], name: str, *, growing: bool = False) -> None:
        try:
            for number, problem in log.read(stream, growing=growing):
                self._notice(name, number, problem)
        except compression.ERRORS as error:
            self._reject(name, f"the file is damaged or cut short ({error})")
        for call in log.take():
            self._logged.append((log.format, call))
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
            self._rows, self._weight = [], 0
        self._store.compact()

    def finish(self) -> Report:
        self.flush()
        return self.report

    def settle_count(self, reader: DuckDbReader) -> None:
        """Several spans can tell of one call, which only the views can settle. Past a limit, the spans are counted."""
        if 0 < len(self._call_ids) <= MAX_COUNTED_SPANS:
            reader.refresh()
            (row,) = reader.rows(
                f"SELECT count(*) AS calls FROM calls WHERE call_id IN ({literal(self._call_ids)})"
            )
            self.report.calls[TRACES] = row["calls"]

    def _add_traces(self, content: Content, name: str) -> None:
        found = None
        for place, found in read_stream(content, name):
            self.add(found, f"{name}{place}")
        if found is None:
            self.report.without_spans.append(name)
        else:
            self.report.files[TRACES] += 1

    def _add_logged(self) -> None:
        logged, self._logged = self._logged, []
        for (log_format, call), span in zip(logged, self._spans_of_logs.new_spans(logged), strict=True):
            if self._counted.isdisjoint([call.key, *call.copy_of]):
                self._counted.add(call.key)
                self.report.calls[log_format.title] += 1
            if span is None:
                self.report.duplicates += 1
            else:
                self._row(span, f"a call in a {log_format.title} log")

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
