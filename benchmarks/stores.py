"""Builds a large simulated store in bulk: python -m benchmarks.stores FOLDER [REQUESTS]

One hour of traffic goes through the real ingest code. Its rows are then repeated, hour after hour, under new ids.
"""

import sys
import tempfile
import time
from collections.abc import Iterator

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.traffic import bodies
from lanescope_collector import connect
from lanescope_collector.analysis import rollups
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.ingest import protobuf
from lanescope_collector.ingest.rows import RowMaker, to_arrow
from lanescope_collector.store import rewrite
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table, from_ms

HOURLY_REQUESTS = 10_240
HOUR_NS = 3600 * 10**9
HOURS_IN_A_FILE = 10  # About the size at which merging stops.
ID_LENGTHS = dict.fromkeys(("span_id", "parent_span_id", "allocation_id", "call_id", "conversation"), 16)
ID_LENGTHS["trace_id"] = 32


def one_hour(start_ns: int) -> pa.Table:
    spans = [span for body in bodies(HOURLY_REQUESTS // 256) for span in protobuf.read_request(body)]
    for index, span in enumerate(spans):
        duration, span.start_ns = span.end_ns - span.start_ns, start_ns + index * HOUR_NS // len(spans)
        span.end_ns = span.start_ns + duration
    return to_arrow(list(map(RowMaker().make, spans)))


def later(rows: pa.Table, hours: int) -> pa.Table:
    changes = {name: f"md5({name} || '{hours}')[:{length}]" for name, length in ID_LENGTHS.items()}
    changes |= {"time": f"time + INTERVAL ({hours}) HOUR", "start_ns": f"start_ns + {hours * HOUR_NS}"}
    names = [name for name in changes if name in rows.schema.names]
    changed = pa.table(duckdb.from_arrow(rows.select(names)).select(", ".join(map(changes.get, names))))
    for name, column in zip(names, changed.columns, strict=True):
        rows = rows.set_column(rows.schema.get_field_index(name), name, column.cast(rows[name].type))
    return rows


def cache_rows(spans: pa.Table, start_ns: int) -> tuple[pa.Table, pa.Table]:
    """What is derived from a first, cold hour, and from `spans` as the hour after it."""
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder, create=True)
        store.append(later(spans, -1))
        store.append(spans)
        Deriver(store).catch_up()
        rows = pa.concat_tables(rewrite.read_rows(store.cache_calls, store.cache_calls.snapshot()[1]))
    is_cold = pc.field("time") < from_ms(start_ns // 10**6)
    return rows.filter(is_cold), rows.filter(~is_cold)


def repeat(table: Table, first: pa.Table, rows: pa.Table, hours: int, in_a_file: int) -> None:
    def copies(numbers: range) -> Iterator[pa.Table]:
        return (later(rows, number - 1) if number else first for number in numbers)

    for start in range(0, hours, in_a_file):
        table.commit([table.write(rewrite.by_kind(copies(range(start, min(hours, start + in_a_file)))))])


def build(folder: str, requests: int) -> None:
    hours = -(-requests // HOURLY_REQUESTS)
    start_ns = (time.time_ns() // HOUR_NS - hours + 1) * HOUR_NS
    spans, store = one_hour(start_ns), Store(folder, create=True)
    cold, warm = cache_rows(spans, start_ns)
    repeat(store.spans, later(spans, -1), spans, hours, HOURS_IN_A_FILE)
    repeat(store.cache_calls, cold, warm, hours, 6 * HOURS_IN_A_FILE)
    deriver = Deriver(store)
    deriver._plan(rebuild=False)
    store.cache_calls.commit([], markers=deriver._markers)
    store.publish()
    rollups.update(connect(folder))


if __name__ == "__main__":
    build(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
