"""Knows which of a table's files are damaged, at a cost that a reader can bear on every start."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import pyarrow.fs

from lanescope_collector.store.datafiles import DataFile, is_intact
from lanescope_collector.store.location import Location

# A look reads this much at most of files that seem untouched, the newest first. A running collector reads the rest.
LOCAL_BYTES = 256 * 2**20
REMOTE_BYTES = 16 * 2**20
REMOTE_SECONDS = 60  # How long a look at object storage holds.
CLOCK_SLACK_MS = 2000


class Inspector:
    def __init__(self, location: Location, table: str) -> None:
        self._location = location
        self._table = table
        self._verdicts: dict[
            str, tuple[object, str | None]
        ] = {}  # With the size and time that each holds for.
        self._lock = threading.Lock()
        self._looked = float("-inf")

    def faults(self, files: Sequence[DataFile], committed_ms: Mapping[str, int]) -> dict[DataFile, str]:
        location = self._location
        with self._lock:
            due = location.local or time.monotonic() > self._looked + REMOTE_SECONDS
            if due:
                self._looked = time.monotonic()
            wanted = [file for file in files if due or file.name not in self._verdicts]
            accused = (
                {entry.base_name for entry in location.listing(f"{self._table}/_damaged")} if due else set()
            )
            allowance = LOCAL_BYTES if location.local else REMOTE_BYTES
            for file, entry in reversed(
                list(
                    zip(wanted, location.filesystem.get_file_info(list(map(self._path, wanted))), strict=True)
                )
            ):
                stamp = (entry.size, entry.mtime_ns, file.name in accused)
                if self._verdicts.get(file.name, (None, None))[0] != stamp:
                    touched = (entry.mtime_ns or 0) // 10**6 > committed_ms.get(file.name, 0) + CLOCK_SLACK_MS
                    allowance -= file.size
                    read = touched or file.name in accused or file.name in self._verdicts or allowance >= 0
                    self._verdicts[file.name] = (stamp, self._fault(file, entry, read))
            self._verdicts = {file.name: self._verdicts[file.name] for file in files}
            return {file: fault for file in files if (fault := self._verdicts[file.name][1])}

    def examine(self, file: DataFile) -> str | None:
        """Read all of it now."""
        return self._fault(file, self._location.filesystem.get_file_info(self._path(file)), True)

    def mark_suspect(self, file: DataFile) -> None:
        """Have every process read this file for itself."""
        with suppress(OSError):
            self._location.replace(f"{self._table}/_damaged/{file.name}", b"", durable=False)
        self._looked = float("-inf")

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
