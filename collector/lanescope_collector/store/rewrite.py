"""Replaces files: merges small ones, and cuts rows out. Both go through the table's synced write path."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from lanescope_collector.store.datafiles import Damaged, DataFile, is_of_older_format
from lanescope_collector.store.table import Conflict, Table

TIERS = (1_500_000, 25_000_000)  # Files under each size are merged with each other.
MIN_FILES = 16
MAX_MERGE_BYTES = 200_000_000
GROUP_BYTES = 32 * 2**20  # In memory, for each kind of span.


def row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Regroup rows into row groups of one kind of span each, so that a query on calls reads no allocations."""
    waiting: dict[str | None, list[pa.Table]] = {}
    sizes: dict[str | None, int] = {}
    for table in tables:
        kinds = pc.unique(table["kind"]).to_pylist() if "span_id" in table.schema.names else [None]
        for kind in kinds:
            part = table if len(kinds) == 1 else table.filter(pc.equal(table["kind"], kind))
            size = part.get_total_buffer_size()
            if kind in waiting and sizes[kind] + size > GROUP_BYTES:
                del sizes[kind]
                yield pa.concat_tables(waiting.pop(kind))
            waiting.setdefault(kind, []).append(part)
            sizes[kind] = sizes.get(kind, 0) + size
    yield from map(pa.concat_tables, waiting.values())


def read_rows(table: Table, files: Iterable[DataFile]) -> Iterator[pa.Table]:
    """Yield the row groups of these files. Raise Damaged before yielding any row of a damaged file."""
    for file in files:
        if fault := table.inspector.examine(file):
            table.inspector.mark_suspect(file)
            raise Damaged(fault)
        with table.open(file) as parquet:
            for index in range(parquet.num_row_groups):
                yield table.conform(parquet.read_row_group(index, use_threads=False))
                # Arrow keeps freed memory for reuse, which would add half again to a merge's peak.
                pa.default_memory_pool().release_unused()


def compact(table: Table) -> bool:
    """Merge the files of the first size tier that has enough of them. Return whether a merge was committed."""
    files = table.undamaged_files()
    for floor, ceiling in zip((0, *TIERS), TIERS, strict=False):
        tier = [file for file in files if floor <= file.size < ceiling]
        if len(tier) >= MIN_FILES:
            while sum(file.size for file in tier) > MAX_MERGE_BYTES:
                tier.pop()
            return _merge(table, tier)
    return False


def renew(table: Table) -> bool:
    """Write one file of an older format again, with the current columns."""
    if not any(map(is_of_older_format, table.snapshot()[1])):
        return False
    for file in filter(is_of_older_format, table.undamaged_files()):
        return _merge(table, [file])
    return False


def _merge(table: Table, files: Sequence[DataFile]) -> bool:
    merged = table.write(row_groups(read_rows(table, files)))
    return swap(table, files, merged, data_change=False)


class Removal(Struct, frozen=True):
    """The rows from `first_ms` to `last_ms`, of these services or of all."""

    first_ms: int = 0
    last_ms: int = 2**53
    services: tuple[str, ...] = ()

    def covers(self, file: DataFile) -> bool:
        return not self.services and self.first_ms <= file.first_ms and file.last_ms <= self.last_ms

    def includes(self, other: "Removal") -> bool:
        has_its_services = not self.services or (other.services and set(other.services) <= set(self.services))
        return bool(has_its_services) and self.first_ms <= other.first_ms and other.last_ms <= self.last_ms

    def takes(self, service: str, time_ms: int) -> bool:
        return self.first_ms <= time_ms <= self.last_ms and (not self.services or service in self.services)

    def spares(self, rows: pa.Table) -> pa.Table:
        """Return the rows that this removal keeps."""
        time = pc.field("time").cast(pa.int64())
        removed = (time >= self.first_ms * 1000) & (time <= self.last_ms * 1000)
        if self.services:
            removed = removed & pc.field("service").isin(self.services)
        return rows.filter(~removed)


def prune(table: Table, removal: Removal, freed: Callable[[], None]) -> int:
    """Remove rows from a table, and return their number. `freed` is called after each step.

    Whole files go first, since removing them needs no free space.
    """
    removed = 0
    while True:
        _, files = table.snapshot()
        whole = [file for file in files if removal.covers(file)]
        if not whole:
            break
        if swap(table, whole, None, data_change=True):
            removed += sum(file.rows for file in whole)
        freed()
    done: set[DataFile] = set()
    while True:
        touched = [
            file for file in table.undamaged_files() if file.overlaps(removal.first_ms, removal.last_ms)
        ]
        pending = [file for file in touched if file not in done]
        if not pending:
            break
        file = pending[0]
        kept_rows = map(removal.spares, read_rows(table, [file]))
        kept = table.write(row_groups(kept_rows))
        done.add(file)
        if kept:
            done.add(kept)
        if kept and kept.rows == file.rows:
            table.location.delete(f"{table.name}/{kept.name}")
        elif swap(table, [file], kept, data_change=True):
            removed += file.rows - (kept.rows if kept else 0)
            freed()
        elif kept:
            table.location.delete(f"{table.name}/{kept.name}")
    return removed


def swap(table: Table, old: Sequence[DataFile], new: DataFile | None, *, data_change: bool) -> bool:
    """Commit `new` in place of `old`.

    Return False if another process replaced one of `old` first. Vacuum then deletes the unused file.
    """
    with table.locked():
        while set(old) <= set(table.snapshot()[1]):
            try:
                table.commit([new] if new else [], old, data_change=data_change)
                return True
            except Conflict:
                continue
    return False
