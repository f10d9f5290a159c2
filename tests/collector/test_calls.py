import itertools
import json

import pyarrow.parquet as pq
import pytest
from openai import OpenAI
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanLimits

from lanescope import LanescopeError, Usage
from tests.builders import Words, candidates, policy, triage, triage_policy
from tests.conftest import App
from tests.traces import chat, request, span

COUNTS = "SELECT input_tokens, output_tokens, cache_read_tokens, dialect FROM calls"
OTEL = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 5}


@pytest.mark.parametrize(
    ("name", "attributes", "expected"),
    [
        ("chat", OTEL | {"gen_ai.usage.cache_read.input_tokens": 60}, (100, 5, 60, "gen_ai")),
        ("chat", OTEL | {"gen_ai.usage.prompt_tokens": 100}, (100, 5, None, "gen_ai")),
        (
            "chat",
            OTEL | {"gen_ai.usage.cache_read_input_tokens": 900, "llm.request.type": "chat"},
            (1000, 5, 900, "openllmetry"),
        ),
        ("chat", OTEL | {"model_request_parameters": "{}"}, (100, 5, 0, "pydantic_ai")),
        (
            "litellm_request",
            OTEL | {"litellm.call_id": "x", "llm.request.type": "acompletion"},
            (100, 5, None, "litellm"),
        ),
        (
            "x",
            {"openinference.span.kind": "LLM", "llm.token_count.prompt": "100"},
            (100, None, 0, "openinference"),
        ),
        (
            "ai.streamText.doStream",
            {"ai.usage.inputTokens": 100, "ai.usage.outputTokens": 5},
            (100, 5, None, "vercel_ai"),
        ),
        (
            "claude_code.llm_request",
            {"input_tokens": 70, "output_tokens": 5, "cache_read_tokens": 30},
            (100, 5, 30, "claude_code"),
        ),
        ("ai.streamText", {"ai.usage.inputTokens": 100}, None),
        ("run", OTEL | {"gen_ai.operation.name": "invoke_agent"}, None),
        ("embed", {"gen_ai.usage.input_tokens": 100}, None),
    ],
)
def test_each_dialect(filled, name, attributes, expected):
    filled.send(span(1, attributes, name=name))
    assert filled.rows(COUNTS) == ([expected] if expected else [])


def test_as_a_span(filled):
    filled.send(
        span(
            1,
            chat(
                130_213,
                gen_ai__usage__cache_read__input_tokens=128_955,
                gen_ai__usage__cache_write__input_tokens=1253,
            ),
        )
    )
    assert filled.one("SELECT input_tokens, round(100 * cache_read_tokens / input_tokens, 2) FROM calls") == (
        130_213,
        99.03,
    )


def test_a_cancelled_call_is_unknown_and_lowers_the_coverage(filled, app):
    context = app.budgeter(policy(2000)).allocate(candidates(("u", "conversation", 1000)))
    for usage in (Usage(input_tokens=1020), Usage()):
        with context.call(provider="p", model="m") as call:
            call.record(usage)
    filled.take(app)
    assert filled.one("SELECT avg(token_error), count(token_error) / count(*) FROM calls") == (20, 0.5)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_parents_total_is_no_call_in_any_order_or_when_sent_twice(filled, order):
    leaves = [span(number, chat(tokens), parent=2) for number, tokens in ((3, 314), (4, 1183), (5, 1455))]
    batches = [[span(1, chat(2952))], [span(2, parent=1, name="step")], leaves]
    for index in order:
        filled.send(*batches[index])
    assert filled.send(*itertools.chain(*batches)).duplicates == 5
    assert filled.one("SELECT count(*), sum(input_tokens) FROM calls") == (3, 2952)


@pytest.mark.parametrize(("output", "cut", "use"), [(200, True, 1.0), (50, False, 0.25)])
def test_reasoning_counts_against_the_output_reserve(filled, app, output, cut, use):
    with app.budgeter(policy(reserves={"output": 200})).allocate([]).call(provider="p", model="m") as call:
        call.record(
            Usage(input_tokens=9, output_tokens=output, reasoning_tokens=output - 1, output_truncated=cut)
        )
    filled.take(app)
    assert filled.one("SELECT output_use, output_truncated, protocol_use, safety_use FROM calls") == (
        use,
        cut,
        None,
        None,
    )


