import gzip
import json
import ssl
import subprocess
import sys
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from benchmarks.durability import survive_kills
from lanescope_collector.ingest.rows import IngestSettings
from lanescope_collector.server import intake
from lanescope_collector.server.grpc import SERVICE
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.server.writer import Unavailable
from tests.builders import ROOT, triage, triage_policy
from tests.servers import LANESCOPE, certificate, eventually, missing, need, serving
from tests.traces import Filled, chat, fetch, post, request, span

APPLICATION = """
import sys
from lanescope import Budgeter, Usage, export_to_collector
from tests.builders import triage, triage_policy
export_to_collector(sys.argv[1], service="t1")
budgeter = Budgeter(triage_policy())
for _ in range(100):
    with budgeter.allocate(triage()).call(provider="p", model="m") as call:
        call.record(Usage(input_tokens=700, output_tokens=5, cache_read_tokens=0))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(path := tmp_path_factory.mktemp("served"), ui=True) as running:
        running.filled, running.traces = Filled(path), f"{running.url}/v1/traces"
        yield running


def test_two_applications_write_while_the_dashboard_and_sql_read(server):
    applications = [
        subprocess.Popen([sys.executable, "-c", APPLICATION, server.url], cwd=ROOT) for _ in range(2)
    ]
    query = "SELECT count(*) AS n, max(token_error) AS e FROM allocations a JOIN calls USING (allocation_id)"
    query += " WHERE a.service = 't1'"
    command = [*LANESCOPE, "sql", query, "--store", server.filled.path, "--format", "json"]
    assert fetch(server.ui)[0] == 200
    subprocess.run(command, check=True, capture_output=True)
    assert [each.wait() for each in applications] == [0, 0]
    assert json.loads(subprocess.check_output(command)) == [{"n": 200, "e": 6}]
    eventually(lambda: server.filled.one("SELECT count(*) FROM cache_reuse WHERE service = 't1'") == 200)


@pytest.mark.parametrize("protocol", ["http", "gzip", "deflate", "grpc"])
def test_the_python_sdks_exporters(server, app, protocol):
    app.budgeter(triage_policy(release=protocol)).allocate(triage())
    if protocol == "grpc":
        exporter = GrpcExporter(server.grpc, insecure=True, compression=grpc.Compression.Gzip)
    else:
        exporter = HttpExporter(server.traces, compression=Compression(protocol.replace("http", "none")))
    assert [exporter.export(app.spans()) for _ in range(2)] == [SpanExportResult.SUCCESS] * 2
    assert server.filled.one(f"SELECT count(*) FROM decisions WHERE policy_release = '{protocol}'") == 7


def test_the_javascript_sdks_exporters(server, tmp_path):
    for name in ("package.json", "send.cjs"):
        (tmp_path / name).write_bytes((ROOT / "tests/collector/javascript" / name).read_bytes())
    if subprocess.run(
        [need("npm"), "install", "--no-audit", "--no-fund", "--silent"], cwd=tmp_path
    ).returncode:
        missing("the JavaScript SDK")
    subprocess.run(
        [need("node"), "send.cjs", server.traces, f"http://{server.grpc}"], cwd=tmp_path, check=True
    )
    stored = server.filled.rows("SELECT model, input_tokens FROM calls WHERE model LIKE 'js-%' ORDER BY 1")
    assert stored == [("js-grpc", 42), ("js-http", 42), ("js-proto", 42)]


def test_bad_spans_cost_nothing_but_themselves(server):
    spans = [span(number + 1, chat(5), trace=77) for number in range(512)]
    spans[0] = span(1, chat(5, gen_ai__request__max_tokens=float("nan")), trace=77)
    spans[1]["name"] = "a\0b"
    spans[2] = span(3, chat("n/a"), trace=77)
    del spans[3]["traceId"]
    status, body, _ = post(server.traces, request(*spans), compress=True)
    assert status == 200
    assert json.loads(body)["partialSuccess"]["rejectedSpans"] == "1"
    assert server.filled.one(
        f"SELECT count(*), count(input_tokens) FROM calls WHERE trace_id = '{77:032x}'"
    ) == (511, 510)


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"{}", {}, 200),
        (b"", {"Content-Type": "application/x-protobuf"}, 200),
        (b"{", {}, 400),
        (b'{"spans": []}', {}, 400),
        (b"[" * 100_000, {}, 400),
        (b"\xff\xff", {"Content-Type": "application/x-protobuf"}, 400),
        (b"x", {"Content-Type": "application/x-protobuf", "Content-Encoding": "deflate"}, 400),
        (b"plain", {"Content-Encoding": "gzip"}, 400),
        (gzip.compress(bytes(65 * 2**20), 1), {"Content-Encoding": "gzip"}, 413),
        (zlib.compress(bytes(65 * 2**20), 1), {"Content-Encoding": "deflate"}, 413),
        (b"{}", {"Content-Type": "text/plain"}, 415),
        (b"{}", {"Origin": "http://other.example"}, 403),
        (b"{}", {"Host": "rebound.example"}, 403),
    ],
    ids=range(13),
)
def test_status_codes(server, body, headers, status):
    assert post(server.traces, body, headers)[0] == status


def test_other_origins_cannot_read(server):
    for url in (f"{server.url}/metrics", server.ui):
        for headers in ({"Host": "rebound.example"}, {"Origin": "http://127.0.0.1:1"}):
            assert fetch(urllib.request.Request(url, headers=headers))[0] == 403
    assert fetch(f"{server.url}/healthz")[:2] == (200, b"ok")


def test_logs_metrics_and_bad_data_get_answers_that_are_not_retried(server):
    assert [post(f"{server.url}/v1/{signal}", {})[0] for signal in ("logs", "metrics")] == [404, 404]
    codes = []
    for service in (SERVICE, "opentelemetry.proto.collector.logs.v1.LogsService"):
        with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(f"/{service}/Export")(b"\xff\xff")
        codes.append(caught.value.code())
    assert codes == [grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNIMPLEMENTED]


def test_a_port_in_use_is_named(server, tmp_path):
    port = server.url.rpartition(":")[2]
    failed = subprocess.run(
        [*LANESCOPE, "serve", "--store", tmp_path, "--no-ui", "--grpc-port", port],
        capture_output=True,
        text=True,
    )
    assert failed.returncode == 1
    assert f"{port}" in failed.stderr
    assert "--grpc-port" in failed.stderr


def test_past_the_queue_limit_a_request_is_refused(filled, monkeypatch):
    monkeypatch.setattr(intake, "MAX_QUEUED_BYTES", 1000)
    receiver = intake.Intake(filled.store, Monitoring(), IngestSettings())
    body = json.dumps(request(span(1))).encode()
    receiver.reserve(900)
    with pytest.raises(Unavailable):
        receiver.export(body, is_json=True)
    receiver.reserve(-900)
    receiver.export(body, is_json=True)
    receiver.close()
    assert filled.one("SELECT count(*) FROM spans") == 1


def test_a_commit_waits_for_a_request_in_progress_but_not_once_the_collector_has_stopped(filled, monkeypatch):
    monkeypatch.setattr("lanescope_collector.server.writer.MAX_GATHER_SECONDS", 600)
    receiver = intake.Intake(filled.store, Monitoring(), IngestSettings())

    def export(number):
        receiver.export(json.dumps(request(span(number))).encode(), is_json=True)

    with ThreadPoolExecutor() as senders:
        with receiver.writer.expecting():
            answers = [senders.submit(export, number) for number in (1, 2, 3)]
            eventually(lambda: len(receiver.writer._waiting) == 3)
        for answer in answers:
            answer.result(timeout=60)
    _, files = filled.store.spans.snapshot()
    assert [file.rows for file in files] == [3]
    receiver.close()
    with pytest.raises(Unavailable, match="stopping"):
        export(4)


def test_a_long_requests_earlier_batches_wait_for_no_other_request(filled, monkeypatch):
    monkeypatch.setattr("lanescope_collector.server.writer.MAX_GATHER_SECONDS", 600)
    monkeypatch.setattr("lanescope_collector.server.decoding.BATCH_LOAD", 1)
    receiver = intake.Intake(filled.store, Monitoring(), IngestSettings())
    body = json.dumps(request(span(1), span(2))).encode()
    with ThreadPoolExecutor() as senders, receiver.writer.expecting():
        senders.submit(receiver.export, body, is_json=True).result(timeout=60)
    receiver.close()
    assert filled.one("SELECT count(*) FROM spans") == 2


def test_token_tls_and_login(tmp_path, app):
    cert, key = certificate(tmp_path)
    trusting = ssl.create_default_context(cafile=cert)
    flags = ["--token", "t0ken", "--password", "pw", "--tls-cert", cert, "--tls-key", key]
    with serving(tmp_path / "store", *flags, ui=True) as server:
        url, page = (address.replace("http:", "https:") for address in (server.url, server.ui))
        statuses = [
            post(f"{url}/v1/traces", {}, {"Authorization": f"Bearer {t}"}, context=trusting)[0]
            for t in ("no", "t0ken")
        ]
        assert statuses == [401, 200]
        assert fetch(f"{url}/metrics", trusting)[0] == 401
        logins = [{}, {"Authorization": "Basic dTpubw=="}, {"Authorization": "Basic dTpwdw=="}]
        assert [fetch(urllib.request.Request(page, headers=login), trusting)[0] for login in logins] == [
            401,
            401,
            200,
        ]
        app.budgeter(triage_policy()).allocate(triage())
        credentials = grpc.ssl_channel_credentials(cert.read_bytes())
        results = [
            GrpcExporter(
                server.grpc, credentials=credentials, headers={"authorization": f"Bearer {token}"}
            ).export(app.spans())
            for token in ("no", "t0ken")
        ]
        assert results == [SpanExportResult.FAILURE, SpanExportResult.SUCCESS]
    assert server.process.returncode == 0


def test_retention_removes_old_spans(filled):
    filled.send(span(1, at=-(10**8)))
    with serving(filled.path, "--retention", "30d"):
        assert eventually(lambda: filled.one("SELECT count(*) FROM spans") == 0)


def test_a_full_disk_is_refused_with_a_retry_and_loses_nothing(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=270m", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        with serving(tmp_path / "store") as server:
            assert post(f"{server.url}/v1/traces", request(span(1)))[0] == 200
            subprocess.run(["dd", "if=/dev/zero", f"of={tmp_path}/filler", "bs=1M"], capture_output=True)
            status, _, headers = post(f"{server.url}/v1/traces", request(span(2)))
            assert status == 503
            assert headers["Retry-After"] == "1"
            assert fetch(f"{server.url}/healthz")[0] == 503
            (tmp_path / "filler").unlink()
            assert post(f"{server.url}/v1/traces", request(span(2)))[0] == 200
        assert Filled(tmp_path / "store").one("SELECT count(*) FROM spans") == 2
    finally:
        subprocess.run(["umount", "-l", tmp_path], check=True)


def test_two_writers_that_are_killed_lose_nothing_and_store_nothing_twice(tmp_path):
    outcome = survive_kills(tmp_path / "store", kills=4)
    assert outcome["acknowledged"] > 0
    assert outcome["lost"] == 0
    assert outcome["stored_twice"] == 0
