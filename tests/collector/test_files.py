import base64
import gzip
import io
import json

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from lanescope_collector.ingest import documents
from lanescope_collector.ingest.columns import to_arrow
from lanescope_collector.ingest.files import FileContent, read_stream
from lanescope_collector.ingest.rows import IngestSettings, Row, RowMaker
from lanescope_collector.ingest.spans import Span
from tests.builders import reference, triage, triage_policy
from tests.traces import chat, request, span

LINES = [json.dumps(request(span(0xAB + number, chat(100), trace=0xCD))) for number in range(3)]
CLEAN = "\n".join(LINES).encode()
READ_SHAPES = ("otlp", "jaeger", "tempo", "python_console")


def framed(messages):
    return b"".join(len(message).to_bytes(4) + message for message in messages)


def found(data, name="f"):
    return [each for _, each in read_stream(FileContent(io.BytesIO(data)), name)]


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN,
        b"\r\n" + CLEAN.replace(b"\n", b"\r\n\r\n"),
        CLEAN.replace(b"00cd", b"00CD").replace(b"00ab", b"00AB"),
        CLEAN.replace(b'"100"', b"100"),
        CLEAN.replace(b"\n", b""),
        json.dumps([json.loads(line) for line in LINES], indent=2).encode(),
        CLEAN.replace(b"resourceSpans", b"batches").replace(
            f"{0xCD:032x}".encode(), base64.b64encode((0xCD).to_bytes(16))
        ),
        gzip.compress(CLEAN),
        zstandard.compress(CLEAN[:50]) + zstandard.compress(CLEAN[50:]),
        framed(zstandard.compress(line.encode()) for line in LINES),
        b'{"resourceLogs": []}\n' + CLEAN,
    ],
    ids=["bom", "crlf", "case", "numbers", "joined", "array", "tempo", "gzip", "zstd", "framed", "logs"],
)
def test_the_way_that_a_file_was_saved_changes_nothing(data):
    assert found(data) == found(CLEAN)
    assert len(found(data)) == 3


@pytest.mark.parametrize("compress", [bytes, zstandard.compress])
def test_the_file_exporters_protobuf(app, compress):
    app.budgeter(triage_policy()).allocate(triage())
    message = encode_spans(app.spans()).SerializeToString()
    assert found(framed([compress(message)] * 2)) == found(message, "trace.PB") * 2
    assert found(message, "trace.pb")[0].name == "lanescope.allocate"


@pytest.mark.parametrize("limit", [100, 2000, 9000, 20_000, 40_000])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_very_large_document_is_read_in_pieces(monkeypatch, indent, limit):
    data = json.dumps(
        [request(*[span(number + 1, chat(number)) for number in range(60)])] * 2, indent=indent
    ).encode()
    whole = found(data)
    monkeypatch.setattr(documents, "BLOCK", 64)
    monkeypatch.setattr(documents, "WHOLE", limit)
    assert found(data) == whole
    assert len(whole) == 120


