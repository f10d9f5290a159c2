"""Why a cache missed and what `doctor` says of it, for agents whose counts we can only estimate."""

import json
import random

import pytest

from lanescope_collector import analysis
from lanescope_collector.analysis.findings.kinds import SEVERITIES
from tests.builders import policy
from tests.claude import MARK, Claude, asking, history, step
from tests.traces import chat, span

HOUR = MARK | {"ttl": "1h"}
CAUSES = "SELECT cause, count(*) FROM cache_misses WHERE cause <> 'cold' GROUP BY 1"


def run(filled, requests, pause=10):
    claude = Claude()
    for number, request in enumerate(requests):
        claude.send(request, pause * number)
    filled.send(*claude.spans)
    return dict(filled.rows(CAUSES))


def findings(filled):
    return {
        each.kind: each
        for each in analysis.doctor(filled.reader)
        if each.kind not in ("heavy_tool", "stale_results")
    }


def fitted(filled, app, histories, **options):
    claude = Claude()
    budgeter = app.budgeter(policy(150_000, allow_estimated_required=True))
    for number, messages in enumerate(histories):
        context = budgeter.fit(messages, conversation="c", **options)
        with context.call(provider="anthropic", model=claude.model) as call:
            call.record(claude.answer(context.anthropic_messages(), 10 * number))
    filled.take(app, range(0, 10**4, 10))
    return dict(filled.rows(CAUSES))


def test_a_perfect_cache_has_no_miss_though_its_breakpoint_moves(filled):
    assert run(filled, [asking(history(steps)) for steps in range(40)]) == {}
    assert filled.one("SELECT max(abs(expected_read_tokens - cache_read_tokens)) FROM cache_reuse") < 10
    assert findings(filled) == {}


def test_a_perfect_cache_has_no_miss_under_the_default_counter(filled, app):
    assert fitted(filled, app, [history(steps) for steps in range(40)], system="Be brief. " * 600) == {}


def test_a_window_that_the_application_slides_loses_all_that_is_uncached(filled):
    assert run(filled, [asking(history(n, max(0, n - 10))) for n in range(40)]) == {"item_changed": 29}
    lost, repeated = filled.one(
        "SELECT sum(lost_tokens), sum(input_tokens - cache_read_tokens) * 0.9 FROM cache_misses WHERE cause <> 'cold'"
    )
    assert lost == pytest.approx(repeated, rel=0.03)
    (found,) = findings(filled).values()
    assert found.kind == "prefix_break"
    assert found.cost_usd == pytest.approx(lost * (3.75 - 0.3) / 1e6)


def test_frozen_breakpoints_are_named_and_fit_moves_its_own(make_filled, app):
    def frozen(steps):
        messages = history(steps)
        for message in messages[2:9:2]:
            message["content"][-1]["cache_control"] = MARK
        return messages

    filled = make_filled()
    assert set(run(filled, [asking(frozen(n), marker=None) for n in range(4, 44)])) == {"breakpoint_behind"}
    assert list(findings(filled)) == ["breakpoint_behind"]
    assert fitted(make_filled(), app, [frozen(n) for n in range(4, 44)]) == {}


def test_a_step_beyond_the_look_back_is_named_and_fit_reaches_past_it(make_filled, app):
    histories = [history(5), history(5) + step(5, 200, calls=12)]
    assert run(make_filled(), map(asking, histories)) == {"breakpoint_behind": 1}
    assert fitted(make_filled(), app, histories) == {}


def test_calls_spread_over_four_caches(filled):
    servers = [Claude() for _ in range(4)]
    rng = random.Random(0)
    for number in range(100):
        rng.choice(servers).send(asking(history(number, size=2000)), 10 * number)
    filled.send(*(each for server in servers for each in server.spans))
    assert list(findings(filled)) == ["cache_unstable"]


