"""Stores what trace files and agents' logs hold."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO

from lanescope.prompts.digests import Digester
from lanescope_collector.ingest.columns import store_rows
from lanescope_collector.ingest.files import FileContent, may_hold_traces, read_stream
from lanescope_collector.ingest.logs.calls import NS_PER_MS
from lanescope_collector.ingest.logs.lines import NOT_KNOWN, Log, LogProgress, recognise
from lanescope_collector.ingest.logs.projects import Projects
from lanescope_collector.ingest.logs.read_ahead import read_ahead
from lanescope_collector.ingest.logs.spans import ServiceCall, SpanMaker
from lanescope_collector.ingest.report import MAX_PROBLEMS, TRACES, Report
from lanescope_collector.ingest.rows import BATCH_LOAD, IngestSettings, Row, RowMaker
from lanescope_collector.ingest.shapes import UNKNOWN_SHAPE, Unfinished
from lanescope_collector.ingest.spans import Malformed, Span
from lanescope_collector.store import pruned
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import id_set

BATCH_LOGGED_CALLS = 10_000
MAX_REPEATS = 3  # Further repeats of one problem in one file are counted, but not listed.
MAX_COUNTED_SPANS = 50_000


class Importer:
    """Stores files in batches: add them, then call `finish`. A bad record is reported, and the rest are kept.

    What has been added is either stored or pending, and `flush` stores all that is pending.
    """

    def __init__(self, store: Store, settings: IngestSettings | None = None) -> None:
        self._store = store
        self._row_maker = RowMaker(settings or IngestSettings())
        self.report = Report()
        self.digester = Digester.from_environment()
        self._span_maker = SpanMaker(store, self.digester)
        self._projects = Projects(store.location, self.digester)
        self._pending_rows: list[Row] = []
        self._pending_calls: list[ServiceCall] = []
        self._pending_load = 0
        self._problem_counts = Counter[str]()
        self._notice_keys: set[str] = set()
        self._counted_call_keys: set[str] = set()
        self._call_ids: list[str] = []

    def add_paths(
        self, paths: Sequence[Path], named: Collection[Path], advance: Callable[[int], None]
    ) -> None:
        """Add files. One of no known kind is skipped, unless the user `named` it and not just its folder.

        `advance` is called with numbers of bytes as they are read.
        """
        sizes = {path: path.stat().st_size for path in paths}
        with closing(read_ahead(sizes)) as readings:
            for (path, size), reading in zip(sizes.items(), readings, strict=True):
                if reading:
                    self.add_log(reading, str(path))
                    advance(size)
                else:
                    self._add_path(path, named=path in named, advance=advance)

    def _add_path(self, path: Path, named: bool, advance: Callable[[int], None]) -> None:
        try:
            file = path.open("rb")
        except OSError as error:
            self._reject(str(path), error.strerror or "cannot be read")
            return
        with file:
            self._add_content(FileContent(file, advance), str(path), named, path)

    def add_stream(self, stream: IO[bytes], name: str, *, named: bool = True) -> None:
        self._add_content(FileContent(stream), name, named)

    def _add_content(self, content: FileContent, name: str, named: bool, path: Path | None = None) -> None:
        self._problem_counts.clear()
        if log_format := recognise(content.head):
            log = Log(log_format, self.digester, path)
            self.add_log(log.read(content.buffered()), name)
        elif named or may_hold_traces(content, name):
            self._add_traces(content, name)
        else:
            self.report.skipped_files.append(name)

    def add_log(self, reading: LogProgress, name: str) -> None:
        self.report.files[reading.title] += 1
        for problem, number in reading.bad_lines.items():
            self._notice(name, number, problem)
        if reading.damage:
            self._problem_counts.clear()
            self._reject(name, reading.damage)
        for call in reading.calls:
            if self._counted_call_keys.isdisjoint([call.key, *call.copy_of]):
                self._counted_call_keys.add(call.key)
                self.report.calls[reading.title] += 1
            self._pending_calls.append(ServiceCall(reading.service, call))
            if len(self._pending_calls) >= BATCH_LOGGED_CALLS:
                self.flush()

    def add(self, found: Span | Malformed, place: str = "") -> None:
        """Add one span, or report a problem at this place in a file."""
        if row := self._queue_row(found, place):
            self._pending_load += row.load
            if row.kind in ("call", "model_call"):
                self.report.calls[TRACES] += 1
                if len(self._call_ids) <= MAX_COUNTED_SPANS:
                    self._call_ids.append(row.span_id)
            if self._pending_load >= BATCH_LOAD:
                self.flush()

    def flush(self) -> None:
        if self._pending_calls:
            self._queue_logged_calls()
        if self._pending_rows:
            stored = len(store_rows(self._store, self._pending_rows))
            self.report.stored += stored
            self.report.duplicates += len(self._pending_rows) - stored
            self._pending_rows = []
            self._pending_load = 0
        self._store.compact()

    def finish(self) -> Report:
        self.flush()
        return self.report

    def correct_call_count(self, reader: DuckDbReader) -> None:
        """Correct the report's count of calls, since several spans can describe one call.

        Only the views can tell which do. Above MAX_COUNTED_SPANS, the count of spans is left as it is.
        """
        if 0 < len(self._call_ids) <= MAX_COUNTED_SPANS:
            reader.refresh()
            (row,) = reader.rows(
                f"SELECT count(*) AS calls FROM calls WHERE call_id IN {id_set(self._call_ids)}"
            )
            self.report.calls[TRACES] = row["calls"]

    def _add_traces(self, content: FileContent, name: str) -> None:
        is_empty = True
        for place, span in read_stream(content, name):
            is_empty = False
            self.add(span, f"{name}{place}")
        if is_empty:
            self.report.without_spans.append(name)
        else:
            self.report.files[TRACES] += 1

    def _queue_logged_calls(self) -> None:
        with self._store.storage_errors():
            removals = pruned.removals(self._store.location)
        calls = []
        for logged in self._pending_calls:
            time_ms = logged.call.start_ns // NS_PER_MS
            if any(removal.takes(logged.service, time_ms) for removal in removals):
                self.report.pruned += 1
            else:
                calls.append(logged)
        self._pending_calls = []
        spans = self._span_maker.new_spans(calls)
        for logged, span in zip(calls, spans, strict=True):
            if span is None:
                self.report.duplicates += 1
            else:
                if folder := logged.call.folder:
                    with self._store.storage_errors():
                        logged.call.record.task = self._projects.name_of(folder)
                self._queue_row(span, f"a call in a log of {logged.service}")

    def _queue_row(self, found: Span | Malformed, place: str) -> Row | None:
        """Add a span's row to the pending rows and return it, or report why it has none."""
        row = found if isinstance(found, Malformed) else self._row_maker.make(found)
        if isinstance(row, Unfinished):
            self.report.unfinished += 1
        elif isinstance(row, Malformed):
            self._reject(place, str(row))
        else:
            self._pending_rows.append(row)
            self._pending_rows.extend(row.passes)
            return row
        return None

    def _notice(self, name: str, number: int, problem: str) -> None:
        """Report a bad line of a log: an unknown type once for all files, and other problems once for each file."""
        key = problem if NOT_KNOWN in problem else f"{name} {problem}"
        if key not in self._notice_keys and len(self.report.notices) < MAX_PROBLEMS:
            self._notice_keys.add(key)
            self.report.notices.append(f"{name}:{number}: {problem}.")

    def _reject(self, place: str, problem: str) -> None:
        self.report.rejected += 1
        if len(self.report.problems) < MAX_PROBLEMS:
            self._problem_counts[problem] += 1
            # One message is enough for a file of another shape, since all of its records have that shape.
            most_repeats = 1 if UNKNOWN_SHAPE in problem else MAX_REPEATS
            message = f"{place}: {problem}."
            repeats_last = self.report.problems[-1:] == [message]
            if self._problem_counts[problem] <= most_repeats and not repeats_last:
                self.report.problems.append(message)