def test_a_bad_record_is_reported_with_its_line_and_the_rest_is_kept(filled):
    report = filled.read(
        "\n".join([LINES[0], LINES[1][:90], "", '{"rows": []}', "[" * 5000, LINES[2]]), "t.jsonl"
    )
    assert report.stored == 2
    assert report.rejected == 3
    assert [problem.split(": ")[0] for problem in report.problems] == ["t.jsonl:2", "t.jsonl:4", "t.jsonl:5"]
    assert "'rows' is not a shape" in report.problems[1]


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (gzip.compress(CLEAN)[:-20], "cut short"),
        (zstandard.compress(CLEAN)[:-9], "cut short"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(data, says):
    assert says in str(found(data)[-1])


def test_a_span_printed_at_its_start_and_end_is_stored_finished(filled, app):
    with app.provider.get_tracer("t").start_as_current_span("chat") as running:
        started = running.to_json()
        running.set_attributes(chat(7))
    report = filled.read(started + "\n" + app.spans()[0].to_json())
    assert report.stored == 1
    assert report.rejected == 0
    assert filled.one("SELECT input_tokens FROM calls") == 7


def test_our_own_spans_survive_jaeger_which_turns_arrays_into_strings(filled, app):
    app.budgeter(triage_policy()).allocate(triage())
    tags = [
        {"key": k, "value": json.dumps(v) if isinstance(v, tuple) else v}
        for k, v in app.spans()[0].attributes.items()
    ]
    record = {
        "traceID": "a",
        "spanID": "b",
        "operationName": "lanescope.allocate",
        "startTime": 1,
        "tags": tags,
    }
    filled.read(json.dumps({"data": [{"traceID": "a", "spans": [record]}]}))
    assert filled.one("SELECT starved, dropped_tokens, replayable FROM allocations") == (True, 380, True)


def test_recorded_files_give_their_expected_calls_and_tokens(make_filled):
    for name, expected in json.loads(reference("traces/expected.json").read_text()).items():
        filled = make_filled()
        report = filled.read(reference(f"traces/{name}").read_bytes())
        if not expected["shape"].startswith(READ_SHAPES):
            assert "not a shape" in report.problems[0], name
            continue
        assert (report.stored, report.rejected) == (expected["distinct_spans"], 0), name
        sums = filled.one(
            "SELECT count(*), sum(input_tokens), sum(output_tokens), sum(cache_read_tokens) FROM calls"
        )
        wanted = [
            expected[key] for key in ("model_calls", "input_tokens", "output_tokens", "cache_read_tokens")
        ]
        assert [each or 0 for each in sums] == wanted, name


def test_recorded_attributes_in_shapes_that_are_not_read_are_still_understood(make_filled):
    for name, expected in json.loads(reference("traces/expected.json").read_text()).items():
        if expected["shape"] not in ("flat_span_array", "js_span_array"):
            continue
        records = json.loads(reference(f"traces/{name}").read_text())
        filled = make_filled()
        ids = [record.get("span_id") or record["spanContext"]["spanId"] for record in records]
        filled.add(
            Span(
                "1" * 32,
                span_id,
                each.get("parent_span_id"),
                each["name"],
                1 + at,
                1 + at,
                each["attributes"],
                {},
            )
            for at, (span_id, each) in enumerate(zip(ids, records, strict=True))
        )
        calls, tokens = filled.one("SELECT count(*), sum(input_tokens) FROM calls")
        assert (calls, tokens or 0) == (expected["model_calls"], expected["input_tokens"]), name


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@given(st.data())
def test_any_value_in_any_place_is_stored_or_rejected(data):
    document = node = request(
        span(1, chat(5, gen_ai__request__model="gpt-4o")),
        span(2, {"lanescope.drops": ["x"]}, name="lanescope.allocate"),
    )
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or data.draw(st.integers(0, 7)) == 7:
            break
        node = node[key]
    node[key] = data.draw(JSON)
    rows = [
        RowMaker(IngestSettings(["*"])).make(each)
        for each in found(json.dumps(document).encode())
        if isinstance(each, Span)
    ]
    rows = [row for row in rows if isinstance(row, Row)]
    assert not rows or to_arrow(rows).num_rows == len(rows)


def test_a_large_jaeger_trace_keeps_its_service(monkeypatch):
    spans = [{"traceID": "a", "spanID": f"{n + 1:x}", "startTime": 1, "processID": "p"} for n in range(50)]
    data = json.dumps(
        {"data": [{"traceID": "a", "spans": spans, "processes": {"p": {"serviceName": "shop"}}}]}
    )
    monkeypatch.setattr(documents, "BLOCK", 64)
    monkeypatch.setattr(documents, "WHOLE", 200)
    assert [each.resource["service.name"] for each in found(data.encode())] == ["shop"] * 50


def test_a_bad_entry_in_an_array_costs_only_itself(filled):
    report = filled.read(f"[\n  {LINES[0]},\n  {{oops}},\n  {LINES[1]}\n]", "a.json")
    assert report.stored == 2
    assert [problem[:9] for problem in report.problems] == ["a.json:3:"]
    assert filled.read('{"resourceLogs": []}', "logs.json").without_spans == ["logs.json"]


def test_messages_in_span_events_are_items(filled):
    filled.read(reference("traces/otlp_collector_strands.jsonl").read_bytes(), "file.jsonl")
    assert filled.one("SELECT count(*), count(item_count) FROM calls") == (6, 6)
    assert {"user", "tool_call", "tool_result"} <= {kind for (kind,) in filled.rows("SELECT kind FROM items")}
