"""Our figures beside other tools' from the same run: python -m benchmarks.peers [FOLDER]

The peers install into FOLDER. Phoenix gets an environment apart, because prompt-poet's pins would hold it back.
"""

import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from benchmarks.load import HEADERS
from benchmarks.traffic import bodies, offered, sized_policy
from lanescope import Candidate, Policy, allocate
from tests.servers import eventually, free_port, need, running, serving
from tests.traces import fetch, post

LIBRARIES = ("prompt-poet==0.0.52", "priomptipy==0.19.1", "langchain-core==1.9.6")
# Phoenix fails to import with the OpenTelemetry packages that it resolves by itself.
PHOENIX = ("arize-phoenix==20.26.1", "opentelemetry-sdk==1.44.0", "opentelemetry-instrumentation==0.65b0")
IMPORTS = {
    "prompt_poet": "prompt_poet",
    "priomptipy": "priomptipy",
    "trim_messages": "langchain_core.messages.utils",
}
SPANS = 2048


def install(folder: Path, *packages: str) -> Path:
    if not (python := folder / "bin/python").exists():
        subprocess.run([need("uv"), "venv", "-q", folder], check=True)
    subprocess.run(
        [need("uv"), "pip", "install", "-q", "--compile-bytecode", "--python", python, *packages], check=True
    )
    return python


def import_ms(python: Path | str, module: str) -> float:
    script = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return 1000 * statistics.median(float(subprocess.check_output([python, "-c", script])) for _ in range(5))


def workloads() -> dict[str, tuple[Policy, Callable[[random.Random], list[Candidate]]]]:
    sized = sized_policy(128)

    def paired(rng: random.Random) -> list[Candidate]:
        given = offered(128, rng)
        return [
            replace(each, group=f"g{slot // 8}") if slot % 4 == 0 and slot else each
            for slot, each in enumerate(given)
        ]

    return {
        "a tenth is dropped": (sized, partial(offered, 128)),
        "all fits": (sized_policy(1000), partial(offered, 128)),
        "most is dropped": (sized_policy(32), partial(offered, 128)),
        "newest first, in pairs": (sized.override({"lanes": {"conversation": {"order": "recent"}}}), paired),
        "stable first, without duplicates": (
            sized.override({"protect_prefix": True, "deduplicate": True}),
            partial(offered, 128),
        ),
    }


def our_us(rules: Policy, sets: list[list[Candidate]]) -> float:
    times = []
    for fresh in sets:
        started = time.perf_counter()
        allocate(rules, fresh)
        times.append(1e6 * (time.perf_counter() - started))
    return statistics.median(times)


def selection(python: Path, rounds: int = 11) -> None:
    rng = random.Random(0)
    times = defaultdict(list)
    command = [python, Path(__file__).with_name("peer_libraries.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peers:
        for _ in range(rounds):
            for name in IMPORTS:
                print(name, file=peers.stdin, flush=True)
                times[name].append(float(peers.stdout.readline()))
            for name, (rules, make) in workloads().items():
                times[name].append(our_us(rules, [make(rng) for _ in range(30)]))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name in workloads():
        print(
            f"lanescope, {name}: {medians[name]:,.0f} µs, {medians['prompt_poet'] / medians[name]:.1f} times prompt-poet"
        )
    print(f"lanescope: import {import_ms(sys.executable, 'lanescope'):,.0f} ms")
    for name, module in IMPORTS.items():
        speed = (
            f"{medians[name]:,.0f} µs" if medians[name] else "not run, since TIKTOKEN_CACHE_DIR is not set"
        )
        print(f"{name}: {speed}; import {import_ms(python, module):,.0f} ms")


def phoenix(python: Path, prepared: list[bytes]) -> None:
    def stored() -> int:
        with closing(sqlite3.connect(Path(folder, "phoenix.db"), timeout=30)) as database:
            return database.execute("SELECT count(*) FROM spans").fetchone()[0]

    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        started = time.perf_counter()
        settings = {
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(port),
            "PHOENIX_WORKING_DIR": folder,
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        }
        with running(
            [python, "-P", Path(__file__).with_name("peer_phoenix.py")],
            port,
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
        ):
            eventually(lambda: fetch(f"http://127.0.0.1:{port}/healthz")[0] == 200)
            ready = time.perf_counter() - started
            started = time.perf_counter()
            for body in prepared:
                assert post(f"http://127.0.0.1:{port}/v1/traces", body, HEADERS)[0] == 200
            eventually(lambda: stored() == SPANS, 600)  # It answers before it stores.
            rate = SPANS / (time.perf_counter() - started)
        size = sum(path.stat().st_size for path in Path(folder).glob("phoenix.db*")) / SPANS
    print(f"Phoenix on SQLite: ready in {ready:.1f} s, {rate:,.0f} spans a second, {size:,.0f} bytes a span")


def collector(prepared: list[bytes]) -> None:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, serving(folder) as server:
        fetch(f"{server.url}/healthz")
        ready = time.perf_counter() - started
        started = time.perf_counter()
        for body in prepared:
            assert post(f"{server.url}/v1/traces", body, HEADERS)[0] == 200
        print(
            f"lanescope, one sender: ready in {ready:.1f} s, {SPANS / (time.perf_counter() - started):,.0f} spans a second"
        )


if __name__ == "__main__":
    home = Path(sys.argv[1]) if sys.argv[1:] else Path.home() / ".cache/lanescope-peers"
    selection(install(home / "libraries", *LIBRARIES))
    collector(batches := list(bodies(SPANS // 512)))
    phoenix(install(home / "phoenix", *PHOENIX), batches)
