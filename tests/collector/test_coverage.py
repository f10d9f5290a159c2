"""A replay covers every call in its scope, or says which it did not and how it made up for them."""

import random

import pytest

from lanescope import RequiredOverflow, Usage
from lanescope_collector import analysis
from lanescope_collector.analysis import Scope
from lanescope_collector.analysis.whatif import source
from tests.builders import candidates, clearing, policy
from tests.claude import Claude, asking, history
from tests.collector.test_replay import BILL, enforce, observe

SONNET = "claude-sonnet-4-5"


def call(context, tokens=None):
    with context.call(provider="anthropic", model=SONNET) as made:
        made.record(Usage(input_tokens=tokens or context.manifest.selected_tokens, output_tokens=5))


def test_observed_and_shadowed_calls_of_one_service_are_replayed_and_tuned_together(filled, app):
    histories = [history(steps, size=8000) for steps in range(32)]
    observe(filled, histories[:30])
    enforce(filled, app, clearing(), histories[30:], pause=400, shadow=True)
    result = analysis.replay(filled.reader, clearing())
    assert result.requests == 32
    assert result.replayed == 32
    assert result.recorded_input_cost_usd == pytest.approx(filled.one(BILL))
    proposal = analysis.tune(filled.reader)
    assert proposal.searched + proposal.holdout.replayed == 32


def test_each_billed_call_of_an_allocation_is_in_the_bill(filled, app):
    for _ in range(10):
        context = app.budgeter(policy()).allocate(candidates(("page", "evidence", 500)))
        call(context)
        call(context)
    filled.take(app, range(10))
    result = analysis.replay(filled.reader, policy())
    assert result.replayed == 20
    assert (
        result.recorded_input_cost_usd == result.before["input_cost_usd"] == pytest.approx(filled.one(BILL))
    )


def test_a_sample_is_of_whole_conversations_and_is_scaled_to_the_scope(filled):
    rng = random.Random(1)
    claude = Claude()
    for number in range(24):
        for steps in range(rng.randrange(20, 30)):
            messages = history(steps, size=4000, task=f"Task {number}")
            claude.send(asking(messages), 1000 * number + 10 * steps, **{"session.id": f"c{number}"})
    filled.send(*claude.spans)
    rules = clearing(clear={"keep_steps": 2})
    whole, sampled = (analysis.replay(filled.reader, rules, sample=size) for size in (None, 200))
    assert whole.scaled is False
    assert sampled.scaled is True
    assert 200 <= sampled.replayed < 230
    assert sampled.recorded_input_cost_usd == pytest.approx(filled.one(BILL))
    assert sampled.saving_usd == pytest.approx(whole.saving_usd, rel=0.2)
    assert "drawn at random" in sampled.findings()[-1]


def test_a_conversation_too_large_for_one_batch_is_still_replayed_once(filled, app, monkeypatch):
    for _ in range(450):
        call(app.budgeter(policy()).allocate(candidates(("page", "evidence", 500)), conversation="c"))
    filled.take(app, range(450))
    monkeypatch.setattr(source, "BATCH_BYTES", 1)
    result = analysis.replay(filled.reader, policy())
    assert result.replayed == 450
    assert result.recorded_input_cost_usd == pytest.approx(filled.one(BILL))


def test_a_policy_takes_no_credit_for_what_an_earlier_release_sent(filled, app):
    offered = candidates(*((f"doc{number}", "evidence", 200) for number in range(4)))
    old = policy(release="old")
    new = policy(release="new", lanes={"evidence": 400})
    for rules in [old] * 5 + [new] * 5:
        call(app.budgeter(rules).allocate(offered))
    filled.take(app, range(10))
    for rules in (new, new.override({"release": "next"})):
        result = analysis.replay(filled.reader, rules)
        assert result.replayed == 5
        assert result.saving_usd == 0
        assert result.left_out_releases == ["old"]
    assert analysis.replay(filled.reader, old).left_out_releases == ["new"]
    assert analysis.replay(filled.reader, new, Scope(releases=("old", "new"))).saving_usd > 0


def test_the_lead_says_that_failed_requests_would_work_and_are_not_priced(filled, app):
    for tokens in [100] * 3 + [1500] * 19:
        try:
            call(
                app.budgeter(policy()).allocate(
                    candidates(("rules", "instructions", tokens, {"required": True}))
                )
            )
        except RequiredOverflow:
            continue
    filled.take(app, range(22))
    lead = analysis.replay(filled.reader, policy(2000)).findings()
    assert lead[0] == "19 requests that failed would work."
    assert "leave out the 19" in lead[1]


@pytest.mark.parametrize("fitted", [False, True])
def test_the_lead_says_how_much_history_a_saving_drops(filled, app, fitted):
    histories = [history(steps, size=8000) for steps in range(30)]
    enforce(filled, app, clearing(without=["clear"]), histories) if fitted else observe(filled, histories)
    tight = clearing(without=["clear"], lanes={"conversation": {"max_tokens": 20_000, "eviction_step": 8000}})
    result = analysis.replay(filled.reader, tight)
    assert 0.3 < result.after["history_drop_rate"] < 0.7
    assert result.findings()[0].startswith("The policy would drop")
