"""Follows agents' logs as they grow, reading only what is new."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Literal

import msgspec
from msgspec import Struct

from lanescope.prompts.digests import utf8
from lanescope_collector.ingest.files import SUFFIXES, FileContent, oldest_first
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.ingest.logs.formats import log_formats
from lanescope_collector.ingest.logs.lines import Log, recognise
from lanescope_collector.ingest.logs.read_ahead import read_ahead
from lanescope_collector.ingest.report import Report
from lanescope_collector.ingest.rows import Settings
from lanescope_collector.store.store import Store

STATE = "watched.json"
# A log's place is kept in memory while it is in use. One that wakes later is read again, and only its new calls stored.
IDLE_SECONDS = 2 * 3600
MAX_OPEN = 64
_TAIL_BYTES = 256
Stamp = tuple[int, int]  # A file's size, and when it was changed.


class _State(Struct):
    format: Literal[1] = 1
    files: dict[int, Stamp] = {}  # By a digest of the path, which can name a person or a project.


class _Open(Struct):
    log: Log
    tail: bytes  # What came just before its offset. If that has changed, the file was rewritten.


def usual_folders() -> list[Path]:
    return [folder for each in log_formats() for folder in each.folders(Path.home(), os.environ)]


class Follower:
    def __init__(self, store: Store, settings: Settings, paths: Sequence[Path]) -> None:
        self._store = store
        self._settings = settings
        self._paths = paths
        self._importer = Importer(store, settings)
        self._open: dict[Path, _Open] = {}
        try:
            self._state = msgspec.json.decode(store.location.read(STATE) or b"{}", type=_State)
        except msgspec.DecodeError:
            self._state = _State()  # It only saves time.
        self.unchanged_logs = 0

    def poll(self, progress: Callable[[int, int], None] = lambda done, total: None) -> Report:
        """Store what has been written since the last time. `progress` is told of bytes."""
        stamps = dict(self._files())
        seen = {path: self._state.files.get(self._key(path)) for path in stamps}
        changed = oldest_first(
            path for path in stamps if seen[path] not in (stamps[path], _passed_over(stamps[path]))
        )
        self.unchanged_logs = sum(seen[path] == stamp for path, stamp in stamps.items())
        report = self._importer.report = Report()
        if not changed:
            return report
        done = 0
        total = sum(stamps[path][0] for path in changed)
        read = {}
        # Only a log that may soon grow has its reader kept, so any process can read the others.
        idle = {
            path: stamps[path][0] for path in changed if _is_idle(stamps[path]) and path not in self._open
        }
        readings = read_ahead(idle)
        try:
            for path in changed:
                progress(done, total)
                done += stamps[path][0]
                try:
                    if path in idle and (reading := next(readings)):
                        self._importer.add_log(reading, str(path))
                        is_log = True
                    else:
                        with path.open("rb") as file:
                            is_log = self._read(path, file)
                except (FileNotFoundError, PermissionError) as error:
                    report.notices.append(f"{path}: {error.strerror}.")
                    is_log = False
                read[self._key(path)] = stamps[path] if is_log else _passed_over(stamps[path])
                self._forget_if_idle(path, stamps[path])
            self._importer.flush()
        except BaseException:  # Nothing counts as read until it is stored.
            self._importer = Importer(self._store, self._settings)
            self._open = {}
            raise
        finally:
            readings.close()
        self._state.files.update(read)
        with self._store.storage_errors():
            self._store.location.replace(STATE, msgspec.json.encode(self._state), durable=False)
        return report

    def _read(self, path: Path, file: IO[bytes]) -> bool:
        known = self._open.pop(path, None)
        if known and _tail(file, known.log.offset) == known.tail:
            log = known.log
            stream = file
            plain = True
        else:
            file.seek(0)
            content = FileContent(file)
            if (log_format := recognise(content.head)) is None:
                self._importer.report.passed_over.append(str(path))
                return False
            log = Log(log_format, self._importer.digester)
            stream = content.buffered()
            plain = not content.compressed
        self._importer.add_log(log.read(stream, growing=plain), str(path))
        if plain:
            self._open[path] = _Open(log, _tail(file, log.offset))
        return True

    def _forget_if_idle(self, path: Path, stamp: Stamp) -> None:
        if _is_idle(stamp):
            self._open.pop(path, None)
        if len(self._open) > MAX_OPEN:
            del self._open[next(iter(self._open))]

    def _files(self) -> Iterator[tuple[Path, Stamp]]:
        for root in self._paths:
            found = (
                (p for p in root.rglob("[!.]*") if p.suffix.lower() in SUFFIXES) if root.is_dir() else [root]
            )
            for path in found:
                try:
                    if path.is_file():
                        yield path, ((status := path.stat()).st_size, status.st_mtime_ns)
                except OSError:
                    continue  # Deleted since it was listed.

    def _key(self, path: Path) -> int:
        return self._importer.digester("path", utf8(str(path.absolute())))


def _is_idle(stamp: Stamp) -> bool:
    return time.time() - stamp[1] / 1e9 > IDLE_SECONDS


def _passed_over(stamp: Stamp) -> Stamp:
    """How a file that is no log is noted."""
    return -1 - stamp[0], stamp[1]


def _tail(file: IO[bytes], offset: int) -> bytes:
    """Leaves the file at `offset`."""
    file.seek(max(0, offset - _TAIL_BYTES))
    return file.read(min(offset, _TAIL_BYTES))
