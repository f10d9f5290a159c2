"""Replay, doctor and explain on a large simulated store: python -m benchmarks.analysis [REQUESTS]"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable

import duckdb
import pyarrow as pa

from benchmarks.traffic import bodies, sized_policy
from lanescope_collector import analysis, connect
from lanescope_collector.analysis.cache.derive import Deriver
from lanescope_collector.ingest import protobuf
from lanescope_collector.ingest.rows import RowMaker, to_arrow
from lanescope_collector.store import rewrite, schema
from lanescope_collector.store.store import Store

SEED_REQUESTS = 10_240
# Rows as ingest wrote them, under new ids and a later time.
COPY = """SELECT * REPLACE (
    md5(trace_id || $n) AS trace_id, md5(span_id || $n)[:16] AS span_id, md5(parent_span_id || $n)[:16] AS parent_span_id,
    md5(allocation_id || $n)[:16] AS allocation_id, time + to_hours($n) AS time, start_ns + $n * 3600000000000 AS start_ns
) FROM seed"""


def build(folder: str, requests: int) -> None:
    maker, store = RowMaker(), Store(folder, create=True)
    rows = [maker.make(span) for body in bodies(SEED_REQUESTS // 256) for span in protobuf.read_request(body)]
    database = duckdb.connect()
    database.register("seed", to_arrow(rows))
    numbers = range(-(-requests // SEED_REQUESTS))
    for first in numbers[::10]:
        copies = (
            pa.table(database.sql(COPY.replace("$n", f"{n}::BIGINT"))).cast(schema.SPANS)
            for n in numbers[first : first + 10]
        )
        store.spans.commit([store.spans.write(rewrite.by_kind(copies))])


def timed(name: str, work: Callable):
    started = time.perf_counter()
    result = work()
    print(f"{name}: {time.perf_counter() - started:.1f} s", flush=True)
    return result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        build(path, int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
        timed("deriving cache misses", Deriver(Store(path)).catch_up)
        reader = connect(path)
        (stored,) = reader.rows("SELECT count(*) AS requests, max(trace_id) AS trace FROM allocations")
        timed(f"doctor on {stored['requests']:,} requests", lambda: analysis.doctor(reader))
        timed("explain by trace id", lambda: analysis.explain(reader, stored["trace"]))
        changed = sized_policy(24).override({"lanes": {"evidence": {"max_tokens": 2000}}})
        started = time.perf_counter()
        replayed = analysis.replay(reader, changed, latest=100_000, processes=2).replayed
        rate, peak = (
            replayed / (time.perf_counter() - started),
            resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
        )
        print(f"replay of {replayed:,}: {rate:,.0f} requests a second; a worker's peak {peak / 1024:,.0f} MB")