def test_a_response_id_marks_a_repeat_only_within_one_moment_of_one_trace(filled):
    same = chat(10, gen_ai__response__id="chatcmpl-417")
    filled.send(span(1, same), span(2, same, trace=2), span(3, same, at=5), span(4, same, at=5.1))
    assert filled.one("SELECT count(*) FROM calls") == 3


def test_nested_instrumentors_fill_each_others_gaps(filled):
    bare = {"gen_ai.operation.name": "chat"}
    outer = chat(100, gen_ai__usage__cache_read__input_tokens=60)
    filled.send(
        span(1, outer),
        span(2, chat(100), parent=1),
        span(3, chat(7), trace=2),
        span(4, bare, parent=3, trace=2),
    )
    assert sorted(filled.rows("SELECT input_tokens, cache_read_tokens FROM calls")) == [(7, None), (100, 60)]


def test_a_retry_inside_one_call_keeps_its_allocation(filled):
    own = {"lanescope.allocation_id": "a1", "lanescope.selected_tokens": 90, "lanescope.protocol_reserve": 0}
    failed = span(2, {"gen_ai.operation.name": "chat"}, parent=1, status={"code": 2})
    filled.send(span(1, own, name="lanescope.call"), failed, span(3, chat(100), parent=1, at=2))
    assert filled.rows("SELECT allocation_id, token_error, error FROM calls ORDER BY 2") == [
        ("a1", 10, None),
        ("a1", None, "error"),
    ]


def test_real_instrumentors_beneath_a_call_are_joined_to_its_allocation(
    filled, app, base_url, tokenizer, monkeypatch
):
    from anthropic import Anthropic

    monkeypatch.setattr(trace, "_TRACER_PROVIDER", app.provider)  # The anthropic SDK traces itself, globally.
    OpenAIInstrumentor().instrument(tracer_provider=app.provider)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    context = app.budgeter(policy(reserves={"output": 2, "protocol": 4}), counter=tokenizer).fit(messages)
    try:
        with context.call(provider="llama.cpp", model="m"):
            OpenAI(base_url=f"{base_url}/v1", api_key="k").chat.completions.create(
                model="m", **context.openai_chat()
            )
        with context.call(provider="llama.cpp", model="m"):
            Anthropic(base_url=base_url, api_key="k").messages.create(
                model="m", **context.anthropic_messages()
            )
    finally:
        OpenAIInstrumentor().uninstrument()
    filled.take(app)
    joined = "SELECT input_tokens, a.manifest_sha256 FROM calls LEFT JOIN allocations a USING (allocation_id)"
    assert filled.rows(joined) == [(context.preflight.tokens, context.manifest.manifest_sha256)] * 2


def test_an_unknown_price_is_unknown_until_it_is_overridden(filled):
    cached = {"gen_ai__usage__cache_read__input_tokens": 500_000}
    filled.send(
        span(1, chat(10**6, gen_ai__request__model="gpt-4o", **cached)),
        span(2, chat(10**6, gen_ai__request__model="o'wn", **cached)),
    )
    query = "SELECT round(cost_usd, 3), cache_savings_usd FROM calls ORDER BY model"
    assert filled.rows(query) == [(1.875, 0.625), (None, None)]
    (filled.path / "models.toml").write_text('[prices."o\'wn"]\ninput = 2\noutput = 0\ncache_read = 0.5\n')
    assert filled.rows(query)[1] == (1.25, 0.75)


def test_a_stated_sampling_weight_is_kept(filled):
    filled.send(
        span(1, chat(1), traceState="ot=th:c"),
        span(2, chat(1), traceState="ot=th:ffffffffffffff"),
        span(3, chat(1)),
    )
    assert filled.rows("SELECT weight FROM calls ORDER BY call_id") == [(4.0,), (2.0**52,), (None,)]


