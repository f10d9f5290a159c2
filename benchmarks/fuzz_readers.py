"""Fuzzes the trace readers with atheris (pip install atheris): python -m benchmarks.fuzz_readers -max_total_time=60"""

import gzip
import io
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["lanescope_collector.ingest"]):
    from lanescope_collector.ingest.files import Content, read_stream
    from lanescope_collector.ingest.rows import Row, RowMaker, Settings, to_arrow
    from lanescope_collector.ingest.spans import Span

from benchmarks.traffic import bodies
from tests.conftest import App
from tests.traces import chat, request, span

MAKER = RowMaker(Settings(["app.*"]))


def read(data: bytes) -> None:
    """Whatever the bytes, each record is stored or rejected, and nothing raises."""
    rows = [
        MAKER.make(found)
        for _, found in read_stream(Content(io.BytesIO(data)), "input")
        if isinstance(found, Span)
    ]
    if rows := [row for row in rows if isinstance(row, Row)]:
        to_arrow(rows)


def seeds() -> list[bytes]:
    attributes = chat(5, gen_ai__request__model="gpt-4o", app__plan="x")
    otlp = json.dumps(
        request(
            span(1, attributes, traceState="ot=th:c"),
            span(2, {"lanescope.drops": ["a"]}, name="lanescope.allocate"),
        )
    )
    tags = [{"key": key, "value": value} for key, value in attributes.items()]
    jaeger = {
        "traceID": "a",
        "spans": [{"traceID": "a", "spanID": "b", "startTime": 1, "duration": 1, "tags": tags}],
    }
    app = App()
    app.provider.get_tracer("t").start_span("chat", attributes=attributes).end()
    message = next(bodies(1, spans=2))
    texts = [otlp, json.dumps({"data": [jaeger]}), app.spans()[0].to_json()]
    return [*map(str.encode, texts), gzip.compress(otlp.encode()), len(message).to_bytes(4) + message]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], read)
        atheris.Fuzz()
