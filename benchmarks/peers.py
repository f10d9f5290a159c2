"""Our figures beside other tools' from the same run: python -m benchmarks.peers [FOLDER]

The peers install into FOLDER. Phoenix gets an environment apart, because prompt-poet's pins would hold it back.
"""

import json
import os
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.load import HEADERS
from benchmarks.traffic import bodies, offered, sized_policy
from lanescope import allocate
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


def selection(python: Path) -> None:
    rules, rng, times = sized_policy(128), random.Random(0), []
    for fresh in (offered(128, rng) for _ in range(300)):
        started = time.perf_counter()
        allocate(rules, fresh)
        times.append(1e6 * (time.perf_counter() - started))
    ours = statistics.median(times)
    print(f"lanescope: 128 items in {ours:,.0f} µs; import {import_ms(sys.executable, 'lanescope'):,.0f} ms")
    theirs = json.loads(subprocess.check_output([python, Path(__file__).with_name("peer_libraries.py")]))
    for name, median in theirs.items():
        speed = f"{median:,.0f} µs, {median / ours:.1f} times ours" if median else "no time: it could not run"
        print(f"{name}: 128 items in {speed}; import {import_ms(python, IMPORTS[name]):,.0f} ms")


def phoenix(python: Path, prepared: list[bytes]) -> None:
    def stored() -> int:
        with closing(sqlite3.connect(Path(folder, "phoenix.db"), timeout=30)) as database:
            return database.execute("SELECT count(*) FROM spans").fetchone()[0]

    with tempfile.TemporaryDirectory() as folder:
        port, started = free_port(), time.perf_counter()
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
            ready, started = time.perf_counter() - started, time.perf_counter()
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
        ready, started = time.perf_counter() - started, time.perf_counter()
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
