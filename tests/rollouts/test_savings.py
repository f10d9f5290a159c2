"""The modelled side of a saving, against a second run that really sent it."""

import openai
import pytest

from lanescope import Usage
from lanescope_collector import analysis
from lanescope_collector.analysis.whatif.policy_text import to_toml
from tests.builders import starter
from tests.provider import providing
from tests.proxy.test_agents import run_sealed
from tests.proxy.upstream import KEY
from tests.wire import filler

CLEAR = {"when": "pays", "keep_steps": 2}


def work(budgeter, conversation):
    with providing(steps=30) as provider, budgeter.scope(conversation=conversation):
        client = budgeter.wrap(openai.OpenAI(base_url=f"{provider.url}/v1", api_key=KEY))
        messages = [
            {"role": "system", "content": filler(1500)},
            {"role": "user", "content": "Read them all."},
        ]
        for step in range(30):
            answer = client.chat.completions.create(model="gpt-5-mini", messages=messages).choices[0].message
            result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": filler(2000, step)}
            messages += [answer.model_dump(exclude_none=True), result]


def test_each_side_is_what_the_other_run_was_billed(app, make_filled):
    found = {}
    for shadow in (False, True):
        filled = make_filled()
        work(app.budgeter(starter("gpt-5-mini", clear=CLEAR), shadow=shadow), "c")
        filled.take(app)
        (found[shadow],) = analysis.savings(filled.reader)
        billed = "given_input_cost_usd" if shadow else "fitted_input_cost_usd"
        assert getattr(found[shadow], billed) == pytest.approx(
            filled.one("SELECT sum(input_cost_usd) FROM calls")
        )
        assert "Read them all" not in filled.stored_text()
    enforced = found[False]
    shadowed = found[True]
    assert enforced.saving_usd > 0.1 * enforced.given_input_cost_usd
    assert enforced.given_input_cost_usd == pytest.approx(shadowed.given_input_cost_usd, rel=0.02)
    assert shadowed.fitted_input_cost_usd == pytest.approx(enforced.fitted_input_cost_usd, rel=0.05)
    assert "without (modelled)" in enforced.in_words()
    assert "with it (modelled)" in shadowed.in_words()
    assert f"{enforced.break_even_calls} extra calls" in enforced.in_words()


def test_a_policy_that_changes_nothing_saves_nothing(app, filled):
    work(app.budgeter(starter("gpt-5-mini")), "c")
    filled.take(app)
    assert filled.one(
        "SELECT count(*), max(abs(given_input_cost_usd - fitted_input_cost_usd)) FROM savings"
    ) == (30, 0)


def test_a_policy_that_breaks_the_cache_on_every_call_is_said_to_cost_more(app, filled):
    sliding = {"conversation": {"max_tokens": 30_000, "eviction_step": 0}}
    work(app.budgeter(starter("gpt-5-mini", without=["clear"], lanes=sliding)), "c")
    filled.take(app)
    (saving,) = analysis.savings(filled.reader)
    assert saving.fitted_input_tokens < saving.given_input_tokens
    assert saving.saving_usd < 0
    assert "more on the input" in saving.in_words()


def test_breakpoints_that_a_policy_adds_are_its_saving(app, filled):
    budgeter = app.budgeter(starter("claude-sonnet-4-5"))
    messages = []
    for turn in range(5):
        messages.append({"role": "user", "content": filler(2000, turn)})
        context = budgeter.fit(messages, conversation="c")
        with context.call(provider="anthropic", model="claude-sonnet-4-5") as call:
            context.anthropic_messages()
            call.record(
                Usage(
                    input_tokens=2000 * (turn + 1),
                    output_tokens=5,
                    cache_read_tokens=2000 * turn,
                    cache_write_tokens=2000,
                )
            )
        messages.append({"role": "assistant", "content": "Yes."})
    filled.take(app)
    assert filled.one("SELECT sum(given_input_cost_usd) FROM savings") == pytest.approx(
        30_000 * 3 / 1e6, rel=0.01
    )


def test_unsent_prompts_outlast_a_prune_and_a_rebuild(app, filled, run):
    work(app.budgeter(starter("gpt-5-mini", clear=CLEAR), shadow=True), "c")
    filled.take(app)
    before = analysis.savings(filled.reader)
    filled.store.nodes.sweep(filled.store.spans)
    run("store", "rebuild")
    filled.reader.refresh()
    assert analysis.savings(filled.reader)[0].saving_usd == pytest.approx(before[0].saving_usd)


def test_codex_is_told_what_it_would_have_paid_without_its_policy(make_filled, tmp_path):
    enforced = make_filled()
    plain = make_filled()
    (tmp_path / "policy.toml").write_text(to_toml(starter("gpt-6.3-astra", clear=CLEAR)))
    run_sealed(tmp_path / "a", enforced.path, "codex", 50, "--policy", tmp_path / "policy.toml", "--enforce")
    run_sealed(tmp_path / "b", plain.path, "codex", 50)
    given, fitted = enforced.one("SELECT sum(given_input_cost_usd), sum(fitted_input_cost_usd) FROM savings")
    unfitted = plain.one("SELECT sum(input_cost_usd) FROM calls")
    assert given == pytest.approx(unfitted, rel=0.02)
    assert fitted < 0.8 * given
    assert "would erase that" in (tmp_path / "a/stderr").read_text()
