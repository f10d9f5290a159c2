"""What a call used and cost, in the store and the ledger alike."""

import json
import typing
from datetime import UTC, datetime
from decimal import Decimal

import anthropic
import genai_prices
import httpx2
import openai
import pydantic
import pytest
from genai_prices.data_snapshot import get_snapshot
from hypothesis import given
from hypothesis import strategies as st
from openai.types import responses
from openai.types.audio import transcription
from prometheus_client import CollectorRegistry

from lanescope import Usage
from lanescope.models.cost import Counts, cost
from lanescope.models.quotes import quote
from lanescope.spend import Ledger
from lanescope_collector import analysis, wording
from lanescope_collector.analysis.spending import costs
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.server.call_metrics import CallMetrics
from lanescope_collector.server.counting import CallCounter
from lanescope_collector.store.store import Store
from tests.builders import candidates, policy, reference
from tests.logs.writers import ClaudeCode, text
from tests.traces import chat, request, span

RULES = policy(200_000)


def charged(filled, app, response, model="claude-sonnet-4-5", provider="anthropic"):
    """The dollars that the ledger took for a response, which the store must agree with."""
    ledger = Ledger.open("sqlite:///:memory:")
    ledger.set_limit("t", usd=100)
    context = app.budgeter(RULES, ledger=ledger).allocate(candidates(("a", "evidence", 4500)))
    with context.call(provider=provider, model=model, tenant="t") as call:
        call.record(response)
    filled.take(app)
    taken = float(100 - ledger.available("t"))
    assert filled.one("SELECT sum(cost_usd) FROM calls") == pytest.approx(taken)
    return taken


def test_one_hour_writes_have_their_own_price(filled, app):
    usage = {"input_tokens": 10, "output_tokens": 100, "cache_creation_input_tokens": 100_000}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 100_000}
    assert charged(filled, app, {"usage": usage}) == pytest.approx(0.60153)
    assert analysis.replay(filled.reader, RULES).after["input_cost_usd"] == pytest.approx(0.60003)


def test_the_providers_own_passes_are_charged_at_their_models_prices(filled, app):
    main = {"input_tokens": 4500, "output_tokens": 0}
    passes = [
        {"type": "compaction", "input_tokens": 122_000, "output_tokens": 0},
        {"type": "advisor_message", "model": "claude-opus-4-5", "input_tokens": 1000, "output_tokens": 0},
    ]
    usage = main | {"iterations": [*passes, main | {"type": "message"}]}
    assert charged(filled, app, {"usage": usage}) == pytest.approx((126_500 * 3 + 1000 * 5) / 1e6)
    assert filled.one("SELECT sum(input_tokens), count(token_error) FROM calls") == (127_500, 0)


@pytest.mark.parametrize(
    ("asked", "answer", "dollars"),
    [
        ("gpt-5", {"service_tier": "flex"}, 0.01125),
        ("gpt-5", {"service_tier": "priority"}, 0.045),
        ("gpt-4o", {"model": "gpt-4o-mini"}, 0.0021),
    ],
)
def test_the_tier_and_the_model_that_answered_set_the_price(filled, app, asked, answer, dollars):
    response = {"choices": [], "usage": {"prompt_tokens": 10_000, "completion_tokens": 1000}} | answer
    assert charged(filled, app, response, asked, "openai") == pytest.approx(dollars)


def test_a_price_is_the_answering_models_or_a_marked_guess_or_unknown(filled):
    routes = [
        {"gen_ai.request.model": "fast", "gen_ai.response.model": "gpt-4o"},
        {"gen_ai.request.model": "mistral-7b", "gen_ai.system": "openai", "server.address": "localhost"},
        {"gen_ai.request.model": "mistral-7b", "gen_ai.system": "ollama"},
        {"gen_ai.request.model": "gpt-5", "openai.response.service_tier": "next-years"},
        {"gen_ai.request.model": "mistral-7b"},
    ]
    filled.send(*(span(n + 1, chat(10**6) | route, at=n) for n, route in enumerate(routes)))
    rows = filled.rows("SELECT input_cost_usd, price_guessed FROM calls ORDER BY start_ns")
    assert rows[:4] == [(2.5, False), *[(None, False)] * 3]
    assert rows[4][1]


