"""Finds the rows of a batch that are already stored."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lanescope_collector.store.datafiles import DataFile
from lanescope_collector.store.table import Table


class NewRows:
    """The rows of a batch that are new, as far as the files checked so far show."""

    def __init__(self, table: Table, batch: pa.Table) -> None:
        self._table = table
        self._key_columns = self.columns(table)[1:]
        self._ids = batch[self._key_columns[-1]].combine_chunks()
        self._times = sorted(batch["time"].cast(pa.int64()).to_pylist())
        self._checked: set[str] = set()
        self._rows: dict[tuple[object, ...], int] = {}
        for index, key in enumerate(self._keys(batch)):
            self._rows.setdefault(key, index)

    @staticmethod
    def columns(table: Table) -> list[str]:
        """Return the time column, followed by the columns that identify a row."""
        if table.name == "spans":
            return ["time", "trace_id", "span_id"]
        if table.name == "nodes":
            return ["time", "node"]
        return ["time", "service"]

    def check(self, files: Iterable[DataFile]) -> list[int]:
        """Return the indexes of the batch's rows that are in none of the files checked so far."""
        # A span that is sent again starts at the same time, so only row groups that cover one of the
        # batch's times are read. One ancient span therefore costs one more row group, not all since then.
        for file in files:
            if file.name in self._checked or not self._covers(file.first_ms * 1000, file.last_ms * 1000):
                continue
            self._checked.add(file.name)
            try:
                self._check(file)
            except (OSError, pa.ArrowException, AttributeError):
                if not self._table.inspector.examine(file):
                    raise
                # The file's spans are as good as lost, so they may be stored again.
                self._table.inspector.mark_suspect(file)
        return list(self._rows.values())

    def _check(self, file: DataFile) -> None:
        metadata = _footer(self._table, file)
        groups = []
        for index in range(metadata.num_row_groups):
            times = metadata.row_group(index).column(0).statistics
            if self._covers(times.min_raw, times.max_raw):
                groups.append(index)
        if not groups:
            return
        with self._table.open(file, metadata) as parquet:
            stored = parquet.read_row_groups(groups, self._key_columns, use_threads=False)
        same_id = pc.is_in(stored[self._key_columns[-1]], self._ids)
        for key in self._keys(stored.filter(same_id)):
            self._rows.pop(key, None)

    def _keys(self, rows: pa.Table) -> Iterable[tuple[object, ...]]:
        return zip(*(rows[name].to_pylist() for name in self._key_columns), strict=True)

    def _covers(self, first: int, last: int) -> bool:
        """Return whether any of the batch's times is in this range of microseconds."""
        index = bisect_left(self._times, first)
        return index < len(self._times) and self._times[index] <= last


@lru_cache(maxsize=32)
def _footer(table: Table, file: DataFile) -> pq.FileMetaData:
    with table.open(file) as parquet:
        return parquet.metadata