def test_content_never_reaches_the_disk(filled):
    keys = "gen_ai.input.messages gen_ai.output.messages gen_ai.system_instructions gen_ai.prompt.0.content input.value"
    keys += " output.value llm.input_messages.0.message.content ai.prompt ai.response.text error.message error.type"
    content = dict.fromkeys([*keys.split(), "lanescope.detail", "lanescope.drops"], "the MARKER")
    content["llm.invocation_parameters"] = json.dumps({"max_tokens": 9, "user": "MARKER"})
    leaks = {"status": {"code": 2, "message": "MARKER"}, "events": [span(9, {"exception.message": "MARKER"})]}
    spans = [
        span(n + 1, chat(5, app__plan="gold") | content, name=name, **leaks)
        for n, name in enumerate(["chat", "lanescope.allocate"])
    ]
    filled.read(json.dumps(request(*spans)), keep=["app.*"])
    assert filled.one("SELECT min(attributes), (SELECT output_cap FROM calls) FROM spans") == (
        '{"app.plan":"gold"}',
        9,
    )
    for path in filter(lambda path: path.is_file(), filled.path.rglob("*")):
        assert "MARKER" not in str(
            pq.read_table(path).to_pylist() if path.suffix == ".parquet" else path.read_bytes()
        )


@pytest.mark.parametrize(("limit", "decisions"), [(None, 500), (256, 0)])
def test_totals_outlive_an_attribute_limit(filled, limit, decisions):
    app = App(span_limits=SpanLimits(max_attribute_length=limit))
    app.budgeter(policy()).allocate(candidates(*[(f"c{i}", "evidence", 10) for i in range(500)]))
    filled.take(app)
    assert filled.one("SELECT (SELECT count(*) FROM decisions), replayable FROM allocations") == (
        decisions,
        bool(decisions),
    )
    assert filled.one("SELECT lane, reason, candidates, tokens FROM drop_totals") == (
        "evidence",
        "total_budget",
        400,
        4000,
    )
    assert filled.one("SELECT offered_tokens, selected_tokens FROM lane_usage WHERE lane = 'evidence'") == (
        5000,
        1000,
    )


def test_the_views_give_the_worked_example(filled, app):
    app.budgeter(triage_policy()).allocate(triage())
    filled.take(app)
    drops = filled.rows("SELECT candidate_id, lane, tokens, reason, shortfall FROM drops ORDER BY 1")
    assert drops == [
        ("old-turn", "conversation", 160, "total_budget", 50),
        ("screenshot", "evidence", 220, "lane_budget", 80),
    ]
    assert filled.rows("SELECT lane FROM lane_usage WHERE starved ORDER BY 1") == [
        ("conversation",),
        ("evidence",),
    ]
    assert filled.one("SELECT content_sha256, required FROM decisions WHERE turn = 0") == (
        triage()[0].content_sha256,
        True,
    )


def test_a_repair_supersedes_the_first_allocation(filled, app):
    tools = [{"name": name, "input_schema": {}} for name in "ab"]
    context = app.budgeter(policy(max_tools=1), counter=Words()).fit("hi", tools=tools)
    with context.call(provider="p", model="m"):
        context.openai_chat()
    filled.take(app)
    query = "SELECT superseded, dropped_candidates, c.model FROM allocations a LEFT JOIN calls c USING (allocation_id) ORDER BY 1"
    assert filled.rows(query) == [(False, 1, "m"), (True, 0, None)]


def test_of_two_spans_for_one_response_the_one_with_usage_is_kept(filled):
    bare = {"gen_ai.operation.name": "chat", "gen_ai.response.id": "r"}
    filled.send(span(1, bare), span(2, chat(9) | bare, at=0.1))
    assert filled.one("SELECT input_tokens FROM calls") == 9


@pytest.mark.parametrize("query", ["", "-- Only a comment"])
def test_an_empty_query_is_an_error(filled, query):
    with pytest.raises(LanescopeError, match="the query is empty"):
        filled.reader.rows(query)