@given(
    st.sampled_from(["claude-sonnet-4-5", "claude-opus-4-5", "gpt-5", "gpt-4o", "gemini-2.5-pro"]),
    *[st.integers(0, 150_000)] * 4,
)
def test_the_formula_agrees_with_genai_prices(model, fresh, output, read, written):
    usage = genai_prices.Usage(
        input_tokens=fresh + read + written,
        output_tokens=output,
        cache_read_tokens=read,
        cache_write_tokens=written,
    )
    counts = Counts(fresh + read + written, output, read, written)
    ours = cost(counts, quote(None, model, counts.input).rates)
    assert abs(ours - genai_prices.calc_price(usage, model).total_price) < Decimal("1e-9")


def test_a_spans_parts_add_up_to_its_total(filled):
    read = "gen_ai.usage.cache_read.input_tokens"
    written = "gen_ai.usage.cache_write.input_tokens"
    totalled = chat(6000) | {read: 2000, "gen_ai.usage.output_tokens": 100, "gen_ai.usage.total_tokens": 8100}
    filled.send(span(1, totalled), span(2, chat(1000) | {read: 800, written: 700}, at=5))
    assert filled.rows("SELECT input_tokens FROM calls ORDER BY start_ns") == [(8000,), (2500,)]


def test_a_gateways_operations_are_calls_and_its_cached_answers_are_not(filled):
    operations = ["aresponses", "anthropic_messages", "agenerate_content", "acompletion", "acompletion"]
    filled.send(
        *(
            span(1, chat(9, litellm__cache_hit=n > 2, gen_ai__operation__name=name), trace=n + 1)
            for n, name in enumerate(operations)
        )
    )
    assert filled.one("SELECT count(*) FROM calls") == 3


@pytest.mark.parametrize(("response_id", "calls"), [("msg_01XFDUDYJgAACzvnptvVoYEL", 1), ("chatcmpl-7", 2)])
def test_one_response_in_two_traces_is_one_call_unless_its_id_is_short(filled, response_id, calls):
    filled.send(*(span(1, chat(9, gen_ai__response__id=response_id), trace=n) for n in (1, 2)))
    assert filled.one("SELECT count(*) FROM calls") == calls


def test_a_server_that_hides_its_cache_loses_nothing(filled, app):
    for _ in range(3):
        with (
            app.budgeter(RULES)
            .allocate(candidates(("a", "evidence", 3000)))
            .call(provider="vllm", model="m") as call
        ):
            call.record(
                {"usage": {"prompt_tokens": 3000, "completion_tokens": 1, "prompt_tokens_details": None}}
            )
    filled.take(app)
    assert filled.one("SELECT count(cache_read_tokens), coalesce(sum(lost_tokens), 0) FROM cache_reuse") == (
        0,
        0,
    )


def test_an_overflow_is_known_by_its_words_which_are_not_kept(filled):
    words = "SECRET. Input tokens exceed the configured limit"
    event = {
        "name": "exception",
        "attributes": [{"key": "exception.message", "value": {"stringValue": words}}],
    }
    failures = [{"status": {"code": 2, "message": words}}, {"events": [event]}, {"status": {"code": 2}}]
    filled.send(*(span(n + 1, {"gen_ai.operation.name": "chat"}, at=n, **f) for n, f in enumerate(failures)))
    assert filled.rows("SELECT error FROM calls ORDER BY start_ns") == [
        *[("context_overflow",)] * 2,
        ("error",),
    ]
    assert "SECRET" not in filled.stored_text()


