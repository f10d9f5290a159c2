import asyncio
import socket
import subprocess
import sys
import threading

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from prometheus_client import CollectorRegistry, Counter

from lanescope import Budgeter, LanescopeError, Usage
from tests.builders import Words, candidates, policy, triage, triage_policy


def total(registry, name, **labels):
    samples = [sample for family in registry.collect() for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_both_spans_join_the_applications_trace_and_hold_no_content(app):
    with app.provider.get_tracer("t").start_as_current_span("request") as parent:
        context = app.budgeter(policy(), counter=Words()).fit("a secret question", evidence=["secret fact"])
        with context.call(provider="p", model="m") as call:
            call.record(Usage(input_tokens=12, output_tokens=3))
    allocation, call_span, _ = app.spans()
    assert allocation.name == "lanescope.allocate"
    assert call_span.name == "lanescope.call"
    assert allocation.parent.span_id == call_span.parent.span_id == parent.context.span_id
    assert call_span.attributes["lanescope.manifest_sha256"] == context.manifest.manifest_sha256
    for span in (allocation, call_span):
        assert all(key.startswith("lanescope.") for key in span.attributes)
        assert "secret" not in span.to_json()


def test_a_failed_allocation_is_recorded(app):
    with pytest.raises(LanescopeError):
        app.budgeter(policy(10)).allocate(candidates(("big", "tools", 15, {"required": True})))
    (span,) = app.spans()
    assert span.attributes["lanescope.error_candidate"] == "big"
    assert span.attributes["lanescope.shortfall"] == 5
    assert (
        total(app.registry, "lanescope_allocation_errors_total", code="required_total_budget_exceeded") == 1
    )


def test_detail_is_compact_capped_and_sampled(app):
    offered = candidates(*[(f"doc-{i}", "evidence", 100) for i in range(1000)])
    for options in ({}, {"max_detail_bytes": 1000}, {"detail_rate": 0}):
        app.budgeter(policy(), **options).allocate(offered)
    full, *bare = app.spans()
    assert len(full.attributes["lanescope.detail"]) < 160 * 1000
    for span in bare:
        assert "lanescope.detail" not in span.attributes
        assert span.attributes["lanescope.drops"] == ("evidence:total_budget:990:99000",)


def test_metrics_are_kept_for_unsampled_requests():
    registry = CollectorRegistry()
    budgeter = Budgeter(triage_policy(), tracer_provider=TracerProvider(ALWAYS_OFF), registry=registry)
    with budgeter.allocate(triage()).call(provider="p", model="m") as call:
        call.record(Usage(input_tokens=714, output_tokens=256, cache_read_tokens=300, output_truncated=True))
    expected = {
        ("drops_total", "reason", "lane_budget"): 1,
        ("lane_starved_total", "lane", "evidence"): 1,
        ("selections_total", "lane", "evidence"): 1,
        ("token_error_tokens_sum", "direction", "under"): 20,
        ("reserve_use_ratio_sum", "reserve", "safety"): 20 / 64,
        ("reserve_exhausted_total", "reserve", "output"): 1,
        ("prefix_hit_tokens_total", "model", "m"): 260,
        ("remaining_tokens_sum", "policy_release", "r1"): 10,
    }
    assert {key: total(registry, f"lanescope_{key[0]}", **{key[1]: key[2]}) for key in expected} == expected


def test_open_labels_are_capped():
    registry = CollectorRegistry()
    context = Budgeter(policy(), registry=registry).allocate([])
    for number in range(10_000):
        with context.call(provider="p", model=f"model-{number}"):
            pass
    models = {
        s.labels["model"] for f in registry.collect() for s in f.samples if s.name == "lanescope_calls_total"
    }
    assert len(models) == 21
    assert "other" in models
    assert total(registry, "lanescope_calls_total") == 10_000


def test_two_budgeters_share_a_registry(app):
    for _ in range(2):
        app.budgeter(triage_policy()).allocate(triage())
    assert total(app.registry, "lanescope_allocations_total") == 2


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
def test_sinks_that_raise_do_not_fail_the_request(hook):
    provider = TracerProvider()
    registry = CollectorRegistry()
    provider.add_span_processor(type("Broken", (SpanProcessor,), {hook: lambda *_, **__: 1 / 0})())
    Counter("lanescope_drops_total", "a name that clashes", registry=registry)
    context = Budgeter(triage_policy(), tracer_provider=provider, registry=registry).allocate(triage())
    with context.call(provider="p", model="m") as call:
        call.record(Usage(input_tokens=1))
    assert context.manifest.selected_tokens == 630


def test_requests_finish_while_the_collector_is_stalled():
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        exporter = OTLPSpanExporter(f"http://127.0.0.1:{stalled.getsockname()[1]}/v1/traces", timeout=600)
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(exporter, max_export_batch_size=1, max_queue_size=8))
        budgeter = Budgeter(triage_policy(), tracer_provider=provider)
        budgeter.allocate(triage())
        with stalled.accept()[0]:  # The export is under way and will get no answer.
            assert all(budgeter.allocate(triage()).manifest.selected for _ in range(50))
            threading.Thread(target=exporter.shutdown, daemon=True).start()


def test_a_cancelled_stream_keeps_what_is_known(app):
    async def events():
        yield {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}}
        raise asyncio.CancelledError

    async def consume():
        async with app.budgeter(policy()).allocate([]).call(provider="p", model="m") as call:
            [event async for event in call.stream(events())]

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(consume())
    attributes = app.spans()[-1].attributes
    assert attributes["lanescope.input_tokens"] == 10
    assert attributes["lanescope.error"] == "cancelled"


def test_the_output_reserve_adapts_by_task_within_its_bounds(app):
    bounds = {"min_tokens": 80, "max_tokens": 700}
    budgeter = app.budgeter(policy(reserves={"output": 400}, adaptive_output=bounds))
    for task, tokens, truncated in [("chat", 10, False), ("report", 400, True)] * 25:
        with budgeter.allocate([], task=task).call(provider="p", model="m") as call:
            call.record(Usage(input_tokens=1, output_tokens=tokens, output_truncated=truncated))
    contexts = [budgeter.allocate([], task=task) for task in ("chat", "report", "new")]
    assert [context.policy.reserves.output for context in contexts] == [80, 700, 400]
    assert len({context.manifest.policy_sha256 for context in contexts}) == 3


def test_importing_the_allocator_loads_nothing_heavy():
    script = (
        "import sys, lanescope; print({'duckdb', 'pyarrow', 'streamlit', 'genai_prices'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
