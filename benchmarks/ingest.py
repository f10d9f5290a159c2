"""Durable OTLP ingest beside decoding alone, and bytes on disk: python -m benchmarks.ingest [GIGABYTES]

With GIGABYTES, it ingests one file of that size instead, and reports the peak memory.
"""

import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from benchmarks.load import BATCH, HEADERS, megabytes, renewed
from benchmarks.traffic import bodies
from lanescope_collector import connect
from lanescope_collector.ingest import protobuf
from lanescope_collector.ingest.columns import store_rows
from lanescope_collector.ingest.rows import IngestSettings, RowMaker
from lanescope_collector.store.health import describe
from lanescope_collector.store.store import Store
from tests.builders import ROOT
from tests.conftest import App
from tests.servers import LANESCOPE, serving
from tests.traces import chat, fetch, post


def send(server: SimpleNamespace, prepared: list[bytes]) -> float:
    """The seconds that four senders take."""
    with ThreadPoolExecutor(4) as senders:
        started = time.perf_counter()
        statuses = senders.map(lambda body: post(f"{server.url}/v1/traces", body, HEADERS)[0], prepared)
        assert set(statuses) == {200}
        return time.perf_counter() - started


def over_the_wire(batches: int = 240) -> None:
    prepared = [renewed(body) for body in islice(cycle(bodies(24)), batches)]
    spans = batches * BATCH
    started = time.perf_counter()
    decoded = sum(1 for body in prepared[:40] for _ in protobuf.read_request(body))
    print(f"{spans:,} spans. Decoding alone: {decoded / (time.perf_counter() - started):,.0f} a second")
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        with serving(folder) as server:
            fetch(f"{server.url}/healthz")
            ready = time.perf_counter() - started
            rate = spans / send(server, prepared)
            print(
                f"Stored: {rate:,.0f} a second, in {megabytes(server.process.pid):,.0f} MB; ready in {ready:.1f} s"
            )


def on_disk(recurring: float, batches: int = 32) -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder, create=True)
        maker = RowMaker(IngestSettings())
        for body in bodies(batches, recurring):
            store_rows(store, list(map(maker.make, protobuf.read_request(body))))
        store.compact()
        print(
            f"{recurring:.0%} recurring: {describe(store)['bytes'] / batches / BATCH:,.0f} bytes a span, once merged"
        )


def with_messages(calls: int = 400) -> None:
    """Spans that each carry a history of 400 KB, in OpenTelemetry's GenAI attributes."""
    app = App()
    rng = random.Random(1)
    prepared = []
    history = [
        {
            "role": ("user", "assistant")[turn % 2],
            "parts": [{"type": "text", "content": rng.randbytes(1000).hex()}],
        }
        for turn in range(200)
    ]
    for number in range(calls):
        history[-1]["parts"][0]["content"] = f"Question {number}"
        attributes = chat(
            100_000, gen_ai__request__model="gpt-5-mini", gen_ai__input__messages=json.dumps(history)
        )
        app.provider.get_tracer("t").start_span("chat", attributes=attributes).end()
        if len(app.spans()) == 8:
            prepared.append(encode_spans(app.spans()).SerializeToString())
            app.exporter.clear()
    with tempfile.TemporaryDirectory() as folder:
        with serving(folder) as server:
            seconds = send(server, prepared)
        assert connect(folder).rows("SELECT min(item_count) AS items FROM calls") == [{"items": len(history)}]
    size = sum(map(len, prepared))
    print(f"spans of {size / calls / 1000:,.0f} KB: {size / 1e6 / seconds:,.0f} MB a second")


def one_large_file(gigabytes: float) -> None:
    """One JSON document, the hardest shape to stream: the recorded traffic over and over, under new ids."""
    lines = (ROOT / "sample_traces/support-v1.jsonl").read_text().splitlines()
    groups = ",".join(json.dumps(group) for line in lines for group in json.loads(line)["resourceSpans"])
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "large.json")).open("w") as file:
            for copy in range(1 + int(gigabytes * 1e9 / len(groups))):
                text = re.sub(
                    r'("(?:traceId|spanId|parentSpanId)": "|allocation_id", "value": \{"stringValue": ")....',
                    rf"\g<1>{copy:04x}",
                    groups,
                )
                text = re.sub(
                    r'(?<=UnixNano": ")\d+', lambda at, copy=copy: str(int(at[0]) + copy * 10**12), text
                )
                file.write(("," if copy else '{"resourceSpans":[') + text)
            file.write("]}")
        started = time.perf_counter()
        subprocess.run([*LANESCOPE, "ingest", path, "--store", f"{folder}/store"], check=True)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(
            f"{path.stat().st_size / 1e9:.2f} GB in {time.perf_counter() - started:.0f} s, at most {peak:,.0f} MB"
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        one_large_file(float(sys.argv[1]))
    else:
        over_the_wire()
        on_disk(0.8)
        on_disk(0.0)
        with_messages()
