"""Holds a second, each one settled: python -m benchmarks.ledger [HOLDS]"""

import subprocess
import sys
import tempfile
import time

from lanescope.spend import Ledger
from tests.servers import free_port, running

WINDOW = 5000


def measure(url: str, holds: int) -> str:
    ledger = Ledger.open(url)
    rates = []
    ledger.set_limit("acme", tokens=10**15)
    for _ in range(holds // WINDOW):
        started = time.perf_counter()
        for _ in range(WINDOW):
            ledger.reserve("acme", tokens=300).settle(100)
        rates.append(WINDOW / (time.perf_counter() - started))
    assert ledger.balance("acme").spent == 100 * WINDOW * len(rates)
    return (
        f"first {rates[0]:,.0f}, last {rates[-1]:,.0f}, best {max(rates):,.0f} holds a second, over {holds:,}"
    )


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        print("SQLite, synced:", measure(f"sqlite:///{folder}/spend.db", count), flush=True)
        with running(
            ["redis-server", "--bind", "127.0.0.1", "--port", str(port)],
            port,
            cwd=folder,
            stdout=subprocess.DEVNULL,
        ):
            print("Redis:", measure(f"redis://127.0.0.1:{port}/0", count))
