"""The deriver goes on from its last chunk. That saves time, and must change no result."""

import io
import json
import random
from datetime import timedelta
from unittest.mock import patch

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from lanescope import Usage
from lanescope.prompts.window import Window
from lanescope_collector.derived import cache_misses, chunks, deriver, prompts, recent
from lanescope_collector.ingest import protobuf
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.store.store import Store
from tests.builders import candidates, policy, starter
from tests.logs.writers import START, ClaudeCode
from tests.traces import T0, chat, span
from tests.wire import filler

TABLES = ("_items", "_calls", "_cache_calls")


def derived_rows(filled):
    return [filled.rows(f"SELECT * FROM {table} ORDER BY ALL") for table in TABLES]


def assert_as_rebuilt(filled):
    found = derived_rows(filled)
    deriver.Deriver(filled.store).catch_up(rebuild=True)
    assert found == derived_rows(filled)
    filled.check_sums()


def requests_of_several_conversations(app, rng):
    """The spans of each request, a second apart. Some are fitted and cut, some allocated, and some have no name."""
    fitting = app.budgeter(
        starter("claude-sonnet-4-5", lanes={"conversation": {"max_tokens": 2500, "eviction_step": 500}})
    )
    allocating = app.budgeter(policy(5000))
    histories = {"short": [], "cut": [], None: []}
    requests = []
    for second in range(36):
        name = rng.choice([*histories, "allocated"])
        if name == "allocated":
            offered = candidates(("s", "instructions", 1500), (f"e{rng.randrange(3)}", "evidence", 300))
            context = allocating.allocate(offered, conversation=name)
        else:
            size = 900 if name == "cut" else 50
            histories[name].append({"role": "user", "content": filler(size, second)})
            context = fitting.fit(system=filler(1500), messages=histories[name], conversation=name)
            context.anthropic_messages()
            histories[name].append({"role": "assistant", "content": f"Answer {second}"})
        with context.call(provider="anthropic", model="claude-sonnet-4-5") as call:
            tokens = context.manifest.selected_tokens + 20
            read = rng.choice([0, 1000])
            call.record(
                Usage(input_tokens=tokens, output_tokens=5, cache_read_tokens=read, cache_write_tokens=300)
            )
        spans = list(protobuf.read_request(encode_spans(app.spans()).SerializeToString()))
        app.exporter.clear()
        for each in spans:
            each.start_ns = T0 + second * 10**9
            each.end_ns = each.start_ns + 10**8
        requests.append(spans)
    return requests


