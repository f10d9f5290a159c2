import io
import json
from datetime import timedelta
from unittest.mock import patch

import pytest

from lanescope import LanescopeError, Usage
from lanescope_collector import analysis
from lanescope_collector.analysis import Scope
from lanescope_collector.derived import deriver
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.ingest.spans import Span
from lanescope_collector.store.freshness import lag
from tests.builders import policy
from tests.logs.writers import START, ClaudeCode
from tests.traces import chat, request, span


def talk(number, *texts, tokens=1000, system="Be brief.", **fields):
    roles = ["user", "assistant"] * len(texts)
    messages = [
        {"role": role, "parts": [{"type": "text", "content": text}]}
        for role, text in zip(roles, texts, strict=False)
    ]
    content = {"gen_ai.input.messages": json.dumps(messages), "gen_ai.system_instructions": system}
    return span(number, chat(tokens) | content, trace=number, at=2 * number, **fields)


def test_fit_sends_its_items(filled, app):
    budgeter = app.budgeter(policy(20_000, allow_estimated_required=True))
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    history = [{"role": "user", "content": "SECRET"}, {"role": "assistant", "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "c1", "content": "SECRET " * 500}]
    for messages, tokens in ((history[:1], 50), (history, 1000)):
        context = budgeter.fit(
            messages, system="Be brief.", tools=[{"name": "read", "input_schema": {}}], task="triage"
        )
        with context.call(provider="openai", model="gpt-4o") as made:
            context.openai_chat()
            made.record(Usage(input_tokens=tokens, output_tokens=1))
    assert "SECRET" not in str([dict(each.attributes) for each in app.spans()])
    filled.take(app)
    assert filled.kinds()[1] == ["tool_schema", "system", "user", "tool_call", "tool_result"]
    assert filled.one("SELECT calls, task FROM conversations") == (2, "triage")
    assert filled.one("SELECT sum(unseen_tokens) FROM calls") == 0
    filled.check_sums()


def test_calls_with_no_conversation_id_are_told_apart_by_their_items(filled):
    filled.send(talk(1, "Hi"), talk(2, "Hi"), talk(3, "Cats?"), talk(4, "Cats?", "Yes", "Dogs?"))
    filled.send(
        talk(5, "Cats?", "Yes", "Dogs?", "No", "Why?", system="It is noon."), talk(6, "Fish?", "Yes", "Dogs?")
    )
    numbers = "SELECT list(call_id[-1] ORDER BY start_ns) FROM calls GROUP BY conversation ORDER BY 1"
    assert filled.rows(numbers) == [(["1"],), (["2"],), (["3", "4", "5"],), (["6"],)]
    filled.check_sums()


@pytest.mark.parametrize(
    "attributes",
    [
        {
            "gen_ai.prompt.0.role": "assistant",
            "gen_ai.prompt.0.tool_calls.0.id": "c1",
            "gen_ai.prompt.0.tool_calls.0.name": "read",
            "gen_ai.prompt.0.tool_calls.0.arguments": "{}",
            "gen_ai.prompt.1.role": "tool",
            "gen_ai.prompt.1.tool_call_id": "c1",
            "gen_ai.prompt.1.content": "text",
            "llm.request.functions.0.name": "read",
        },
        {
            "openinference.span.kind": "LLM",
            "llm.input_messages.1.message.role": "assistant",
            "llm.input_messages.1.message.tool_calls.0.tool_call.id": "c1",
            "llm.input_messages.1.message.tool_calls.0.tool_call.function.name": "read",
            "llm.input_messages.10.message.role": "tool",
            "llm.input_messages.10.message.tool_call_id": "c1",
            "llm.input_messages.10.message.content": "text",
            "llm.tools.0.tool.json_schema": '{"name": "read"}',
        },
    ],
)
def test_messages_that_are_spread_over_many_attributes(filled, attributes):
    filled.send(
        span(1, chat(100) | attributes), span(2, chat(100) | attributes, at=9, droppedAttributesCount=3)
    )
    expected = [("tool_schema", "read"), ("tool_call", "read"), ("tool_result", "read")]
    assert [[(item.kind, item.tool) for item in items] for items in filled.prompts()] == [expected, []]
    assert filled.rows("SELECT gap FROM calls ORDER BY start_ns") == [(None,), ("attributes_dropped",)]


def test_messages_as_a_structure_are_read_and_cut_ones_are_a_gap(filled):
    pairs = [
        {"key": "role", "value": {"stringValue": "user"}},
        {"key": "content", "value": {"stringValue": "Hi"}},
    ]
    structured = span(1, chat(9))
    value = {"arrayValue": {"values": [{"kvlistValue": {"values": pairs}}]}}
    structured["attributes"].append({"key": "gen_ai.input.messages", "value": value})
    filled.send(structured, span(2, chat(9) | {"gen_ai.input.messages": '[{"role": "user", "pa'}, at=9))
    assert filled.rows("SELECT item_count, gap, unseen_tokens FROM calls ORDER BY start_ns") == [
        (1, None, 0),
        (None, "content_cut", 9),
    ]


def test_a_span_name_that_may_hold_content_is_not_stored(filled):
    names = {
        "Refund card 4111 1111 1111 1111.task": "(withheld)",
        "card-4111111111111111": "(withheld)",
        "/home/someone/notes.txt": "(withheld)",
        "invoke_agent Find the 4111 card": "invoke_agent",
        "GET /cards/4111": "GET",
        "chat claude-sonnet-4-5-20250929": "chat claude-sonnet-4-5-20250929",
        "execute_tool read_file": "execute_tool read_file",
        "RunnableSequence.workflow": "RunnableSequence.workflow",
    }
    model = {"gen_ai.request.model": "claude-sonnet-4-5-20250929"}
    filled.send(*[span(number + 1, model, name=name) for number, name in enumerate(names)])
    assert [name for (name,) in filled.rows("SELECT name FROM spans ORDER BY span_id")] == list(
        names.values()
    )
    assert "4111 " not in filled.stored_text()
    filled.read(json.dumps(request(span(99, name="Load the cart"))), keep=["span.name"])
    assert filled.one("SELECT count(*) FROM spans WHERE name = 'Load the cart'") == 1


def test_calls_under_different_digest_keys_are_never_compared(filled, monkeypatch):
    for number, key in enumerate(("one", "one", "two")):
        monkeypatch.setenv("LANESCOPE_DIGEST_KEY", key)
        sent = talk(number + 1, *["Hi"] * (2 * number + 1))
        sent["attributes"] += span(
            1, {"gen_ai.conversation.id": "c", "gen_ai.usage.cache_read.input_tokens": 0}
        )["attributes"]
        filled.send(sent)
    assert filled.rows("SELECT cause FROM cache_reuse ORDER BY start_ns") == [
        ("cold",),
        ("unexplained",),
        ("cold",),
    ]


def long_log(days=0):
    log = ClaudeCode()
    log.user("Task")
    log.steps(6)
    log.clock = iter(range(100 + days * 86_400, 10**9))
    return log.steps(6, first=6)


def test_the_order_of_arrival_and_the_size_of_chunks_change_nothing(make_filled, monkeypatch):
    whole = make_filled()
    pieces = make_filled()
    spans = []
    with monkeypatch.context() as noting:
        row = Importer._queue_row
        noting.setattr(
            Importer, "_queue_row", lambda self, found, place: spans.append(found) or row(self, found, place)
        )
        whole.read(long_log(days=3).text())
    assert all(isinstance(each, Span) for each in spans)
    assert len(spans) == 12
    monkeypatch.setattr(deriver, "CHUNK_CALLS", 5)
    for part in (spans[8:], spans[:3], spans[3:8]):
        pieces.add(part)
    for view in ("items", "calls", "cache_reuse"):
        query = f"SELECT COLUMNS(lambda c: c NOT LIKE '%usd') FROM {view} ORDER BY ALL"
        assert pieces.rows(query) == whole.rows(query), view
    pieces.check_sums()


def test_calls_that_cannot_be_derived_show_without_their_items(filled):
    filled.read(ClaudeCode("old").steps(2).text())
    importer = Importer(filled.store)
    importer.add_stream(io.BytesIO(long_log().text().encode()), "log")
    importer.finish()
    with patch.object(
        deriver.Deriver, "catch_up", side_effect=LanescopeError("store_unavailable", "read only")
    ):
        assert filled.one("SELECT count(*), count(item_count) FROM calls") == (14, 1)
        assert "not derived yet" in filled.reader.lag
        filled.check_sums()
    filled.add([])
    assert filled.one("SELECT count(item_count) FROM calls") == 13
    assert lag(filled.store) is None


def test_pruning_keeps_the_items_that_later_calls_still_hold(filled):
    finished = ClaudeCode("finished")
    finished.user("Another task")
    filled.read(finished.steps(4, size=50).text())
    filled.read(long_log(days=3).text())
    assert filled.store.prune(START + timedelta(days=2)) == 10
    filled.add([])
    assert [len(items) for items in filled.prompts()] == [13, 15, 17, 19, 21, 23]
    assert filled.one("SELECT min(time) FROM calls") >= START + timedelta(days=2)
    assert filled.one("SELECT count(*), (SELECT count(*) FROM conversations) FROM _nodes") == (23, 1)
    filled.check_sums()


def test_a_price_of_the_users_own_reaches_the_items(filled):
    filled.read(long_log().text())
    (filled.path / "models.toml").write_text('[prices."claude-sonnet-4-5"]\ninput = 1\noutput = 0\n')
    assert "Prices or rules have changed" in lag(filled.store)
    filled.add([])
    filled.check_sums()
    assert filled.one(
        "SELECT cost_usd / sent_tokens FROM items WHERE tool_call_id = 't0' LIMIT 1"
    ) == pytest.approx(1e-6)


def test_cost_by_kind_is_exact_for_a_range_that_cuts_a_conversation(filled):
    filled.read(long_log().text())
    scope = Scope(since=START + timedelta(seconds=7))
    totals = [
        sum(row["cost_usd"] for row in analysis.cost(filled.reader, scope, by=by)) for by in ("kind", "model")
    ]
    assert totals[0] == pytest.approx(totals[1])
    assert totals[0] < filled.one("SELECT sum(cost_usd) FROM calls") / 2


def test_the_demos_agent_fills_its_window_as_real_ones_do(demo):
    query = "SELECT kind, 100 * sum(sent_tokens) / sum(sum(sent_tokens)) OVER () AS share, bool_and(simulated) AS labelled"
    rows = demo.rows(
        f"{query} FROM items WHERE service = 'sim-coder' AND conversation NOT LIKE '%/%' GROUP BY 1"
    )
    shares = {row["kind"]: row["share"] for row in rows if row["labelled"]}
    real = {"tool_result": 41, "unseen": 39, "tool_call": 11, "thinking": 5}
    assert {kind: shares[kind] for kind in real} == pytest.approx(real, abs=3)
