"""The collector's other processes: those that decode, and upkeep."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from benchmarks.traffic import bodies
from lanescope.telemetry.metrics import Metrics
from lanescope_collector import workers
from lanescope_collector.ingest.compression import TooLarge
from lanescope_collector.ingest.rows import IngestSettings, RowMaker
from lanescope_collector.ingest.spans import Malformed
from lanescope_collector.server import upkeep_process
from lanescope_collector.server.decoders import Decoders
from lanescope_collector.server.decoding import decode
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.store.reader import DuckDbReader
from tests.servers import eventually, family, serving
from tests.traces import chat, fetch, post, request, span

PROTOBUF = {"Content-Type": "application/x-protobuf"}


def samples(registry):
    return {
        (each.name, *each.labels.values()): (each.value, each.exemplar and each.exemplar.labels)
        for metric in registry.collect()
        for each in metric.samples
        if not each.name.endswith("_created")
    }


def test_a_helper_decodes_as_the_collector_does_and_its_death_costs_nothing(monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 3)
    settings = IngestSettings(["gen_ai.usage.*"])
    (body,) = bodies(1, spans=20)
    messages = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}])
    mixed = json.dumps(
        request(span(1, chat(5, gen_ai__input__messages=messages)), span(2, traceId=""))
    ).encode()
    helpers = Decoders(settings)
    for given in ((body, False), (mixed, True)):
        assert helpers.decode(*given) == list(decode(*given, RowMaker(settings)))
    with pytest.raises(Malformed, match="not an OTLP trace request"):
        helpers.decode(b"\xff\xff", False)
    with pytest.raises(TooLarge, match=r"^the request has too many parts\. Send smaller batches$"):
        helpers.decode(b"[" * 3_000_000, True)
    helpers._pool._idle.queue[-1].process.kill()
    assert helpers.decode(body, False) is None
    assert helpers.decode(body, False)
    helpers.close()


def test_workers_import_nothing_from_the_current_folder_and_a_death_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "signal.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert list(workers.in_order(bytes, zip([3_000_000, 2, 1]), 2, 1)) == [
        bytes(3_000_000),
        bytes(2),
        bytes(1),
    ]
    with pytest.raises(OSError, match="was killed"):
        list(workers.in_order(os._exit, [(1,)], 2, 1))


def test_metrics_are_the_same_counted_together_or_singly():
    (batch,) = decode(*bodies(1, spans=60), False, RowMaker(IngestSettings()))
    together = CollectorRegistry()
    singly = CollectorRegistry()
    Metrics.of(together).observe_all(batch.events)
    for event in batch.events:
        Metrics.of(singly).observe(*event)
    assert samples(together) == samples(singly)
    assert samples(singly)["lanescope_allocations_total", "r1"][0] == 30


def test_a_crowd_of_repeated_requests_is_counted_once_and_a_kill_leaves_no_process(filled):
    # With fewer than three cores there would be no helper.
    start = "from lanescope_collector import workers; from lanescope_cli.main import main; workers.cores = lambda: 3; main()"
    with (
        serving(filled.path, program=[sys.executable, "-c", start]) as server,
        ThreadPoolExecutor(6) as senders,
    ):
        sent = senders.map(
            lambda body: post(f"{server.url}/v1/traces", body, PROTOBUF)[0], [*bodies(6, spans=120)] * 2
        )
        assert set(sent) == {200}
        assert filled.one("SELECT count(*) FROM spans") == 720
        assert b'lanescope_allocations_total{policy_release="r1"} 180.0' in fetch(f"{server.url}/metrics")[1]
        others = family(server.process.pid)[1:]
        assert len(others) > 1
        server.process.kill()
    eventually(lambda: not any(map(is_running, others)))


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_upkeep_is_started_again_if_it_dies_and_derives_the_last_spans(filled, monkeypatch):
    monkeypatch.setattr(upkeep_process, "RETRY_SECONDS", 0)
    monitoring = Monitoring()
    upkeep = upkeep_process.UpkeepProcess(filled.store, monitoring.on_upkeep_event, None)
    (first := upkeep._child).process.kill()
    (batch,) = decode(json.dumps(request(span(1, chat(7)))).encode(), True, RowMaker(IngestSettings()))
    filled.store.append(batch.spans)
    eventually(lambda: upkeep._child is not first)
    upkeep.close()
    counted = samples(monitoring.registry)
    assert counted["lanescope_collector_upkeep_failures_total",][0] == 1
    assert DuckDbReader(filled.store).rows("SELECT input_tokens FROM calls") == [{"input_tokens": 7}]