def test_bursts_of_identical_calls(filled):
    claude = Claude()
    for number in range(40):
        claude.send(
            asking(history(0), f"Case {number // 4}. " * 3000), 60 * (number // 4) + number % 4 / 10, 5
        )
    filled.send(*claude.spans)
    assert dict(filled.rows(CAUSES))["write_pending"] == 30
    assert "cache_write_race" in findings(filled)


def test_a_pause_within_an_hours_lifetime_is_not_blamed_for_a_change(filled):
    requests = [asking(history(5, task=task), marker=HOUR) for task in ("First.", "Second.")]
    assert run(filled, requests, pause=600) == {"item_changed": 1}
    assert filled.one("SELECT item_kind FROM cache_misses WHERE cause <> 'cold'") == "user"


@pytest.mark.parametrize(("marker", "other", "pause"), [(MARK, HOUR, 600), (HOUR, MARK, 10)])
def test_the_saving_of_the_other_lifetime_is_what_it_then_saves(make_filled, marker, other, pause):
    before = make_filled()
    after = make_filled()
    for filled, each in ((before, marker), (after, other)):
        run(filled, [asking(history(n, size=9000), marker=each) for n in range(20)], pause)
    bills = [filled.one("SELECT sum(cost_usd) FROM calls") for filled in (before, after)]
    assert findings(before)["cache_lifetime"].cost_usd == pytest.approx(bills[0] - bills[1], rel=0.02)
    assert findings(after) == {}


def test_a_compaction_and_a_change_of_model_are_named(filled):
    claude = Claude()
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far, so good."}]}
    claude.send(asking(history(5)), 0, **{"session.id": "s"})
    claude.model = "claude-opus-4-5"
    claude.kept = {}
    claude.send(asking(history(6)), 10, **{"session.id": "s"})
    claude.send(asking([*history(1), summary, *history(6, 4)]), 20, **{"session.id": "s"})
    filled.send(*claude.spans)
    assert dict(filled.rows(CAUSES)) == {"model_changed": 1, "compacted": 1}


def test_findings_that_need_only_usage_work_without_items(filled):
    route = {"gen_ai.request.model": "claude-haiku-4-5", "gen_ai.usage.cache_read.input_tokens": 0}
    filled.send(*(span(n, chat(5000 * n - 1000) | route, at=5 * n) for n in range(1, 41)))
    found = findings(filled)
    assert list(found) == ["cache_unused", "window_nearly_full"]
    assert "cache_control" in found["cache_unused"].remedy
    assert found["cache_unused"].cost_usd > 3
    assert "left 1,000" in found["window_nearly_full"].message


def test_heavy_and_unused_tools_are_ranked_by_dollars(filled):
    tools = [{"name": name, "description": "Does a thing. " * 500} for name in ("read", "deploy", "mail")]
    run(filled, [asking(history(steps), tools=tools) for steps in range(30)])
    heavy, unused = (each for each in analysis.doctor(filled.reader) if each.kind != "stale_results")
    assert heavy.kind == "heavy_tool"
    assert heavy.subject == "read"
    assert unused.kind == "unused_tools"
    assert sorted(unused.evidence["tools"]) == ["deploy", "mail"]
    paid = "SELECT sum(cost_usd) FROM items WHERE kind = '{}' AND tool IN ({})"
    assert heavy.cost_usd == pytest.approx(filled.one(paid.format("tool_result", "'read'")), abs=1e-6)
    assert unused.cost_usd == pytest.approx(
        filled.one(paid.format("tool_schema", "'deploy', 'mail'")), abs=1e-6
    )


@pytest.mark.parametrize(
    ("attributes", "fields", "says"),
    [
        (chat(9, gen_ai__request__model="our-own"), {}, "No price is known for 1 call to our-own"),
        ({"gen_ai.operation.name": "chat"}, {}, "reported no usage"),
        ({"gen_ai.operation.name": "chat"}, {"droppedAttributesCount": 9}, "dropped attributes"),
        (chat(9, gen_ai__input__messages=json.dumps(history(2))[:500]), {}, "cut short"),
    ],
)
def test_a_gap_in_the_telemetry_is_a_finding(filled, attributes, fields, says):
    filled.send(span(1, attributes, **fields))
    assert says in findings(filled)["telemetry_gap"].message


def test_real_logs_findings_are_ranked_and_priced(real_logs):
    found = analysis.doctor(real_logs.reader)
    # An agent's own settings come before the fixes that need a policy.
    ranks = [(SEVERITIES.index(each.severity), bool(each.fix), -each.cost_usd) for each in found]
    assert ranks == sorted(ranks)
    assert all(each.cost_usd > 0.25 and each.examples for each in found)
