"""The CPU that `lanescope watch` takes for one new call, beside what it takes idle: python -m benchmarks.watch

The log is simulated, and is in a home that holds nothing else.
"""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.load import cpu_seconds
from lanescope_collector import connect
from tests.logs.writers import ClaudeCode
from tests.servers import serving

NEW_CALLS = 8
SECONDS_APART = 3


def add_call(log: ClaudeCode, path: Path, number: int) -> None:
    written = len(log.lines)
    log.steps(1, size=60, first=number)
    with path.open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in log.lines[written:])


def measure(calls: int) -> None:
    log = ClaudeCode()
    log.user("Begin.")
    with tempfile.TemporaryDirectory() as home:
        path = Path(home, ".claude/projects/shop/log.jsonl")
        path.parent.mkdir(parents=True)
        path.write_text(log.steps(calls, size=60).text())
        environment = {"HOME": home, "PATH": os.environ["PATH"]}
        with serving(f"{home}/store", command="watch", env=environment, stderr=subprocess.DEVNULL) as server:
            pid = server.process.pid
            # The first new call loads code, and the conversation so far.
            add_call(log, path, calls)
            time.sleep(8 + calls / 2000)
            before = cpu_seconds(pid)
            time.sleep(2 * SECONDS_APART)
            idle = (cpu_seconds(pid) - before) / 2
            before = cpu_seconds(pid)
            for number in range(1, NEW_CALLS + 1):
                add_call(log, path, calls + number)
                time.sleep(SECONDS_APART)
            each = (cpu_seconds(pid) - before) / NEW_CALLS - idle
        (stored,) = connect(f"{home}/store").rows("SELECT count(item_count) AS calls FROM calls")
    assert stored["calls"] == calls + NEW_CALLS + 1
    print(
        f"after {calls:,} calls: {each:.2f} s for a new call; {idle / SECONDS_APART:.1%} of a core when idle"
    )


if __name__ == "__main__":
    for length in (20, 2000, 20_000):
        measure(length)
