"""Fuzzes the readers of traces, logs and items: python -m benchmarks.fuzz_readers -max_total_time=60

It needs `pip install atheris`.
"""

import gzip
import io
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["lanescope_collector.ingest", "lanescope.prompts"]):
    from lanescope.prompts.digests import Digester
    from lanescope.prompts.packing import pack, unpack
    from lanescope.prompts.requests import read_request
    from lanescope_collector.ingest.columns import to_arrow
    from lanescope_collector.ingest.files import FileContent, read_stream
    from lanescope_collector.ingest.logs.formats import log_formats
    from lanescope_collector.ingest.logs.lines import Log
    from lanescope_collector.ingest.logs.spans import span_of
    from lanescope_collector.ingest.rows import IngestSettings, Row, RowMaker
    from lanescope_collector.ingest.spans import Span

    FORMATS = log_formats()

from benchmarks.traffic import bodies
from tests.claude import asking, history
from tests.conftest import App
from tests.logs.writers import one_of_each
from tests.traces import chat, request, span

MAKER = RowMaker(IngestSettings(["app.*"]))
DIGESTER = Digester()


def read(data: bytes) -> None:
    """Whatever the bytes, each record is stored or rejected, and nothing raises."""
    spans = [
        found for _, found in read_stream(FileContent(io.BytesIO(data)), "input") if isinstance(found, Span)
    ]
    for log_format in FORMATS:
        spans += [
            span_of(log_format.service, call, "1" * 32, call.start_ns, None)
            for call in Log(log_format, DIGESTER).read(io.BytesIO(data)).calls
        ]
    if rows := [row for row in map(MAKER.make, spans) if isinstance(row, Row)]:
        to_arrow(rows)
    read_items(data)


def read_items(data: bytes) -> None:
    unpack(data.decode("latin-1"))
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return
    if isinstance(body, dict) and (prompt := read_request(body, DIGESTER)):
        assert [item.digest for item in unpack(pack(prompt)).items] == [item.digest for item in prompt.items]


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
    prompt = asking(history(2, size=10))
    texts += [json.dumps(prompt), pack(read_request(prompt, DIGESTER))]
    return [
        *one_of_each().values(),
        *map(str.encode, texts),
        gzip.compress(otlp.encode()),
        len(message).to_bytes(4) + message,
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], read)
        atheris.Fuzz()