@pytest.mark.parametrize(
    ("event", "row"),
    [
        ({"type": "error", "code": "context_length_exceeded"}, ("context_overflow", None, None, None)),
        (
            {"type": "message_start", "message": {"usage": {"input_tokens": 80_000, "output_tokens": 1}}},
            ("incomplete_stream", 80_000, None, 0.24),
        ),
    ],
)
def test_a_stream_that_fails_is_a_failed_call(filled, app, event, row):
    with app.budgeter(RULES).allocate([]).call(provider="anthropic", model="claude-sonnet-4-5") as call:
        list(call.stream([event]))
    filled.take(app)
    assert filled.one("SELECT error, input_tokens, output_tokens, cost_usd FROM calls") == row
    assert call.usage == Usage() or call.usage.output_tokens is None


@pytest.mark.parametrize(("attribute", "tenant"), [(None, "u1"), ("team", "red")])
def test_cost_is_split_by_user_agent_and_version(filled, attribute, tenant):
    names = {
        "user.id": "u1",
        "team": "red",
        "gen_ai.agent.name": "finder",
        "gen_ai.operation.name": "invoke_agent",
    }
    body = request(span(1, names), span(2, chat(10**6, gen_ai__request__model="gpt-4o"), parent=1))
    body["resourceSpans"][0]["resource"]["attributes"].append(
        {"key": "service.version", "value": {"stringValue": "7"}}
    )
    filled.read(json.dumps(body), tenant_attribute=attribute)
    for by, name in {"tenant": tenant, "agent": "finder", "version": "7"}.items():
        (row,) = analysis.cost(filled.reader, by=by)
        assert row[by] == name
        assert row["cost_usd"] == pytest.approx(2.50001)


def test_old_logs_are_no_burst_of_spending(filled):
    registry = CollectorRegistry()
    counter = CallCounter(Store(filled.path), CallMetrics(registry), is_collector=True)
    counter.count()
    importer = Importer(filled.store)
    path = min(reference("agent_logs/pi").iterdir())
    with path.open("rb") as file:
        importer.add_stream(file, path.name)
    importer.finish()
    counter.count()
    filled.reader.refresh()
    assert filled.one("SELECT count(*) FROM calls") > 0
    assert not [sample for family in registry.collect() for sample in family.samples if sample.value]


def test_the_metrics_of_real_logs_equal_the_views(filled, monkeypatch):
    monkeypatch.setattr("lanescope_collector.server.counting.MAX_LOG_AGE_SECONDS", 10**9)
    registry = CollectorRegistry()
    importer = Importer(filled.store)
    counter = CallCounter(Store(filled.path), CallMetrics(registry), is_collector=True)
    for path in sorted(reference("agent_logs/pi").iterdir()):
        with path.open("rb") as file:
            importer.add_stream(file, path.name)
        importer.finish()
        filled.reader.refresh()
        counter.count()
    filled.store.compact()
    counter.count()
    samples = [sample for family in registry.collect() for sample in family.samples]
    for name, query in {
        "calls": "count(*) FROM calls",
        "input_tokens": "sum(input_tokens) FROM calls",
        "cache_read_tokens": "sum(cache_read_tokens) FROM calls",
        "cost_usd": "sum(cost_usd) FROM calls",
        "lost_tokens": "sum(lost_tokens) FROM cache_misses",
        "lost_usd": "sum(lost_usd) FROM cache_misses",
    }.items():
        own = [each for each in samples if each.name == f"lanescope_observed_{name}_total"]
        assert sum(each.value for each in own) == pytest.approx(filled.one(f"SELECT {query}")), name
        assert {each.labels["service"] for each in own} == {"pi"}


def test_audio_and_images_have_their_own_rates(make_filled, app):
    usage = {
        "prompt_tokens": 1000,
        "completion_tokens": 500,
        "prompt_tokens_details": {"audio_tokens": 800, "cached_tokens": 0},
        "completion_tokens_details": {"audio_tokens": 400},
    }
    spoken = charged(make_filled(), app, {"choices": [], "usage": usage}, "gpt-audio", "openai")
    assert spoken == pytest.approx((200 * 2.5 + 800 * 32 + 100 * 10 + 400 * 64) / 1e6)

    drawn = {"promptTokenCount": 100, "candidatesTokenCount": 1300}
    drawn["candidatesTokensDetails"] = [{"modality": "IMAGE", "tokenCount": 1290}]
    counts = genai_prices.Usage(input_tokens=100, output_tokens=1300, output_image_tokens=1290)
    listed = genai_prices.calc_price(counts, "gemini-2.5-flash-image", provider_id="google").total_price
    assert charged(
        make_filled(), app, {"usageMetadata": drawn}, "gemini-2.5-flash-image", "google"
    ) == pytest.approx(float(listed))


