"""How far `calls` falls behind a steady stream of spans.

python -m benchmarks.sustained [SPANS_A_SECOND [SECONDS [LONGEST_CALL_SECONDS]]]

The calls belong to a thousand conversations, which all go on for the whole run.
"""

import sys
import tempfile
import time

from benchmarks.load import BATCH, megabytes, sending
from lanescope_collector.store.store import Store
from tests.servers import serving

SENDERS = 4


def main(spans_a_second: int = 4000, seconds: int = 300, longest_call_seconds: int = 0) -> None:
    with tempfile.TemporaryDirectory() as folder, serving(folder) as server:
        calls = Store(folder).tables["calls"]
        worst_lag = 0.0
        peak = 0.0
        with sending(server.url, spans_a_second, SENDERS, longest_call_seconds) as batches:
            started = time.time()
            while time.time() < started + seconds:
                time.sleep(1)
                _, files = calls.snapshot()
                newest = max((file.last_ms / 1000 for file in files), default=started)
                worst_lag = max(worst_lag, time.time() - newest)
                peak = max(peak, megabytes(server.process.pid, "VmRSS"))
            rate = len(batches) * BATCH / (time.time() - started)
        server.process.kill()
    print(f"{rate:,.0f} spans a second for {seconds} s: at most {worst_lag:.0f} s behind, in {peak:,.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