@pytest.mark.parametrize(("seed", "limit"), [(1, 1000), (2, 12)])
def test_calls_that_come_late_give_the_tables_of_a_rebuild(app, filled, monkeypatch, seed, limit):
    monkeypatch.setattr(recent, "MAX_CALLS", limit)
    monkeypatch.setattr(recent, "MAX_THREAD_ITEMS", 8 * limit)
    monkeypatch.setattr(recent, "MAX_NODES", limit)
    monkeypatch.setattr(prompts, "STREAMED_CALLS", limit // 4)
    monkeypatch.setattr(recent, "MAX_SELECTIONS", limit // 4)
    rng = random.Random(seed)
    requests = requests_of_several_conversations(app, rng)
    arrivals = sorted(range(len(requests)), key=lambda index: index + rng.choice([0, 0, 2, 5, 9]))
    for start in range(0, len(arrivals), 3):
        filled.add([each for index in arrivals[start : start + 3] for each in requests[index]])
    assert filled.one("SELECT count(item_count), count(given_extra_tokens) > 0 FROM _calls") == (36, True)
    assert_as_rebuilt(filled)


def test_a_thread_is_its_own_baseline_however_many_calls_came_between(filled, monkeypatch):
    monkeypatch.setattr(recent, "MAX_CALLS", 4)
    monkeypatch.setattr(chunks, "MEMORY_CALLS", 2)
    monkeypatch.setattr(cache_misses, "MEMORY_CALLS", 2)
    log = ClaudeCode("resumed").steps(3)
    filled.read(log.text())
    filled.read(ClaudeCode("between", start=100).steps(8).text())
    log.clock = iter(range(200, 10**9))
    filled.read(log.steps(1, first=3).text())
    last = "SELECT cause, baseline_id IS NOT NULL FROM _cache_calls ORDER BY start_ns DESC LIMIT 1"
    assert filled.one(last) == (None, True)
    assert_as_rebuilt(filled)


def test_a_new_or_late_call_is_all_that_is_walked(filled):
    spans = []
    with patch.object(Importer, "_queue_row", lambda self, found, place: spans.append(found)):
        filled.read(ClaudeCode().steps(40).text())
    filled.add(spans[:37])
    with patch.object(Window, "send", autospec=True, side_effect=Window.send) as send:
        filled.add([spans[37]])
        assert send.call_count == 1
        filled.add([spans[39]])
        filled.add([spans[38]])
        assert send.call_count == 4
    assert_as_rebuilt(filled)


def test_a_late_call_does_not_restart_the_threads_whose_calls_came_before_it(filled, monkeypatch):
    filled.read(ClaudeCode("busy").steps(20).text())
    monkeypatch.setattr(deriver, "CHUNK_CALLS", 4)
    with patch.object(Window, "send", autospec=True, side_effect=Window.send) as send:
        filled.read(ClaudeCode("late", start=10).steps(2).text())
    assert (
        send.call_count == filled.one("SELECT count(item_count) FROM _calls WHERE conversation = 'late'") > 0
    )
    assert_as_rebuilt(filled)


def test_a_rebuild_walks_each_call_once_and_never_shows_part_of_a_thread(filled, monkeypatch):
    filled.read(ClaudeCode().steps(12).text())
    expected = derived_rows(filled)
    monkeypatch.setattr(deriver, "CHUNK_CALLS", 4)
    rebuilding = deriver.Deriver(filled.store)
    rebuilding._plan(rebuild=True)
    with patch.object(Window, "send", autospec=True, side_effect=Window.send) as send:
        while rebuilding.is_midway:
            rebuilding.catch_up(seconds=0)
            assert derived_rows(filled) == expected
    assert send.call_count == filled.one("SELECT count(item_count) FROM _calls") > 10


def test_what_another_process_derived_or_pruned_is_not_overlooked(filled):
    log = ClaudeCode().steps(3)
    filled.read(log.text())
    other = Store(filled.path, create=True)
    importer = Importer(other)
    importer.add_stream(io.BytesIO(log.steps(2, first=3).text().encode()), "log")
    importer.finish()
    deriver.Deriver(other).catch_up()
    filled.read(log.steps(1, first=5).text())
    filled.check_sums()
    assert other.prune(START + timedelta(seconds=3))
    filled.read(log.steps(1, first=6).text())
    assert_as_rebuilt(filled)


def test_calls_that_arrive_during_a_plan_are_derived_once(filled, monkeypatch):
    def store(log):
        importer = Importer(filled.store)
        importer.add_stream(io.BytesIO(log.text().encode()), "log")
        importer.finish()

    monkeypatch.setattr(deriver, "CHUNK_CALLS", 4)
    behind = deriver.Deriver(filled.store)
    log = ClaudeCode().steps(6)
    store(log)
    derive = deriver.derive
    derived_calls = []

    def derive_while_more_arrive(*arguments):
        if not derived_calls:
            store(log.steps(6, first=6))
        derived = derive(*arguments)
        derived_calls.append(derived.calls.num_rows)
        return derived

    monkeypatch.setattr(deriver, "derive", derive_while_more_arrive)
    behind.catch_up()
    behind.catch_up()
    assert sum(derived_calls) == filled.one("SELECT count(*) FROM _calls") == 12


def test_one_content_under_two_counts_has_each_calls_own_size_in_any_order(app, make_filled):
    budgeter = app.budgeter(policy(5000))
    for name, tokens in (("first", 100), ("second", 120)):
        offered = candidates(("s", "instructions", tokens, {"content": "same"}), (name, "evidence", 100))
        with budgeter.allocate(offered, conversation=name).call(provider="openai", model="gpt-5") as call:
            call.record(Usage(input_tokens=tokens + 100, output_tokens=5))
    whole = make_filled()
    spans = whole.take(app, [0, 10])
    pieces = make_filled()
    pieces.add(spans[2:])
    pieces.add(spans[:2])
    query = "SELECT conversation, tokens FROM _items WHERE kind = 'system' ORDER BY 1"
    assert pieces.rows(query) == whole.rows(query) == [("first", 100), ("second", 120)]


def test_calls_whose_prompts_share_nothing_are_not_all_kept(filled, monkeypatch):
    monkeypatch.setattr(recent, "MAX_NODES", 50)
    spans = []
    for number in range(20):
        texts = [f"It is {number} o'clock.", *(f"Line {line}" for line in range(20))]
        messages = [{"role": "user", "parts": [{"type": "text", "content": text}]} for text in texts]
        attributes = chat(500, gen_ai__input__messages=json.dumps(messages), gen_ai__conversation__id="c")
        spans.append(span(number + 1, attributes, trace=number + 1, at=10 * number))
    filled.send(*spans[:15])
    assert len(filled._deriver._recent.calls) == 3
    filled.send(*spans[15:])
    assert_as_rebuilt(filled)


def test_new_calls_are_derived_before_a_rebuild_starts_so_that_it_can_be_interrupted(filled):
    log = ClaudeCode().steps(3)
    filled.read(log.text())
    importer = Importer(filled.store)
    importer.add_stream(io.BytesIO(log.steps(2, first=3).text().encode()), "log")
    importer.finish()
    plan = deriver.Deriver._plan

    def interrupt_rebuild(self, rebuild):
        if rebuild:
            raise KeyboardInterrupt
        plan(self, rebuild)

    with patch.object(deriver.Deriver, "_plan", interrupt_rebuild), pytest.raises(KeyboardInterrupt):
        deriver.Deriver(filled.store).catch_up(rebuild=True)
    assert filled.store.tables["calls"].marker("spans") == filled.store.spans.snapshot()[0]
    assert_as_rebuilt(filled)