@pytest.mark.parametrize("declined_output", [0, 300])
def test_an_attempt_that_was_declined_partway_is_billed_beside_its_fallback(
    make_filled, app, declined_output
):
    answering = {"input_tokens": 4500, "output_tokens": 100}
    declined = {
        "type": "message",
        "model": "claude-opus-4-5",
        "input_tokens": 4500,
        "output_tokens": declined_output,
    }
    usage = answering | {
        "iterations": [declined, answering | {"type": "fallback_message", "model": "claude-sonnet-4-5"}]
    }
    dollars = (4500 * 3 + 100 * 15 + (4500 * 5 + 300 * 25 if declined_output else 0)) / 1e6
    response = {"model": "claude-sonnet-4-5", "usage": usage}
    assert charged(make_filled(), app, response, "claude-opus-4-5") == pytest.approx(dollars)
    log = ClaudeCode()
    log.user("Go.")
    log.answer("m", 4500, {"type": "fallback"}, text("Done."), usage=usage)
    logged = make_filled()
    assert logged.read(log.text()).notices == []
    assert logged.one("SELECT sum(cost_usd) FROM calls") == pytest.approx(dollars)


def test_the_anthropic_sdks_own_span_has_its_hourly_writes_and_its_compaction(filled, app):
    usage = {
        "input_tokens": 0,
        "output_tokens": 100,
        "cache_creation_input_tokens": 100_000,
        "service_tier": "standard",
    }
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 100_000, "ephemeral_5m_input_tokens": 0}
    compacted = {"input_tokens": 1000, "output_tokens": 0}
    compacted["iterations"] = [{"type": "compaction", "input_tokens": 150_000, "output_tokens": 2000}]
    for model, counts in [("claude-sonnet-4-5", usage), ("claude-sonnet-4-6", compacted)]:
        body = {"type": "message", "id": model, "model": model, "content": [], "usage": counts}
        transport = httpx2.MockTransport(lambda request, body=body: httpx2.Response(200, json=body))
        client = anthropic.Anthropic(
            api_key="made-up",
            http_client=httpx2.Client(transport=transport),
            open_telemetry={"tracer_provider": app.provider},
        )
        client.beta.messages.create(model=model, max_tokens=5, messages=[{"role": "user", "content": "Hi."}])
    filled.take(app)
    dollars = [
        total
        for (total,) in filled.rows("SELECT sum(cost_usd) FROM calls GROUP BY model ORDER BY min(start_ns)")
    ]
    assert dollars == pytest.approx([0.6015, 0.483])


def test_reasoning_that_only_the_total_holds_is_output():
    usage = {"prompt_tokens": 200, "completion_tokens": 50, "total_tokens": 2250}
    usage["completion_tokens_details"] = {"reasoning_tokens": 2000}
    assert Usage.from_response({"choices": [], "usage": usage}).output_tokens == 2050


