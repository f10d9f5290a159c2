"""Reading Claude Code's logs, beside ccusage and a bare json.loads loop: python -m benchmarks.logs LOGS [ROUNDS]

LOGS is a folder of gzipped logs. Each is copied ten times under fresh ids, into a home that holds nothing else.
ccusage installs into ~/.cache/lanescope-peers, and needs npm.
"""

import gzip
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.load import megabytes
from lanescope_collector import connect
from tests.servers import LANESCOPE, need

CCUSAGE = "ccusage@18.0.11"
COPIES = 10
IDS = re.compile(rb'("(?:msg_|req_|toolu_))..|(")..(?=[0-9a-f]{6}-[0-9a-f]{4}-)')
LOOP = """
import contextlib, json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).iterdir():
    for line in path.open("rb"):
        with contextlib.suppress(ValueError):
            json.loads(line)
"""


def copied(logs: Path, into: Path, copies: int) -> int:
    into.mkdir(parents=True)
    for path in logs.glob("*.jsonl.gz"):
        text = gzip.decompress(path.read_bytes())
        for copy in range(copies):
            (into / f"{copy:02x}{path.stem[2:]}").write_bytes(IDS.sub(rb"\g<1>\g<2>%02x" % copy, text))
    return sum(path.stat().st_size for path in into.iterdir())


def measure(command: list[str | Path], home: str) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the most MB that its processes held at once."""
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    peak = 0.0
    child = subprocess.Popen(
        command, env={"HOME": home, "PATH": os.environ["PATH"]}, stdout=quiet, stderr=quiet
    )
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        with suppress(OSError):  # One of them has just ended.
            peak = max(peak, megabytes(child.pid, "VmRSS"))
        time.sleep(0.1)
    _, status, used = ended
    assert status == 0, command
    return time.perf_counter() - started, used.ru_utime + used.ru_stime, max(peak, used.ru_maxrss / 1024)


def main(logs: Path, rounds: int) -> None:
    peer = Path.home() / ".cache/lanescope-peers/ccusage"
    subprocess.run([need("npm"), "install", "--silent", "--prefix", peer, CCUSAGE], check=True)
    with tempfile.TemporaryDirectory() as home:
        size = copied(logs, folder := Path(home, ".claude/projects/work"), COPIES)
        runs: dict[str, list[tuple[float, float, float]]] = {}
        for number in range(rounds):
            commands = {
                "json.loads alone": [sys.executable, "-c", LOOP, folder],
                CCUSAGE: [peer / "node_modules/.bin/ccusage", "daily", "--offline", "--json"],
                "lanescope ingest": [*LANESCOPE, "ingest", folder, "--store", f"{home}/store{number}"],
            }
            for name, command in commands.items():
                runs.setdefault(name, []).append(measure(command, home))
        (stored,) = connect(f"{home}/store0").rows("SELECT count(*) AS calls FROM calls")
    print(f"{size / 1e6:,.0f} MB, {stored['calls']:,} calls; the median of {rounds} runs")
    for name, figures in runs.items():
        seconds, cpu, peak = map(statistics.median, zip(*figures, strict=True))
        print(f"{name}: {seconds:.1f} s, {cpu:.1f} s of CPU, {peak:,.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 3)
