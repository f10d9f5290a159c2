"""Builds a large simulated store in bulk: python -m benchmarks.stores FOLDER [CALLS]

Half of the calls come through the allocator, and half are a coding agent's, with items.
One hour of traffic goes through the real ingest code. Its rows are then repeated, hour after hour, under new ids.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.traffic import bodies
from lanescope_cli.demo.agent import simulate_agent
from lanescope_collector import connect
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.derived.rollups import update_rollups
from lanescope_collector.ingest import protobuf
from lanescope_collector.ingest.columns import store_rows
from lanescope_collector.ingest.rows import IngestSettings, RowMaker
from lanescope_collector.store import rewrite
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table, from_ms

HOURLY_CALLS = 10_240
CONVERSATION_CALLS = 160
HOUR_NS = 3600 * 10**9
HOURS_IN_A_FILE = 10  # About the size at which merging stops.
ID_LENGTHS = dict.fromkeys(("span_id", "parent_span_id", "allocation_id", "call_id", "conversation"), 16)
ID_LENGTHS |= {"trace_id": 32, "baseline_id": 16, "parent_conversation": 16}


def one_hour(start_ns: int) -> tuple[pa.Table, pa.Table]:
    """Its spans, and the nodes of the agent's prompts."""
    half = HOURLY_CALLS // 2
    fitted = [span for body in bodies(half // 256) for span in protobuf.read_request(body)]
    lengths = (CONVERSATION_CALLS,) * (half // CONVERSATION_CALLS)
    agent = list(islice(simulate_agent(seed=1, start=1, seconds=1, lengths=lengths), half))
    for spans in (fitted, sorted(agent, key=lambda span: span.start_ns)):
        for index, span in enumerate(spans):
            duration = span.end_ns - span.start_ns
            span.start_ns = start_ns + index * HOUR_NS // len(spans)
            span.end_ns = span.start_ns + duration
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder, create=True)
        store_rows(store, list(map(RowMaker(IngestSettings()).make, fitted + agent)))
        return all_rows(store.spans), all_rows(store.tables["nodes"])


def all_rows(table: Table) -> pa.Table:
    return pa.concat_tables(rewrite.read_rows(table, table.snapshot()[1]))


def later(rows: pa.Table, hours: int) -> pa.Table:
    changes = {name: f"md5({name} || '{hours}')[:{length}]" for name, length in ID_LENGTHS.items()}
    changes |= {name: f"{name} + INTERVAL ({hours}) HOUR" for name in ("time", "first_time", "last_time")}
    changes |= {name: f"{name} + {hours * HOUR_NS}" for name in ("start_ns", "began_ns")}
    changes |= {name: f"xor({name}, {hours})" for name in ("thread", "node", "parent", "prompt_node")}
    names = [name for name in changes if name in rows.schema.names]
    changed = pa.table(duckdb.from_arrow(rows.select(names)).select(", ".join(map(changes.get, names))))
    for name, column in zip(names, changed.columns, strict=True):
        rows = rows.set_column(rows.schema.get_field_index(name), name, column.cast(rows[name].type))
    return rows


def derived_rows(spans: pa.Table, nodes: pa.Table, start_ns: int) -> Iterator[tuple[str, pa.Table, pa.Table]]:
    """For each derived table, its rows for a first, cold hour, and for `spans` as the hour after it."""
    is_cold = pc.field("time") < from_ms(start_ns // 10**6)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder, create=True)
        for table, rows in ((store.tables["nodes"], nodes), (store.spans, spans)):
            table.commit([table.write(rewrite.row_groups([each])) for each in (later(rows, -1), rows)])
        Deriver(store).catch_up()
        for table in (each for each in store.tables.values() if each.layout.derived):
            rows = all_rows(table)
            yield table.name, rows.filter(is_cold), rows.filter(~is_cold)


def repeat(table: Table, first: pa.Table, rows: pa.Table, hours: int, in_a_file: int) -> None:
    def copies(numbers: range) -> Iterator[pa.Table]:
        return (later(rows, number - 1) if number else first for number in numbers)

    for start in range(0, hours, in_a_file):
        table.commit([table.write(rewrite.row_groups(copies(range(start, min(hours, start + in_a_file)))))])


def build(folder: str, calls: int) -> None:
    hours = -(-calls // HOURLY_CALLS)
    start_ns = time.time_ns() // 10**9 * 10**9 - (hours - 1) * HOUR_NS
    (spans, nodes) = one_hour(start_ns)
    store = Store(folder, create=True)
    repeat(store.tables["nodes"], later(nodes, -1), nodes, hours, 6 * HOURS_IN_A_FILE)
    repeat(store.spans, later(spans, -1), spans, hours, HOURS_IN_A_FILE)
    for name, cold, warm in derived_rows(spans, nodes, start_ns):
        repeat(store.tables[name], cold, warm, hours, 6 * HOURS_IN_A_FILE)
    deriver = Deriver(store)
    deriver._plan(rebuild=False)
    store.tables["calls"].commit([], markers=deriver._markers)
    store.publish()
    update_rollups(connect(folder))


if __name__ == "__main__":
    build(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
