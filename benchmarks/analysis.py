"""Doctor, explain and replay on a large simulated store: python -m benchmarks.analysis FOLDER

benchmarks.stores makes the folder.
"""

import resource
import sys
import time
from collections.abc import Callable

from benchmarks.traffic import sized_policy
from lanescope_collector import analysis, connect


def timed(name: str, work: Callable):
    started = time.perf_counter()
    result = work()
    print(f"{name}: {time.perf_counter() - started:.2f} s", flush=True)
    return result


if __name__ == "__main__":
    reader = connect(sys.argv[1])
    (stored,) = reader.rows("SELECT count(*) AS requests, max(trace_id) AS trace FROM allocations")
    timed(f"doctor on {stored['requests']:,} requests", lambda: analysis.doctor(reader))
    timed("explain by trace id", lambda: analysis.explain(reader, stored["trace"]))
    scan = "SELECT service, sum(selected_tokens) FROM {} WHERE kind = 'allocation' GROUP BY 1"
    timed("a scan", lambda: reader.rows(scan.format("_spans")))
    once = "(SELECT DISTINCT trace_id, span_id, kind, service, selected_tokens FROM _spans)"
    timed("the same, if it had to remove duplicates", lambda: reader.rows(scan.format(once)))
    changed = sized_policy(24).override({"lanes": {"evidence": {"max_tokens": 2000}}})
    for latest in (50_000, 200_000):
        started = time.perf_counter()
        replayed = analysis.replay(reader, changed, latest=latest, processes=2).replayed
        rate = replayed / (time.perf_counter() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"replay of {replayed:,}: {rate:,.0f} requests a second; at most {peak:,.0f} MB so far")
