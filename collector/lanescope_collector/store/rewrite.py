"""Replaces files: merges small ones, and cuts rows out. Both go through the table's synced write path."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from lanescope_collector.store.datafiles import Damaged, DataFile, is_of_format_1
from lanescope_collector.store.table import Conflict, Table

TIERS = (1_500_000, 25_000_000)  # Files under each size are merged with each other.
MIN_FILES = 16
MAX_MERGE_BYTES = 200_000_000
GROUP_BYTES = 32 * 2**20  # In memory, for each kind of span.


def row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Groups of a good size. Each holds one kind of span, so that a query on calls never reads an allocation."""
    waiting: dict[str | None, list[pa.Table]] = {}
    sizes: dict[str | None, int] = {}
    for table in tables:
        kinds = pc.unique(table["kind"]).to_pylist() if "span_id" in table.schema.names else [None]
        for kind in kinds:
            part = table if len(kinds) == 1 else table.filter(pc.equal(table["kind"], kind))
            waiting.setdefault(kind, []).append(part)
            sizes[kind] = sizes.get(kind, 0) + part.get_total_buffer_size()
            if sizes[kind] >= GROUP_BYTES:
                del sizes[kind]
                yield pa.concat_tables(waiting.pop(kind))
    yield from map(pa.concat_tables, waiting.values())


def read_rows(table: Table, files: Iterable[DataFile]) -> Iterator[pa.Table]:
    """Raises Damaged before it gives a row of a file that is not as it was written."""
    for file in files:
        if fault := table.inspector.examine(file):
            table.inspector.mark_suspect(file)
            raise Damaged(fault)
        with table.open(file) as parquet:
            for index in range(parquet.num_row_groups):
                yield table.conform(parquet.read_row_group(index, use_threads=False))


def compact(table: Table) -> bool:
    """Merge one tier if it is due."""
    files = table.sound_files()
    for floor, ceiling in zip((0, *TIERS), TIERS, strict=False):
        tier = [file for file in files if floor <= file.size < ceiling]
        if len(tier) >= MIN_FILES:
            while sum(file.size for file in tier) > MAX_MERGE_BYTES:
                tier.pop()
            return swap(table, tier, table.write(row_groups(read_rows(table, tier))), data_change=False)
    return False


def renew(table: Table) -> bool:
    """Write one file of format 1 again, with today's columns."""
    if not any(map(is_of_format_1, table.snapshot()[1])):
        return False
    for file in filter(is_of_format_1, table.sound_files()):
        return swap(table, [file], table.write(row_groups(read_rows(table, [file]))), data_change=False)
    return False


class Removal(Struct, frozen=True):
    """The rows from `first_ms` to `last_ms`, of these services or of all."""

    first_ms: int = 0
    last_ms: int = 2**53
    services: tuple[str, ...] = ()

    def touches(self, file: DataFile) -> bool:
        return file.first_ms <= self.last_ms and file.last_ms >= self.first_ms

    def covers(self, file: DataFile) -> bool:
        return not self.services and self.first_ms <= file.first_ms and file.last_ms <= self.last_ms

    def spares(self, rows: pa.Table) -> pa.Table:
        time = pc.field("time").cast(pa.int64())
        removed = (time >= self.first_ms * 1000) & (time <= self.last_ms * 1000)
        return rows.filter(~(removed & pc.field("service").isin(self.services) if self.services else removed))


def prune(table: Table, removal: Removal, freed: Callable[[], None]) -> int:
    """Returns the number of rows removed. Whole files go first, which needs no room. `freed` follows each step."""
    removed = 0
    done = set[DataFile]()
    while whole := list(filter(removal.covers, table.snapshot()[1])):
        removed += swap(table, whole, None, data_change=True) * sum(file.rows for file in whole)
        freed()
    while file := next(
        (each for each in table.sound_files() if removal.touches(each) and each not in done), None
    ):
        kept = table.write(row_groups(map(removal.spares, read_rows(table, [file]))))
        done |= {file, kept or file}
        if kept and kept.rows == file.rows:
            table.location.delete(f"{table.name}/{kept.name}")
        elif swap(table, [file], kept, data_change=True):
            removed += file.rows - (kept.rows if kept else 0)
            freed()
        elif kept:
            table.location.delete(f"{table.name}/{kept.name}")
    return removed


def swap(table: Table, old: Sequence[DataFile], new: DataFile | None, *, data_change: bool) -> bool:
    """False if another process replaced one of `old` first. Vacuum then clears the unused file."""
    with table.locked():
        while set(old) <= set(table.snapshot()[1]):
            try:
                table.commit([new] if new else [], old, data_change=data_change)
                return True
            except Conflict:
                continue
    return False
