import json

import pytest

from lanescope import Usage
from lanescope.prompts.items import Item
from lanescope.prompts.prefixes import Prefixes
from lanescope.prompts.tree import extend
from lanescope_collector.derived import deriver
from tests.builders import candidates, policy, reference, triage, triage_policy
from tests.traces import chat, span

MISSES = "SELECT cause, candidate_id, lost_tokens FROM cache_misses ORDER BY start_ns"
PREFIX = ("system", "instructions", 1500, {"stable": True})


def call(app, offered, read=0, *, rules=None, conversation=None, **options):
    context = app.budgeter(rules or policy(20_000)).allocate(offered, conversation=conversation)
    with context.call(provider="p", model="m", **options) as made:
        made.record(
            Usage(input_tokens=context.manifest.selected_tokens, output_tokens=1, cache_read_tokens=read)
        )


def test_reordered_tools(filled, app):
    a, b = (("tool:" + name, "tools", 1000, {"stable": True}) for name in "AB")
    call(app, candidates(a, b))
    call(app, candidates(b, a))
    filled.take(app)
    assert filled.rows(MISSES) == [("cold", None, 0), ("reordered", "tool:B", 2000)]


def test_a_small_item_that_changes_loses_all_behind_it(filled, app):
    for time in "123":
        call(app, candidates(("clock", "instructions", 10, {"content": time}), ("rest", "evidence", 4500)))
    filled.take(app)
    assert filled.rows(MISSES) == [("cold", None, 0), *[("item_changed", "clock", 4500)] * 2]


def test_a_users_minimum_applies_to_past_calls(filled, app):
    for _ in range(2):
        call(app, candidates(PREFIX))
    filled.take(app)
    (filled.path / "models.toml").write_text('[[cache]]\nprovider = "p"\nmin_tokens = 2048\n')
    filled.add([])
    assert filled.rows("SELECT cause, shortfall FROM cache_misses ORDER BY start_ns") == [
        ("cold", None),
        ("below_minimum", 548),
    ]


def test_a_hit_renews_the_lifetime(filled, app):
    for read in (0, 1500, 1500, 0):
        call(app, candidates(PREFIX), read)
    filled.take(app, [0, 200, 450, 800])
    assert filled.rows("SELECT cause FROM cache_reuse ORDER BY start_ns") == [
        ("cold",),
        (None,),
        (None,),
        ("expired",),
    ]


def test_an_append_only_prompt_blames_no_candidate(filled, app):
    first = ("turn:0", "conversation", 7996)
    call(app, candidates(first), 6134)
    call(app, candidates(first, ("turn:1", "conversation", 990)), 0)
    filled.take(app)
    assert filled.rows(MISSES)[1] == ("unexplained", None, 7996)


def test_the_reusable_share_of_a_real_workload():
    prefixes = Prefixes()
    reusable = 0
    for line in reference("workloads/mooncake_conversation_30min.jsonl").read_text().splitlines():
        blocks, length = (json.loads(line)[key] for key in ("hash_ids", "input_length"))
        tip = extend(None, [Item("other", block, 512) for block in blocks])
        reusable += min(length, 512 * next(prefixes.users(tip), (0, None))[0])
        prefixes.add(tip, None)
    assert reusable == 25_555_226


def test_the_allocator_owns_up_to_a_miss(filled, app):
    call(app, triage(290), rules=triage_policy())
    call(app, triage(291), 120, rules=triage_policy())
    filled.take(app)
    assert filled.rows(MISSES)[1][:2] == ("dropped_by_allocator", "demo")


def test_a_changed_setting_and_the_conversations_own_baseline(filled, app):
    call(app, candidates(PREFIX, ("t", "conversation", 500, {"content": "a"})), conversation="a")
    call(app, candidates(PREFIX, ("t", "conversation", 500, {"content": "b"})), 1490, conversation="b")
    call(
        app,
        candidates(PREFIX, ("t", "conversation", 500, {"content": "a"})),
        conversation="a",
        settings={"tool_choice": "none"},
    )
    filled.take(app)
    assert filled.rows(MISSES) == [("cold", None, 0), ("settings_changed", None, 2000)]


@pytest.mark.parametrize("chunk", [3, 25_000])
def test_the_derived_table_is_the_same_in_any_order_of_arrival(make_filled, app, monkeypatch, chunk):
    for number in range(12):
        call(
            app,
            candidates(PREFIX, ("t", "conversation", 99, {"content": str(number % 4)})),
            conversation=str(number % 4),
        )
    whole = make_filled()
    pieces = make_filled()
    spans = whole.take(app, range(0, 1200, 100))
    monkeypatch.setattr(deriver, "CHUNK_CALLS", chunk)
    for part in (spans[15:], spans[:6], spans[6:15]):
        pieces.add(part)
    query = "SELECT * FROM cache_reuse ORDER BY start_ns"
    assert pieces.rows(query) == whole.rows(query)
    assert len(whole.rows(query)) == 12


def test_other_instrumentations_spans_fit_in_the_derivers_memory(filled, app):
    for number in range(12):
        call(app, candidates(PREFIX))
        filled.take(app)
        filled.send(span(1, chat(9), trace=number + 1), span(2, chat(9), parent=1, trace=number + 1))
    deriver.Deriver(filled.store).catch_up(rebuild=True)
    assert filled.one("SELECT (SELECT count(*) FROM cache_reuse), count(*) FROM calls") == (12, 24)