def test_every_listed_tier_has_the_rates_of_genai_prices():
    checked = 0
    for provider in get_snapshot().providers:
        for model in provider.models:
            for variant in model.price_variants or ():
                ((key, tier),) = variant.when.items()
                found = quote(provider.id, model.id, 1000, tier=tier)
                if key in ("service_tier", "speed", "processing") and found.rates and found.model == model.id:
                    counts = genai_prices.Usage(input_tokens=1000)
                    listed = genai_prices.calc_price(
                        counts, model.id, provider_id=provider.id, price_context=variant.when
                    )
                    assert found.rates.input / 1000 == pytest.approx(listed.input_price), (model.id, tier)
                    checked += 1
    assert checked > 150
    before_it_was_listed = quote(
        "openai", "gpt-5.5", 1000, tier="priority", at=datetime(2026, 6, 1, tzinfo=UTC)
    )
    assert before_it_was_listed.rates.input == Decimal("12.5")


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("github-copilot", "claude-sonnet-4.5"),
        ("anthropic", "claude-sonnet-4-5[1m]"),
        ("openai", "openrouter/anthropic/claude-sonnet-4.5"),
        ("vercel-ai-gateway", "anthropic/claude-sonnet-4.5"),
        ("litellm", "litellm_proxy/claude-sonnet-4-5"),
        ("amazon-bedrock", "global.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("openai", "bedrock/anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("google-vertex", "vertex_ai/claude-sonnet-4-5@20250929"),
        ("openai-codex", "gpt-5.4"),
        ("azure-openai-responses", "azure/gpt-5.4"),
    ],
)
def test_a_price_is_found_whichever_agent_or_gateway_made_the_call(provider, model):
    found = quote(provider, model, 1000)
    assert not found.guessed
    assert found.rates.output in (15, Decimal("16.5"))  # Bedrock's regional price is a tenth higher.


def test_a_sample_says_what_it_stands_for(filled):
    filled.send(
        *[
            span(number, chat(100_000, gen_ai__request__model="gpt-5"), traceState="ot=th:e6666666666666")
            for number in range(1, 4)
        ]
    )
    (note,) = [note for note in costs.caveats(Traffic(filled.reader)) if "sample" in note]
    assert "about 30 calls" in note
    assert wording.usd(10 * filled.one("SELECT sum(cost_usd) FROM calls")) in note


# These fields of the SDKs' usage types change no bill.
NOT_BILLED = {
    "total_tokens": "the sum of the others",
    "text_tokens": "what is left after audio and images",
    "cached_text_tokens": "the same",
    "accepted_prediction_tokens": "part of the output, at its rate",
    "rejected_prediction_tokens": "the same",
    "ttl_30m_tokens": "what is left of the writes",
    "ephemeral_5m_input_tokens": "the same",
    "web_fetch_requests": "free",
}


def counts_in(kind, path=()):
    """Yield the path of each number in an SDK's type."""
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        kind.model_rebuild()
        for name, field in kind.model_fields.items():
            yield from counts_in(field.annotation, (*path, name))
    elif kind in (int, float):
        yield path
    elif typing.get_origin(kind) is not typing.Literal:
        inside = (*path, 0) if typing.get_origin(kind) is list else path
        for argument in typing.get_args(kind):
            yield from counts_in(argument, inside)


def with_counts(paths, changed=None):
    body = {}
    for path in paths:
        branch = body
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = 1000 // len(path) ** 2 + (path == changed)
    if iterations := body.get("usage", {}).get("iterations"):
        body["usage"]["iterations"] = [iterations[0] | {"type": "compaction"}]
    return body


@pytest.mark.parametrize(
    ("api", "kinds"),
    [
        ("openai_chat", {"usage": openai.types.CompletionUsage}),
        ("openai_responses", {"usage": responses.ResponseUsage, "tool_usage": responses.response.ToolUsage}),
        (None, {"usage": openai.types.images_response.Usage}),
        (None, {"usage": transcription.UsageTokens}),
        (None, {"usage": openai.types.create_embedding_response.Usage}),
        ("anthropic_messages", {"usage": anthropic.types.Usage}),
        ("anthropic_messages", {"usage": anthropic.types.beta.BetaUsage}),
    ],
)
def test_every_count_in_the_sdks_usage_types_is_read_or_known_to_be_free(api, kinds):
    paths = list(dict.fromkeys(path for key, kind in kinds.items() for path in counts_in(kind, (key,))))
    unchanged = repr(Usage.from_response(with_counts(paths), api=api))
    unread = [
        path for path in paths if repr(Usage.from_response(with_counts(paths, path), api=api)) == unchanged
    ]
    assert len(paths) > len(unread)
    assert [path for path in unread if path[-1] not in NOT_BILLED] == []
