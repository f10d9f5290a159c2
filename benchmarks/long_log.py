"""Time and disk for ever longer conversations in one simulated log: python -m benchmarks.long_log"""

import tempfile
import time
from pathlib import Path

from lanescope_collector.store.health import describe
from tests.logs.writers import ClaudeCode
from tests.traces import Filled


def measure(calls: int) -> tuple[float, int]:
    log = ClaudeCode()
    log.user("Begin.")
    text = log.steps(calls, size=60).text()
    with tempfile.TemporaryDirectory() as folder:
        filled = Filled(Path(folder))
        started = time.perf_counter()
        filled.read(text, "log.jsonl")
        seconds = time.perf_counter() - started
        assert filled.one("SELECT calls FROM conversations") == calls
        return seconds, describe(filled.store)["bytes"]


if __name__ == "__main__":
    measure(10)  # Loads the price table.
    for calls in (200, 2000, 20_000):
        seconds, size = measure(calls)
        print(f"{calls:,} calls: {seconds:.2f} s, {size:,} bytes")
