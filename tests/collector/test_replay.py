"""Replay, tuning and gates on agents' traffic. A prediction is checked against running the policy for real."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from lanescope import Budgeter, LanescopeError, Policy
from lanescope.prompts.digests import Digester
from lanescope.prompts.requests import read_request
from lanescope.prompts.tree import extend, upwards
from lanescope_cli.main import main
from lanescope_collector import analysis
from lanescope_collector.analysis import Scope
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.editor import Editor
from lanescope_collector.analysis.whatif.observed_policy import observed_policy, unchanged_policy
from lanescope_collector.analysis.whatif.policy_text import from_toml, to_toml
from lanescope_collector.analysis.whatif.recorded_prompt import Change
from tests.builders import ROOT, clearing, policy, triage, triage_policy
from tests.claude import Claude, asking, history, step

SYSTEM = "Follow the rules. " * 400
BILL = "SELECT sum(input_cost_usd) FROM calls"


def observe(filled, histories, pause=10):
    claude = Claude()
    for number, messages in enumerate(histories):
        claude.send(asking(messages), pause * number, **{"session.id": "c"})
    filled.send(*claude.spans)
    return filled


def enforce(filled, app, rules, histories, pause=10, shadow=False, **settings):
    claude = Claude()
    budgeter = app.budgeter(rules, shadow=shadow)
    calls = []
    for number, messages in enumerate(histories):
        context = budgeter.fit(messages, system=SYSTEM, conversation="c")
        with context.call(provider="anthropic", model=claude.model) as call:
            call.record(claude.answer(context.anthropic_messages(**settings), pause * number))
        calls.append(call)
    filled.take(app, range(0, 10**6, pause))
    return calls


def command(filled, *arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--store", str(filled.path)])


@pytest.mark.parametrize(
    ("changes", "pause"),
    [
        ({}, 10),
        ({"clear": {"keep_steps": 3}}, 10),
        ({"cache_lifetime": "1h"}, 400),
        (
            {
                "clear": {"when": "full"},
                "lanes": {"conversation": {"max_tokens": 30_000, "eviction_step": 8000}},
            },
            10,
        ),
        (
            {
                "clear": {"min_tokens": 10**6},
                "lanes": {"conversation": {"max_tokens": 30_000, "eviction_step": 8000}},
            },
            10,
        ),
    ],
)
def test_the_predicted_bill_is_what_the_policy_then_costs(make_filled, app, changes, pause):
    histories = [history(steps, size=8000) for steps in range(50)]
    rules = clearing(**changes)
    real = make_filled()
    fitted = make_filled()
    enforce(real, app, rules, histories, pause)
    enforce(fitted, app, clearing(without=["clear"]), histories, pause)
    for recorded in (observe(make_filled(), histories, pause), fitted):
        result = analysis.replay(recorded.reader, rules)
        assert result.before["input_cost_usd"] == pytest.approx(recorded.one(BILL), rel=0.005)
        assert result.after["input_cost_usd"] == pytest.approx(real.one(BILL), rel=0.12)
        assert result.timeline[-1]["usd_after"] == pytest.approx(result.after["input_cost_usd"])


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([20, 300, 1500, 4000, 9000, 30_000]), min_size=5, max_size=40), st.integers(0, 6)
)
def test_replay_clears_what_the_allocator_clears(sizes, keep_steps):
    rules = clearing(clear={"keep_steps": keep_steps, "read_price": 0.1, "write_price": 1.25})
    budgeter = Budgeter(rules)
    editor = Editor(frozenset())
    messages = history(0)
    depth = 0
    for number, size in enumerate(sizes):
        messages += [
            step(number, size)[0] | {"content": step(number)[0]["content"][1:]},
            step(number, size)[1],
        ]
        context = budgeter.fit(messages)  # Each message is one item, so both are given the same sizes.
        tip = extend(None, read_request({"messages": messages}, Digester()).items)
        counts = [each.token_count.tokens for each in context.candidates]
        editor.send(Change(depth, list(upwards(tip))[::-1][depth:], counts[depth:], 0), rules)
        depth = tip.depth
        assert editor.last.edits == sum(each.cleared for each in context.manifest.decisions)


def test_a_miss_that_cannot_be_explained_happens_under_the_new_policy_too(filled):
    claude = Claude()
    for number in range(40):
        claude.kept = {}
        claude.send(asking(history(number)), 10 * number)
    filled.send(*claude.spans)
    result = analysis.replay(filled.reader, clearing())
    assert result.after["token_hit_rate"] == 0
    assert result.before["input_cost_usd"] == pytest.approx(filled.one(BILL), rel=0.005)


def test_going_back_to_a_cleared_file_is_a_revisit_and_is_priced(make_filled, app):
    again = json.loads(json.dumps(step(99, 8000)).replace("/src/call_99_0", "/src/call_0_0"))
    histories = [history(steps, size=8000) for steps in range(30)] + [history(29, size=8000) + again]
    fitted = make_filled()
    enforce(fitted, app, clearing(without=["clear"]), histories)
    for recorded in (observe(make_filled(), histories), fitted):
        result = analysis.replay(recorded.reader, clearing(clear={"keep_steps": 2}))
        assert result.before["revisits"] == 0
        assert result.after["revisits"] == 1
        assert 0.008 < result.saving_usd - result.saving_with_rereads_usd < 0.02
        assert (
            analysis.replay(recorded.reader, clearing(clear={"except_tools": ["read"]})).after["revisits"]
            == 0
        )


def test_a_conversation_that_ends_just_after_a_clearing_gets_dearer(filled):
    observe(filled, [history(steps, size=8000) for steps in range(16)])
    rules = clearing(clear={"read_price": 50.0, "write_price": 50.0})  # Clears on every call.
    result = analysis.replay(filled.reader, rules, conversation="c")
    assert result.saving_usd < 0
    assert [row["conversation"] for row in result.dearer] == ["c"]
    assert len(result.timeline) == 16
    assert result.after["selected_tokens"] < result.before["selected_tokens"]


def test_a_range_counts_its_own_calls_with_the_cache_that_earlier_ones_left(filled):
    observe(filled, [history(steps) for steps in range(20)])
    since = filled.rows("SELECT time FROM calls ORDER BY time")[15][0]
    result = analysis.replay(filled.reader, clearing(without=["clear"]), Scope(since=since))
    assert result.replayed == 5
    assert result.after["token_hit_rate"] > 0.9
    assert result.changed == 0


def documented_gate():
    line = next(
        each for each in (ROOT / "docs/investigate.md").read_text().split("```") if "--fail-if" in each
    )
    return [part for rule in line.split("--fail-if '")[1:] for part in ("--fail-if", rule.partition("'")[0])]


@pytest.mark.parametrize("fitted", [False, True])
def test_the_documented_gate_fails_bad_policies_and_passes_doctors_own(filled, app, tmp_path, fitted):
    histories = [history(steps, size=8000) for steps in range(60)]
    enforce(filled, app, clearing(without=["clear"]), histories) if fitted else observe(filled, histories)
    (stale,) = [each for each in analysis.doctor(filled.reader) if each.kind == "stale_results"]

    def status(changes, *more):
        (tmp_path / "p.toml").write_text(to_toml(clearing(without=["clear"]).override(changes)))
        return command(filled, "replay", tmp_path / "p.toml", *documented_gate(), *more).exit_code

    assert status({"reserves": {"output": 20}}) == 3
    assert status({"context_window": 5 * clearing().context_window}) == 3
    assert status({"lanes": {"instructions": {"max_tokens": 10}}}) == 3
    assert status(stale.fix) == 0
    kept = [
        status(stale.fix, "--must-keep", name)
        for name in ("user", "call_58_0", "call_1_0", "read", "tool_result", "raed")
    ]
    assert kept == [0, 0, 3, 3, 3, 1]


def test_tune_leaves_room_for_the_thinking_budget(filled, app):
    rules = clearing(window=8000, without=["clear"], reserves={"output": 3000})
    enforce(
        filled,
        app,
        rules,
        [history(n, size=900) for n in range(160)],
        thinking={"type": "enabled", "budget_tokens": 2000},
    )
    assert analysis.tune(filled.reader, risk=0.05).policy.output_cap > 2000
    assert analysis.replay(filled.reader, rules.override({"reserves": {"output": 250}})).new_failures == 160
    assert from_toml(observed_policy(Traffic(filled.reader), window=8000)).output_cap > 2000


def test_traffic_under_profiles_replays_unchanged_and_keeps_them(filled, app):
    rules = triage_policy(profiles={"task": {"brief": {"lanes": {"evidence": {"max_tokens": 50}}}}})
    for number in range(10):
        app.budgeter(rules).allocate(triage(), task="brief" if number % 2 else None)
    filled.take(app, range(10))
    recovered = from_toml(to_toml(latest_policy(Traffic(filled.reader))))
    result = analysis.replay(filled.reader, recovered)
    assert recovered == rules
    assert result.changed == 0
    assert result.reproduced == 10


def test_fits_own_traffic_replays_unchanged_and_shadowed_traffic_shows_the_saving(make_filled, app):
    histories = [history(steps, size=8000) for steps in range(40)]
    real = make_filled()
    shadowed = make_filled()
    enforce(real, app, clearing(), histories)
    same = analysis.replay(real.reader, latest_policy(Traffic(real.reader)))
    assert same.changed == 0
    assert same.reproduced == 40
    assert same.saving_usd == 0
    assert same.before["cleared"] > 10
    assert same.before["input_cost_usd"] == pytest.approx(real.one(BILL), rel=0.05)
    enforce(shadowed, app, clearing(), histories, shadow=True, cache_control={"type": "ephemeral"})
    result = analysis.replay(shadowed.reader, clearing())
    assert result.before["cleared"] == 0
    assert result.after["input_cost_usd"] == pytest.approx(real.one(BILL), rel=0.05)


def test_explain_takes_any_id_and_says_what_was_forgotten_in_a_screenful(filled, app):
    rules = clearing(
        lanes={"conversation": {"max_tokens": 9000, "eviction_step": 2000}}, clear={"keep_steps": 3}
    )
    call = enforce(filled, app, rules, [history(steps) for steps in range(116)])[-1]
    request = analysis.explain(filled.reader, call.id)
    assert {
        analysis.explain(filled.reader, name).id for name in (call.id[:8], request.id[:8], "call_7_0")
    } == {request.id}
    first = "SELECT count(*) FROM allocations WHERE time <= (SELECT min(time) FROM decisions WHERE candidate_id = '{}' AND {})"
    for name, fate, column in (
        ("call_7_0", "dropped", "reason IS NOT NULL"),
        ("call_100_0", "cleared", "cleared"),
    ):
        item = request.tool_result(name)
        assert item.kind == "tool_result"
        assert item.tool == "read"
        assert item.fate == fate
        assert item.since_call == filled.one(first.format(item.id, column))
    shown = command(filled, "explain", "call_100_0").stdout
    assert len(shown.splitlines()) < 25
    assert "result of read" in shown
    assert "was cleared at call" in shown
    assert len(command(filled, "explain", call.id, "--all").stdout.splitlines()) > 230


def test_explain_says_when_an_observed_agent_left_a_result_out(filled):
    observe(filled, [history(steps, max(0, steps - 10)) for steps in range(30)])
    item = analysis.explain(filled.reader, "call_3_0").tool_result("call_3_0")
    assert item.fate == "gone"
    assert item.since_call == 15
    assert "was sent whole" in command(filled, "explain", "call_3_0", "--candidate", "call_25_0").stdout


def test_one_conversation_is_tuned_on_its_earlier_calls_and_checked_on_its_later_ones(filled):
    observe(filled, [history(steps, size=8000) for steps in range(60)])
    proposal = analysis.tune(filled.reader)
    assert proposal.searched == 42
    assert proposal.holdout.replayed == 18
    assert proposal.holdout.saving_usd > 0
    with pytest.raises(LanescopeError, match="no request of the conversation"):
        analysis.replay(filled.reader, policy(), conversation="other")


@pytest.mark.parametrize("service", ["claude-code", "pi"])
def test_the_model_reproduces_real_bills(real_logs, service):
    traffic = Traffic(real_logs.reader, Scope(services=(service,)))
    result = analysis.replay(traffic.reader, from_toml(unchanged_policy(traffic)), traffic.scope)
    recorded = real_logs.one(f"{BILL} WHERE service = '{service}'")
    assert result.recorded_input_cost_usd == pytest.approx(recorded)
    assert result.before["input_cost_usd"] == pytest.approx(recorded, rel=0.02)
    assert result.after["input_cost_usd"] == pytest.approx(recorded, rel=0.02)
    assert not result.new_failures


def test_tune_saves_on_real_conversations_that_it_did_not_see(real_logs, tmp_path):
    done = command(real_logs, "tune", "--service", "claude-code", "--choice", "bold", "--format", "json")
    proposal = json.loads(done.stdout)
    holdouts = [each["holdout"] for each in proposal["choices"]]
    savings = [each["saving_usd"] / each["before"]["input_cost_usd"] for each in holdouts]
    assert savings == sorted(savings)
    assert savings[2] >= 0.25
    assert holdouts[0]["after"]["revisits"] < holdouts[2]["after"]["revisits"]
    assert proposal["searched"] + holdouts[0]["replayed"] == 3497
    assert proposal["context_editing"]["saving"] > 0.1
    (tmp_path / "p.toml").write_text(proposal["toml"])
    assert Policy.load(tmp_path / "p.toml").clear.tool_inputs


@pytest.mark.parametrize(("steps", "when"), [(30, "full"), (90, "pays")])
def test_init_clears_ahead_of_need_only_where_a_replay_of_the_traffic_saves(filled, steps, when):
    observe(filled, [history(length, size=6000) for length in range(steps)])
    rules = from_toml(command(filled, "init", "--output", "-").stdout)
    assert rules.clear.when == when
    assert rules.clear.keep_steps == 20
    assert (
        from_toml(
            CliRunner().invoke(main, ["init", "--model", "gpt-5-mini", "--output", "-"]).stdout
        ).clear.when
        == "full"
    )
