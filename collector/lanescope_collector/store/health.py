"""What a store holds, and whether all of it can be read."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import from_ms


def describe(store: Store) -> dict[str, Any]:
    with store.reaching():
        version, files = store.spans.snapshot()
    return {
        "store": store.location.uri,
        "format": store.format,
        "version": version,
        "spans": sum(file.rows for file in files),
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "first": from_ms(min(file.first_ms for file in files)) if files else None,
        "last": from_ms(max(file.last_ms for file in files)) if files else None,
    }


def check(store: Store) -> list[str]:
    """Read every live file against its checksums, and look for spans that are stored twice."""
    problems = []
    for table in store.tables.values():
        with store.reaching():
            _, files = table.snapshot()
        for file in files:
            options = {"filesystem": store.location.filesystem, "page_checksum_verification": True}
            try:
                with pq.ParquetFile(table.path(file), **options) as parquet:
                    rows = sum(batch.num_rows for batch in parquet.iter_batches(8192))
                if rows != file.rows:
                    problems.append(f"{table.path(file)} has {rows} rows; the log says {file.rows}.")
            except (OSError, pa.ArrowException) as error:
                problems.append(
                    f"{table.path(file)} cannot be read: {str(error).strip()[:200]}. Restore it from a backup."
                )
    if not problems:
        twice = (
            "SELECT count(*) AS n FROM (SELECT 1 FROM spans GROUP BY trace_id, span_id HAVING count(*) > 1)"
        )
        if count := DuckDbReader(store).rows(twice)[0]["n"]:
            problems.append(
                f"{count} pairs of trace and span id are stored twice, with different start times."
            )
    return problems
