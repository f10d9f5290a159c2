"""No single span can break a view, a page, `doctor` or a derivation, and no body can exhaust memory."""

import gzip
import json
import random
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from lanescope.telemetry import detail
from lanescope_cli.demo.simulator import simulate
from lanescope_cli.demo.workloads import Workload
from lanescope_collector import analysis
from lanescope_collector.store.views import PUBLIC
from tests.builders import policy, starter
from tests.claude import history
from tests.collector.test_replay import enforce
from tests.dashboard.site import PAGES, Site
from tests.servers import serving
from tests.traces import post, request, span

ODD = [
    0,
    1,
    -1,
    2**31,
    2**39,
    2**47,
    2**61,
    2**63 - 1,
    0.5,
    float("nan"),
    "",
    "x",
    "<b>'\0",
    True,
    [],
    [1],
    [2**39] * 6,
    ["a"],
    None,
]


def altered(rng, original):
    attributes = dict(original.attributes)
    for key in rng.sample(sorted(attributes), rng.choice([1, 1, 3])):
        attributes[key] = rng.choice(ODD)
    if (
        (text := attributes.get("lanescope.detail"))
        and isinstance(text, str)
        and text[0] == "{"
        and rng.random() < 0.6
    ):
        document = json.loads(text)
        columns = document["candidates"]
        name = rng.choice(sorted(columns))
        columns[name] = rng.choice(
            [
                columns[name][1:],
                columns[name][::-1],
                columns[name][:1] * len(columns[name]),
                [2**31 - 1] * len(columns[name]),
            ]
        )
        attributes["lanescope.detail"] = json.dumps(document)
    times = rng.choice([{}, {}, {}, {"end_ns": 0}, {"end_ns": 2**63}])
    return replace(
        original, attributes={key: value for key, value in attributes.items() if value is not None}, **times
    )


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.long)])
def test_our_own_spans_with_odd_values_break_nothing(make_filled, app, monkeypatch, seed):
    rng = random.Random(seed)
    filled = make_filled()
    spans = list(
        simulate(Workload(service="s", requests=250, run_tokens=60_000, mishaps=0.1), seed=seed, start=1.79e9)
    )
    monkeypatch.setattr(filled, "add", spans.extend)
    enforce(filled, app, starter(), [history(steps) for steps in range(25)])
    monkeypatch.undo()
    filled.add(altered(rng, each) if rng.random() < 0.7 else each for each in spans)
    for view in PUBLIC:
        filled.reader.table(f"SELECT * FROM {view}")
    findings = analysis.doctor(filled.reader)
    assert analysis.replay(filled.reader, policy(10**5)).replayed > 100
    for (name,) in filled.rows("SELECT allocation_id FROM allocations ORDER BY 1 LIMIT 8"):
        assert analysis.explain(filled.reader, name).id == name
    shown = Site(filled.path, monkeypatch)
    for page in PAGES:
        text = shown.open(page)
        assert not shown.app.error, text[-600:]
    assert findings


def test_a_newer_schema_an_absurd_total_and_a_far_date_are_rejected_by_name(filled):
    report = filled.send(
        span(1, {"lanescope.schema_version": 2}, name="lanescope.call"),
        span(2, {"lanescope.input_tokens": 2**47}, name="lanescope.call"),
        span(3, at=6 * 10**9),
        span(4, {"lanescope.input_tokens": 5}, name="lanescope.call"),
    )
    assert report.stored == 1
    assert all(
        words in " ".join(report.problems) for words in ("newer lanescope", "implausibly large", "start time")
    )


def field(tag, data):
    size = len(data)
    length = b""
    while size > 127:
        length = length + bytes([size & 127 | 128])
        size = size >> 7
    return bytes([tag]) + length + bytes([size]) + data


def test_bodies_that_become_far_more_than_their_bytes_stay_within_memory(tmp_path, app):
    one = field(
        0x12, field(0x0A, b"t" * 16) + field(0x12, b"s" * 8) + field(0x2A, b"n" * 13) + b"\x39" + b"\1" * 8
    )
    app.budgeter(starter(window=10**6)).fit(history(2000, size=16))
    inflating = dict(app.spans()[0].attributes)
    assert len(detail.inflate(inflating["lanescope.detail"])) > 10**6
    bodies = [
        (field(0x0A, field(0x12, one * 10**6)), "x-protobuf", 413),
        (field(0x0A, field(0x12, field(0x12, b"\x4a\0" * 30 * 10**6))), "x-protobuf", 413),
        (b'{"resourceSpans": [' + b"{}," * 20 * 10**6 + b"{}]}", "json", 413),
        (
            json.dumps(
                request(*(span(n, inflating, name="lanescope.allocate") for n in range(1, 61)))
            ).encode(),
            "json",
            200,
        ),
    ]
    with serving(tmp_path / "store") as server:
        for body, kind, status in bodies:
            headers = {"Content-Type": f"application/{kind}", "Content-Encoding": "gzip"}
            assert post(f"{server.url}/v1/traces", gzip.compress(body, 1), headers)[0] == status
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    assert int(peak[1]) < 700 * 1024
