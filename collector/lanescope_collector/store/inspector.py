"""Knows which of a table's files are damaged, at a cost that a reader can bear on every start."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pyarrow.fs
from msgspec import Struct

from lanescope_collector.store.datafiles import DataFile, is_intact
from lanescope_collector.store.location import Location

# A check reads at most this much of the files that seem untouched, newest first. A running collector reads the rest.
LOCAL_BYTES = 256 * 2**20
REMOTE_BYTES = 16 * 2**20
REMOTE_SECONDS = 60  # How long the result of a check of object storage is reused.
CLOCK_SLACK_MS = 2000


class _FileState(Struct, frozen=True):
    size: int | None
    mtime_ns: int | None
    is_suspect: bool


class _Verdict(Struct, frozen=True):
    """The result of checking a file, and the state that the file was in."""

    state: _FileState
    fault: str | None


class Inspector:
    """Checks a table's files. A file is checked again only when its size, time or suspect mark changes."""

    def __init__(self, location: Location, table: str) -> None:
        self._location = location
        self._table = table
        self._verdicts: dict[str, _Verdict] = {}
        self._lock = threading.Lock()
        self._checked_at = float("-inf")

    def faults(self, files: Sequence[DataFile], committed_ms: Mapping[str, int]) -> dict[DataFile, str]:
        """Return those of the files that are damaged, each with a description of its fault."""
        location = self._location
        with self._lock:
            if location.local or time.monotonic() > self._checked_at + REMOTE_SECONDS:
                self._checked_at = time.monotonic()
                wanted = list(files)
                suspects = {entry.base_name for entry in location.listing(f"{self._table}/_damaged")}
            else:
                wanted = [file for file in files if file.name not in self._verdicts]
                suspects = set()
            bytes_left = LOCAL_BYTES if location.local else REMOTE_BYTES
            entries = location.filesystem.get_file_info([self._path(file) for file in wanted])
            for file, entry in zip(reversed(wanted), reversed(entries), strict=True):
                state = _FileState(entry.size, entry.mtime_ns, is_suspect=file.name in suspects)
                previous = self._verdicts.get(file.name)
                if previous is not None and previous.state == state:
                    continue
                modified_ms = (entry.mtime_ns or 0) // 10**6
                touched = modified_ms > committed_ms.get(file.name, 0) + CLOCK_SLACK_MS
                must_read = touched or state.is_suspect or previous is not None
                bytes_left -= file.size
                fault = self._fault(file, entry, read=must_read or bytes_left >= 0)
                self._verdicts[file.name] = _Verdict(state, fault)
            self._verdicts = {file.name: self._verdicts[file.name] for file in files}
            damaged = {}
            for file in files:
                if fault := self._verdicts[file.name].fault:
                    damaged[file] = fault
            return damaged

    def examine(self, file: DataFile) -> str | None:
        """Read the whole file now, and return its fault, if it has one."""
        entry = self._location.filesystem.get_file_info(self._path(file))
        return self._fault(file, entry, read=True)

    def mark_suspect(self, file: DataFile) -> None:
        """Leave a mark that makes every process check this file in full."""
        with suppress(OSError):
            self._location.replace(f"{self._table}/_damaged/{file.name}", b"", durable=False)
        self._checked_at = float("-inf")

    def _fault(self, file: DataFile, entry: pyarrow.fs.FileInfo, read: bool) -> str | None:
        shown = f"{self._location.uri}/{self._table}/{file.name}"
        if not entry.is_file:
            return f"{shown} is missing"
        if entry.size != file.size:
            return f"{shown} has {entry.size:,} bytes, not {file.size:,}"
        if read and not is_intact(self._location.filesystem, self._path(file), file):
            return f"{shown} does not match its checksum"
        return None

    def _path(self, file: DataFile) -> str:
        return f"{self._location.root}/{self._table}/{file.name}"
