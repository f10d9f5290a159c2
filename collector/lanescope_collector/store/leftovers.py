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
    """The files that a merge or a prune has taken out, and when."""
    found = {
        each["path"]: (each.get("deletionTimestamp") or 0) / 1000
        for each in delta_log.actions(table.location, table.name, "remove")
    }
    for note in table.location.listing(f"{table.name}/_replaced"):
        found |= dict.fromkeys(merged_into(table, note.base_name), note.mtime_ns / 1e9)
    return found


def merged_into(table: Table, name: str) -> list[str]:
    return (table.location.read(f"{table.name}/_replaced/{name}") or b"").decode(errors="replace").split()


def stored(table: Table) -> list[pyarrow.fs.FileInfo]:
    return [entry for entry in table.location.listing(table.name) if entry.base_name.endswith(".parquet")]


def intact(table: Table, entry: pyarrow.fs.FileInfo) -> DataFile | None:
    if file := datafiles.from_name(entry.base_name, entry.size):
        return None if table.inspector.examine(file) else file
    return datafiles.from_content(table.location.filesystem, entry.path, entry.size)


def missing_rows(table: Table, file: DataFile, live: list[DataFile]) -> int:
    """How many of its rows no live file holds."""
    with table.open(file) as parquet:
        return len(NewRows(table, parquet.read(NewRows.columns(table))).check(live))


def orphans(table: Table, seconds: float = 0) -> Iterator[tuple[str, int]]:
    """Each intact file of that age that nothing accounts for, with the number of rows that only it holds."""
    with table.locked():
        entries = stored(table)
        listed = {file.name for file in table.snapshot()[1]}
        unlisted = [entry for entry in entries if entry.base_name not in listed and _age(entry) >= seconds]
        gone = replaced(table) if unlisted else {}
    for entry in (entry for entry in unlisted if entry.base_name not in gone):
        try:
            if file := intact(table, entry):
                yield file.name, missing_rows(table, file, table.sound_files())
        except (OSError, pa.ArrowException):
            continue  # Another process has moved on meanwhile.


def vacuum(table: Table, *, now: bool = False) -> None:
    """Delete what was replaced over an hour ago or, with `now`, all of it. While there is damage, a repair may need it."""
    location = table.location
    grace = 3600 * GRACE_HOURS
    with table.locked():
        live = {file.name for file in table.snapshot()[1]}
        if not table.layout.derived and (table.log_fault() or (table.file_faults() and not now)):
            return
    entries = location.listing(table.name)
    present = {entry.base_name for entry in entries}
    cutoff = time.time() - (0 if now else grace)
    for note in location.listing(f"{table.name}/_replaced"):
        if note.mtime_ns / 1e9 <= cutoff:
            # What a merge read is the only other copy of what it wrote.
            merged = next(
                (file for file in table.snapshot(refresh=False)[1] if file.name == note.base_name), None
            )
            if merged and not table.layout.derived and table.inspector.examine(merged):
                table.inspector.mark_suspect(merged)
                return
            for name in present.intersection(merged_into(table, note.base_name)) - live:
                location.delete(f"{table.name}/{name}")
                present.remove(name)
            location.delete(f"{table.name}/_replaced/{note.base_name}")
    old = {entry.base_name for entry in entries if now or _age(entry) >= 2 * grace} & present - live
    gone = replaced(table) if old else {}
    needless = {name for name in old if gone.get(name, float("inf")) <= cutoff}
    needless |= {
        entry.base_name for entry in entries if entry.base_name.startswith(".draft-") and _age(entry) >= grace
    }
    if old - set(gone):
        needless |= {name for name, rows in orphans(table, grace) if not rows or table.layout.derived}
    for name in needless:
        location.delete(f"{table.name}/{name}")


def _age(entry: pyarrow.fs.FileInfo) -> float:
    return float(time.time() - entry.mtime_ns / 1e9)
