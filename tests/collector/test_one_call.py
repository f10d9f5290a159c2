"""A real call is one row of `calls`, whoever saw it, in whatever order, and however often."""

import json
import random

import pytest

from lanescope_collector import analysis
from lanescope_collector.derived.deriver import Deriver
from tests.logs.writers import ClaudeCode
from tests.traces import T0, chat, request, span

COLUMNS = "call_id, service, conversation, task, dialect, input_tokens, cost_usd, item_count, unseen_tokens"


def wire_call(number, tokens, response, **fields):
    attributes = {
        "gen_ai.request.model": "claude-sonnet-4-5",
        "lanescope.response_id": response,
        "lanescope.input_tokens": tokens,
        "lanescope.output_tokens": 1,
    }
    return span(number, attributes, name="lanescope.call", **{"trace": number} | fields)


def sightings_of_a_log(make_filled, steps):
    """A log, and for some of its calls a proxy's span, an instrumentor's, or a gateway's two."""
    log = ClaudeCode("a-long-session").steps(steps).text()
    alone = make_filled()
    alone.read(log)
    calls = alone.rows("SELECT response_id, input_tokens, start_ns, duration_ns FROM calls ORDER BY start_ns")
    files = [log]
    for index, (response, tokens, start_ns, duration_ns) in enumerate(calls):
        number = 10 * (index + 1)
        timing = {"at": (start_ns - T0) / 1e9 + 0.0002, "lasts": duration_ns / 2e9}
        foreign = chat(tokens, gen_ai__response__id=response)
        gateway = chat(tokens, litellm__call_id=f"gateway-{index}")
        spans = [wire_call(number, tokens, response, **timing)] * (index % 2)
        spans += [span(number + 1, foreign, trace=number + 1, **timing)] * (index % 3 == 0)
        if index % 4 == 1:
            spans += [span(number + 2, gateway | foreign, trace=number + 2, **timing)]
            spans += [span(number + 3, gateway, trace=number + 2, **timing)]
        files += [json.dumps(request(each)) for each in spans]
    return files, calls


def test_any_order_and_repetition_of_the_sources_gives_the_same_calls(make_filled):
    files, calls = sightings_of_a_log(make_filled, 5)
    results = []
    for seed in range(3):
        rng = random.Random(seed)
        filled = make_filled()
        order = rng.sample(files, len(files)) + rng.sample(files, 2)
        order.insert([0, len(files) // 2, len(files)][seed], order.pop(order.index(files[0])))
        for data in order:
            filled.read(data)
        results.append(filled.rows(f"SELECT {COLUMNS} FROM calls ORDER BY start_ns"))
        filled.check_sums()
    Deriver(filled.store).catch_up(rebuild=True)
    assert results == [filled.rows(f"SELECT {COLUMNS} FROM calls ORDER BY start_ns")] * 3
    assert [row[5] for row in results[0]] == [call[1] for call in calls]
    assert all(row[7] for row in results[0][1:])


def test_a_log_whose_clock_is_minutes_early_still_joins_the_proxys_record(filled):
    filled.read(ClaudeCode("a-long-session").steps(1).text())
    response, tokens, start_ns = filled.one("SELECT response_id, input_tokens, start_ns FROM calls")
    filled.send(wire_call(1, tokens, response, at=(start_ns - T0) / 1e9 + 600))
    assert filled.rows("SELECT dialect FROM calls") == [("lanescope",)]


@pytest.mark.parametrize("response", ["1", "chatcmpl-the-same-every-time"])
def test_different_calls_never_merge_though_a_server_gives_them_one_id(filled, response):
    rng = random.Random(1)
    spans = []
    expected = []
    for number in range(1, 200):
        tokens = rng.choice([5, 6, 7])
        at = 100 * rng.randrange(20)
        if at % 3 == 1 and len(response) >= 16:
            tokens = (
                100 + number
            )  # With one long id, one time and one usage, two spans of others are one call.
        by_proxy = wire_call(number, tokens, response, at=at, trace=rng.choice([1, number]))
        by_instrumentor = span(
            1000 + number, chat(tokens, gen_ai__response__id=response), trace=1000 + number, at=at
        )
        # At some moments only the proxy looks on, at some only the instrumentor, and at the rest both.
        spans += [[by_proxy], [by_instrumentor], [by_proxy, by_instrumentor]][at % 3]
        expected.append(tokens)
    filled.send(*spans)
    assert [tokens for (tokens,) in filled.rows("SELECT input_tokens FROM calls ORDER BY 1")] == sorted(
        expected
    )


def test_a_gateways_two_spans_for_one_request_are_one_call(filled):
    first, second = (chat(9, litellm__call_id=name) for name in "ab")
    filled.send(
        span(1, first),
        span(2, first, at=2),
        span(3, second, at=4),
        span(4, chat(8, litellm__call_id="b"), at=6),
    )
    assert filled.rows("SELECT input_tokens FROM calls ORDER BY start_ns") == [(9,), (9,), (8,)]


@pytest.mark.parametrize("log_first", [False, True])
@pytest.mark.parametrize("seconds", [3700, 90_000])
def test_sightings_over_an_hour_apart_are_two_calls_in_any_order(make_filled, seconds, log_first):
    log = ClaudeCode("a-long-session").steps(1).text()
    alone = make_filled()
    alone.read(log)
    response, tokens, start_ns = alone.one("SELECT response_id, input_tokens, start_ns FROM calls")
    later = json.dumps(request(wire_call(1, tokens, response, at=(start_ns - T0) / 1e9 + seconds)))
    filled = make_filled()
    for data in (log, later) if log_first else (later, log):
        filled.read(data)
    assert filled.one("SELECT count(*) FROM calls") == 2
    Deriver(filled.store).catch_up(rebuild=True)
    assert filled.one("SELECT count(*) FROM calls") == 2


def test_answers_of_different_lengths_are_different_calls(filled):
    answers = [
        chat(9, gen_ai__response__id="a" * 20, gen_ai__usage__output_tokens=size) for size in (10, 900)
    ]
    filled.send(span(1, answers[0], trace=1), span(2, answers[1], trace=2))
    assert filled.one("SELECT sum(output_tokens) FROM calls") == 910


def test_any_sightings_id_explains_the_one_call(filled):
    filled.read(ClaudeCode("a-long-session").steps(1).text())
    logged, response, tokens, start_ns = filled.one(
        "SELECT call_id, response_id, input_tokens, start_ns FROM calls"
    )
    filled.send(wire_call(1, tokens, response, at=(start_ns - T0) / 1e9))
    for name in (logged, response):
        found = analysis.explain(filled.reader, name)
        assert [call["dialect"] for call in found.calls] == ["lanescope"]
        assert found.other_matches == []
