"""Two collectors share a store and take the same batches, while one or the other is killed.

python -m benchmarks.durability [KILLS]
"""

import itertools
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http.client import HTTPException

from lanescope_collector import connect
from tests.servers import free_port, serving
from tests.traces import post, request, span

BATCH = 50
MAX_BATCHES = 100_000


def survive_kills(store: object, kills: int, meanwhile: Callable[[], None] = lambda: None) -> dict[str, int]:
    ports = [free_port(), free_port()]
    stop = threading.Event()
    acknowledged = set()

    def send(port: int) -> None:
        for number in itertools.takewhile(lambda _: not stop.is_set(), range(MAX_BATCHES)):
            # Each batch overlaps the one before it by half.
            ids = range(1 + number * BATCH // 2, 1 + number * BATCH // 2 + BATCH)
            batch = request(*[span(each, at=each / 100) for each in ids])
            while not stop.is_set():
                with suppress(OSError, HTTPException):
                    if post(f"http://127.0.0.1:{port}/v1/traces", batch)[0] == 200:
                        acknowledged.update(f"{each:016x}" for each in ids)
                        break
                time.sleep(0.05)

    with ExitStack() as stack:

        def start(port: int) -> subprocess.Popen:
            return stack.enter_context(serving(store, http=port, stderr=subprocess.DEVNULL)).process

        processes = [start(port) for port in ports]
        rng = random.Random(kills)
        senders = [threading.Thread(target=send, args=[port], daemon=True) for port in ports]
        stack.callback(stop.set)
        for sender in senders:
            sender.start()
        for _ in range(kills):
            time.sleep(rng.uniform(0.3, 1.5))
            victim = rng.randrange(2)
            processes[victim].kill()
            processes[victim].wait()
            processes[victim] = start(ports[victim])
        meanwhile()
        stop.set()
        for sender in senders:
            sender.join()
    stored = Counter(connect(store).table("SELECT span_id FROM spans")["span_id"].to_pylist())
    return {
        "kills": kills,
        "acknowledged": len(acknowledged),
        "lost": len(acknowledged - stored.keys()),
        "stored_twice": stored.total() - len(stored),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(survive_kills(folder, int(sys.argv[1]) if sys.argv[1:] else 50))
