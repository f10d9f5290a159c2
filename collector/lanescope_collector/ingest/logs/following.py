"""Follows agents' logs as they grow, reading only what is new."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Literal

import msgspec
from msgspec import Struct

from lanescope.prompts.digests import utf8
from lanescope_collector.ingest.files import FileContent, oldest_first, paths_with_known_suffix
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.ingest.logs.calls import READERS_RELEASE
from lanescope_collector.ingest.logs.formats import log_formats
from lanescope_collector.ingest.logs.lines import Log, recognise
from lanescope_collector.ingest.logs.read_ahead import read_ahead
from lanescope_collector.ingest.report import Report
from lanescope_collector.ingest.rows import IngestSettings
from lanescope_collector.store.store import Store

STATE_FILE = "watched.json"
# A log's reader stays in memory until the log has been idle this long. If the log grows after that, it is read again
# from its start, and only its new calls are stored.
IDLE_SECONDS = 2 * 3600
MAX_ACTIVE_LOGS = 64
_TAIL_BYTES = 256


class _FileVersion(Struct, frozen=True):
    """A file's size and modification time, which show whether it has changed."""

    size: int
    mtime_ns: int

    def is_idle(self) -> bool:
        return time.time() - self.mtime_ns / 1e9 > IDLE_SECONDS


class _FileState(Struct, frozen=True):
    """The version of a file that was last read, and whether it turned out to be a log."""

    version: _FileVersion
    is_log: bool


class _SavedStates(Struct):
    """The contents of STATE_FILE, which lets a restarted follower skip the files that it has read.

    The key is a digest of the path, since a path can name a person or a project. The value is the file's size and
    modification time. For a file that is not a log, the size is saved as `-1 - size`, which is negative even for 0.
    """

    format: Literal[1] = 1
    readers_release: int = 0
    files: dict[int, tuple[int, int]] = {}

    def get(self, key: int) -> _FileState | None:
        if key not in self.files:
            return None
        saved_size, mtime_ns = self.files[key]
        is_log = saved_size >= 0
        size = saved_size if is_log else -1 - saved_size
        return _FileState(_FileVersion(size, mtime_ns), is_log=is_log)

    def put(self, key: int, state: _FileState) -> None:
        version = state.version
        saved_size = version.size if state.is_log else -1 - version.size
        self.files[key] = (saved_size, version.mtime_ns)


class _ActiveLog(Struct):
    """A log that may still grow, with its reader kept so that only new lines have to be read."""

    log: Log
    tail: bytes  # The bytes just before `log.offset`. If they have changed, the file was rewritten.


def usual_folders() -> list[Path]:
    """Return the folders in which the known agents keep their logs."""
    folders = []
    for log_format in log_formats():
        folders += log_format.folders(Path.home(), os.environ)
    return folders


