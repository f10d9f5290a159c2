"""Replaces files: merges small ones, and cuts rows out. Both go through the table's synced write path."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from lanescope_collector.store.table import Conflict, DataFile, Table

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
    for file in files:
        with table.open(file) as parquet:
            for index in range(parquet.num_row_groups):
                yield table.conform(parquet.read_row_group(index, use_threads=False))


def outside(rows: Iterable[pa.Table], first_ms: int, last_ms: int) -> Iterator[pa.Table]:
    for table in rows:
        times = table["time"].cast(pa.int64())
        yield table.filter(pc.or_(pc.less(times, first_ms * 1000), pc.greater(times, last_ms * 1000)))


def compact(table: Table) -> bool:
    """Merge one tier if it is due."""
    _, files = table.snapshot()
    for floor, ceiling in zip((0, *TIERS), TIERS, strict=False):
        tier = [file for file in files if floor <= file.size < ceiling]
        if len(tier) >= MIN_FILES:
            while sum(file.size for file in tier) > MAX_MERGE_BYTES:
                tier.pop()
            return swap(table, tier, table.write(row_groups(read_rows(table, tier))), data_change=False)
    return False


def prune(table: Table, before_ms: int) -> int:
    """Remove rows older than `before_ms`, and return their number."""
    while old := [file for file in table.snapshot()[1] if file.first_ms < before_ms]:
        mixed = [file for file in old if file.last_ms >= before_ms]
        kept = table.write(row_groups(outside(read_rows(table, mixed), -1, before_ms - 1))) if mixed else None
        if swap(table, old, kept, data_change=True):
            return sum(file.rows for file in old) - (kept.rows if kept else 0)
    return 0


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
