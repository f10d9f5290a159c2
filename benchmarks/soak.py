"""Ingest with a reader, merging and retention all running: python -m benchmarks.soak [MINUTES]"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.load import megabytes, sending
from lanescope_collector import analysis, connect
from tests.servers import serving

SPANS_A_SECOND = 1000
RETENTION = "4m"


def main(minutes: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(folder, "--retention", RETENTION) as collector,
        sending(collector.url, SPANS_A_SECOND) as waits,
    ):
        reader = connect(folder)
        started = time.monotonic()
        counted = 0
        for minute in range(2, minutes + 1, 2):
            while time.monotonic() < started + 60 * minute:
                time.sleep(5)
                reader.refresh()
                analysis.doctor(reader)
            latest = waits[counted:]
            files = reader.store.spans.snapshot()[1]
            counted += len(latest)
            (derived,) = reader.rows("SELECT epoch(now() - max(time)) AS lag FROM cache_reuse")
            print(
                f"minute {minute}: {megabytes(collector.process.pid, 'VmRSS'):,.0f} MB, "
                f"{sum(file.rows for file in files):,} spans in {len(files)} live files "
                f"({sum(1 for _ in Path(folder, 'spans').glob('*.parquet')):,} on disk), "
                f"{len(latest)} commits of median {1000 * statistics.median(latest):,.0f} ms "
                f"and at most {1000 * max(latest):,.0f}, "
                f"cache views {derived['lag'] or 0:.0f} s behind",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
