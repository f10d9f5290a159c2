"""Runs the benchmarks that need no model server or outside data: python -m benchmarks [--long]

It takes about half an hour. --long adds the large and slow ones, for about an hour and a half and 10 GB of disk.
"""

import subprocess
import sys
import tempfile


def run(name: str, *arguments: object) -> bool:
    print(f"\n== {name}", *arguments, flush=True)
    return subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]).returncode == 0


def on_a_store(requests: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        return run("stores", folder, requests) and all([run("analysis", folder), run("pages", folder)])


if __name__ == "__main__":
    if (long := sys.argv[1:]) not in ([], ["--long"]):
        sys.exit(__doc__)
    passed = [
        run("allocator"),
        run("long_request"),
        run("peers"),
        run("ingest"),
        run("sustained"),
        run("long_log"),
        run("watch"),
        run("wrap"),
        run("proxy"),
        run("limits"),
        run("ledger", 1_000_000 if long else 20_000),
        on_a_store(1_000_000),
    ]
    if long:
        passed += [
            on_a_store(10_000_000),
            run("ingest", 1),
            run("durability"),
            run("damage"),
            run("doctor_accuracy"),
            run("soak"),
        ]
    sys.exit(not all(passed))