class Follower:
    """Stores the new calls in the logs under some paths, each time that it is polled.

    A file is recorded as read only after its calls are stored, so the next poll repeats the work of one that failed.
    """

    def __init__(self, store: Store, settings: IngestSettings, paths: Sequence[Path]) -> None:
        self._store = store
        self._settings = settings
        self._paths = paths
        self._importer = Importer(store, settings)
        # The log that was read longest ago comes first.
        self._active: dict[Path, _ActiveLog] = {}
        self._saved = _load_states(store)
        self._unreadable: set[Path] = set()
        self.unchanged_logs = 0

    def poll(self, progress: Callable[[int, int], None] = lambda done, total: None) -> Report:
        """Store what has been written since the last poll. `progress` is given the bytes done and their total."""
        changed = self._find_changed_files()
        report = Report()
        self._importer.report = report
        if not changed:
            return report
        try:
            states = self._read_files(changed, progress)
            self._importer.flush()
        except BaseException:
            # The readers have moved past calls that were not stored, so they must start again.
            self._importer = Importer(self._store, self._settings)
            self._active = {}
            raise
        if not states:
            return report
        for path, state in states.items():
            self._saved.put(self._path_digest(path), state)
        with self._store.storage_errors():
            self._store.location.replace(STATE_FILE, msgspec.json.encode(self._saved), durable=False)
        return report

    def _find_changed_files(self) -> dict[Path, _FileVersion]:
        """Return the new and changed files, oldest first, and count the other logs in `unchanged_logs`."""
        versions = self._list_files()
        changed = []
        unchanged_logs = 0
        for path, version in versions.items():
            state = self._saved.get(self._path_digest(path))
            if state is None or state.version != version:
                changed.append(path)
            elif state.is_log:
                unchanged_logs += 1
        self.unchanged_logs = unchanged_logs
        return {path: versions[path] for path in oldest_first(changed)}

    def _list_files(self) -> dict[Path, _FileVersion]:
        versions = {}
        for root in self._paths:
            paths = paths_with_known_suffix(root) if root.is_dir() else [root]
            for path in paths:
                try:
                    if path.is_file():
                        status = path.stat()
                        versions[path] = _FileVersion(status.st_size, status.st_mtime_ns)
                except OSError:
                    continue  # The file has been deleted since it was listed.
        return versions

    def _read_files(
        self, versions: dict[Path, _FileVersion], progress: Callable[[int, int], None]
    ) -> dict[Path, _FileState]:
        """Give the files' new calls to the importer, and return the states to save once they are stored."""
        # An idle log's reader is not kept, so another process can read that log.
        idle_sizes = {}
        for path, version in versions.items():
            if version.is_idle() and path not in self._active:
                idle_sizes[path] = version.size

        states = {}
        done_bytes = 0
        total_bytes = sum(version.size for version in versions.values())
        with closing(read_ahead(idle_sizes)) as readings:
            for path, version in versions.items():
                progress(done_bytes, total_bytes)
                done_bytes += version.size
                try:
                    reading = next(readings) if path in idle_sizes else None
                    if reading:
                        self._importer.add_log(reading, str(path))
                        is_log = True
                    else:
                        with path.open("rb") as file:
                            is_log = self._import_new_lines(path, file)
                except OSError as error:
                    # No state is saved, so the next poll tries again.
                    if path not in self._unreadable:
                        self._importer.report.notices.append(f"{path}: {error.strerror}.")
                    self._unreadable.add(path)
                    continue
                self._unreadable.discard(path)
                states[path] = _FileState(version, is_log=is_log)
                self._evict_readers(path, version)
        return states

    def _import_new_lines(self, path: Path, file: IO[bytes]) -> bool:
        """Read a log from where its reader stopped, or else from its start. Return whether the file is a log."""
        active = self._active.pop(path, None)
        if active and _read_tail(file, active.log.offset) == active.tail:
            log = active.log
            stream = file
        else:
            file.seek(0)
            content = FileContent(file)
            log_format = recognise(content.head)
            if log_format is None:
                self._importer.report.skipped_files.append(str(path))
                return False
            log = Log(log_format, self._importer.digester, path)
            stream = content.buffered()
            if content.compressed:
                # A compressed file cannot be resumed at an offset, so its reader is not kept.
                self._importer.add_log(log.read(stream), str(path))
                return True
        self._importer.add_log(log.read(stream, growing=True), str(path))
        self._active[path] = _ActiveLog(log, _read_tail(file, log.offset))
        return True

    def _evict_readers(self, path: Path, version: _FileVersion) -> None:
        """Drop this log's reader if the log is idle, and the least recently used reader if there are too many."""
        if version.is_idle():
            self._active.pop(path, None)
        if len(self._active) > MAX_ACTIVE_LOGS:
            least_recent = next(iter(self._active))
            del self._active[least_recent]

    def _path_digest(self, path: Path) -> int:
        return self._importer.digester("path", utf8(str(path.absolute())))


def _load_states(store: Store) -> _SavedStates:
    with suppress(msgspec.DecodeError):
        saved = msgspec.json.decode(store.location.read(STATE_FILE) or b"{}", type=_SavedStates)
        if saved.readers_release == READERS_RELEASE:
            return saved
    # Nothing is lost by starting afresh: the logs are read again, and known calls are not stored twice.
    return _SavedStates(readers_release=READERS_RELEASE)


def _read_tail(file: IO[bytes], offset: int) -> bytes:
    """Return the bytes just before `offset`, and leave the file positioned at `offset`."""
    file.seek(max(0, offset - _TAIL_BYTES))
    return file.read(min(offset, _TAIL_BYTES))
