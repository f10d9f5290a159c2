"""The files in a table's folder that its log does not list. Only those that are known to be needless are deleted."""

import time
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.fs

from lanescope_collector.store import datafiles, delta_log
from lanescope_collector.store.datafiles import DataFile
from lanescope_collector.store.duplicates import NewRows
from lanescope_collector.store.table import GRACE_HOURS, Table


def replaced(table: Table) -> dict[str, float]:
    """Return the files that a merge or a prune has removed, each with the Unix time of its removal."""
    removed_at = {}
    for action in delta_log.actions(table.location, table.name, "remove"):
        removed_at[action["path"]] = (action.get("deletionTimestamp") or 0) / 1000
    for note in table.location.listing(f"{table.name}/_replaced"):
        for name in merged_into(table, note.base_name):
            removed_at[name] = note.mtime_ns / 1e9
    return removed_at


def merged_into(table: Table, name: str) -> list[str]:
    """Return the names of the files that the note `name` lists. A merge names its note after its output."""
    note = table.location.read(f"{table.name}/_replaced/{name}") or b""
    return note.decode(errors="replace").split()


def stored(table: Table) -> list[pyarrow.fs.FileInfo]:
    """Return the Parquet files in the table's folder, whether or not the log lists them."""
    return [entry for entry in table.location.listing(table.name) if entry.base_name.endswith(".parquet")]


def intact(table: Table, entry: pyarrow.fs.FileInfo) -> DataFile | None:
    """Read a file in full, and return its description, or None if it is damaged."""
    file = datafiles.from_name(entry.base_name, entry.size)
    if file is None:
        return datafiles.from_content(table.location.filesystem, entry.path, entry.size)
    if table.inspector.examine(file):
        return None
    return file


def missing_rows(table: Table, file: DataFile, live: list[DataFile]) -> int:
    """Return the number of rows in `file` that no live file holds."""
    with table.open(file) as parquet:
        keys = parquet.read(NewRows.columns(table))
        return len(NewRows(table, keys).check(live))


def orphans(table: Table, seconds: float = 0) -> Iterator[tuple[str, int]]:
    """Yield the name of each orphaned file, with the number of rows that only it holds.

    An orphan is intact, at least `seconds` old, and neither live nor known to have been replaced.
    """
    with table.locked():
        entries = stored(table)
        _, files = table.snapshot()
        live = {file.name for file in files}
        unlisted = [entry for entry in entries if entry.base_name not in live and _age(entry) >= seconds]
        removed_at = replaced(table) if unlisted else {}
    for entry in unlisted:
        if entry.base_name in removed_at:
            continue
        try:
            if file := intact(table, entry):
                yield file.name, missing_rows(table, file, table.undamaged_files())
        except (OSError, pa.ArrowException):
            continue  # Another process has changed the table meanwhile.


def vacuum(table: Table, *, now: bool = False) -> None:
    """Delete the files that were replaced over an hour ago or, with `now`, all replaced files."""
    location = table.location
    grace_seconds = 3600 * GRACE_HOURS
    with table.locked():
        _, files = table.snapshot()
        live = {file.name for file in files}
        # A repair may need the replaced files, so they stay while there is damage.
        if not table.layout.derived:
            if table.log_fault():
                return
            if table.file_faults() and not now:
                return
    entries = location.listing(table.name)
    not_live = {entry.base_name for entry in entries} - live
    cutoff = time.time()
    if not now:
        cutoff -= grace_seconds

    for note in location.listing(f"{table.name}/_replaced"):
        if note.mtime_ns / 1e9 > cutoff:
            continue
        # The inputs of a merge are the only other copy of its output, so check that before deleting them.
        merged = _live_file(table, note.base_name)
        if merged and not table.layout.derived and table.inspector.examine(merged):
            table.inspector.mark_suspect(merged)
            return
        for name in not_live.intersection(merged_into(table, note.base_name)):
            location.delete(f"{table.name}/{name}")
            not_live.remove(name)
        location.delete(f"{table.name}/_replaced/{note.base_name}")

    # What remains has no expired note: files that only the log knows were removed, drafts, and orphans.
    old = {entry.base_name for entry in entries if now or _age(entry) >= 2 * grace_seconds}
    old &= not_live
    removed_at = replaced(table) if old else {}
    needless = {name for name in old if name in removed_at and removed_at[name] <= cutoff}
    for entry in entries:
        if entry.base_name.startswith(".draft-") and _age(entry) >= grace_seconds:
            needless.add(entry.base_name)
    if old - set(removed_at):
        for name, unique_rows in orphans(table, grace_seconds):
            if not unique_rows or table.layout.derived:
                needless.add(name)
    for name in needless:
        location.delete(f"{table.name}/{name}")


def _live_file(table: Table, name: str) -> DataFile | None:
    _, files = table.snapshot(refresh=False)
    for file in files:
        if file.name == name:
            return file
    return None


def _age(entry: pyarrow.fs.FileInfo) -> float:
    return float(time.time() - entry.mtime_ns / 1e9)
