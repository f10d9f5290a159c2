"""Finds the spans of a batch that are already stored."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lanescope_collector.store.table import DataFile, Table


class Survivors:
    """The rows of a batch that are new, as far as the files checked so far show."""

    def __init__(self, table: Table, batch: pa.Table) -> None:
        self._table, self._span_ids = table, batch["span_id"].combine_chunks()
        self._times = sorted(batch["time"].cast(pa.int64()).to_pylist())
        self._checked: set[str] = set()
        self._rows: dict[tuple[str, str], int] = {}
        for index, key in enumerate(_keys(batch)):
            self._rows.setdefault(key, index)

    def check(self, files: Iterable[DataFile]) -> list[int]:
        # A span that is sent again starts at the same time, so only row groups that cover one of the
        # batch's times are read. One ancient span therefore costs one more row group, not all since then.
        for file in files:
            if file.name in self._checked or not self._covers(file.first_ms * 1000, file.last_ms * 1000):
                continue
            self._checked.add(file.name)
            metadata = _footer(self._table, file)
            bounds = [
                metadata.row_group(index).column(0).statistics for index in range(metadata.num_row_groups)
            ]
            if groups := [
                index for index, time in enumerate(bounds) if self._covers(time.min_raw, time.max_raw)
            ]:
                with self._table.open(file, metadata) as parquet:
                    stored = parquet.read_row_groups(groups, ["trace_id", "span_id"], use_threads=False)
                for key in _keys(stored.filter(pc.is_in(stored["span_id"], self._span_ids))):
                    self._rows.pop(key, None)
        return list(self._rows.values())

    def _covers(self, first: int, last: int) -> bool:
        index = bisect_left(self._times, first)
        return index < len(self._times) and self._times[index] <= last


def _keys(table: pa.Table) -> Iterable[tuple[str, str]]:
    return zip(table["trace_id"].to_pylist(), table["span_id"].to_pylist(), strict=True)


@lru_cache(maxsize=32)
def _footer(table: Table, file: DataFile) -> pq.FileMetaData:
    with table.open(file) as parquet:
        return parquet.metadata
