import random

import pytest

from benchmarks.doctor_accuracy import SUBJECTS, faulty
from lanescope import LanescopeError, Manifest, Policy, Usage, allocate, load_candidates, verify
from lanescope_cli.demo.simulator import simulate
from lanescope_cli.demo.workloads import Workload
from lanescope_collector import analysis
from lanescope_collector.analysis import Scope
from lanescope_collector.analysis.whatif.policy_text import to_toml
from tests.builders import ROOT, Words, candidates, form, policy, triage, triage_policy

ROOMY = policy(200_000, reserves={"output": 200})


def call(app, predicted, counted, model="m", method="local_tokenizer", **usage):
    context = app.budgeter(ROOMY).allocate(candidates(("u", "conversation", predicted, {"method": method})))
    with context.call(provider="p", model=model) as made:
        made.record(Usage(input_tokens=counted, **usage))


def answer(app, rules, offered, output_tokens, truncated=False):
    context = app.budgeter(rules).allocate(offered)
    with context.call(provider="p", model="m") as made:
        made.record(Usage(output_tokens=output_tokens, output_truncated=truncated))


def refuse(app, rules, offered):
    with pytest.raises(LanescopeError):
        app.budgeter(rules).allocate(offered)


def only_finding(filled, kind):
    (finding,) = [finding for finding in analysis.doctor(filled.reader) if finding.kind == kind]
    return finding


def kinds(filled):
    """These tests' models have no price, which is a gap."""
    return [
        (each.kind, each.subject) for each in analysis.doctor(filled.reader) if each.kind != "telemetry_gap"
    ]


def test_a_constant_error_is_an_offset(filled, app):
    for size in (1000, 10_000, 100_000) * 4:
        call(app, size, size + 700)
    filled.take(app)
    (fit,) = analysis.token_error(filled.reader)
    (finding, _) = analysis.doctor(filled.reader)
    assert fit["slope"] == 1
    assert fit["offset"] == 700
    assert finding.kind == "framing_offset"
    assert finding.fix == {"reserves": {"protocol": 700}}
    advice = {row["reserve"]: row for row in analysis.reserve_advice(filled.reader)}
    assert advice["protocol"]["advised"] == 700
    assert advice["safety"]["advised"] is None
    assert "12 of the 99 calls" in advice["safety"]["note"]


def test_models_are_fitted_apart_and_estimates_infer_nothing(filled, app):
    for size in range(1000, 13_000, 1000):
        call(app, size, size, "a")
        call(app, size, size * 13 // 10, "b")
        call(app, size, size // 2, "c", "conservative_estimate")
    filled.take(app)
    assert {row["model"]: row["slope"] for row in analysis.token_error(filled.reader)} == {
        "a": 1,
        "b": 1.3,
        "c": 0.5,
    }
    assert kinds(filled) == [("counter_drift", "b")]


def test_a_cut_prompt_is_flagged_and_an_unknown_count_is_not(filled, app):
    for counted in (50_010, 50_010, 50_010, 16_386):
        call(app, 50_000, counted)
    call(app, 50_000, None, "silent")
    filled.take(app)
    assert [kind for kind in kinds(filled) if kind[0] != "reserve_exhausted"] == [
        ("suspected_truncation", "m")
    ]
    protocol = next(row for row in analysis.reserve_advice(filled.reader) if row["reserve"] == "protocol")
    assert protocol["advised"] == 10
    assert protocol["calls"] == 3


def test_a_cut_answer_is_only_a_lower_bound(filled, app):
    for number in range(100):
        call(
            app, 10, 10, output_tokens=200 if number % 10 == 0 else number, output_truncated=number % 10 == 0
        )
    filled.take(app)
    strict, lax = (analysis.reserve_advice(filled.reader, risk=risk)[0] for risk in (0.01, 0.2))
    assert strict["advised"] == 200
    assert strict["lower_bound"] is True
    assert lax["advised"] == 88
    assert lax["lower_bound"] is False


def test_the_fit_finds_when_the_offset_changed_and_advises_from_then_on(filled, app):
    rng = random.Random(1)
    for number in range(200):
        call(app, size := rng.randint(1000, 9000), size + rng.randint(0, 5) + 300 * (number >= 130))
    filled.take(app, range(200))
    (fit,) = analysis.token_error(filled.reader)
    assert round(fit["offset"], -2) == 300
    assert round(fit["other_offset"], -2) == 0
    assert round(fit["changed_at"].timestamp()) == 1_790_000_130
    assert 300 <= analysis.reserve_advice(filled.reader)[0]["advised"] <= 305


@pytest.mark.parametrize(("first", "end"), [(30, 70), (100, 140), (100, 180)])
def test_a_drift_that_came_and_went_is_dated_and_counted(filled, app, first, end):
    rng = random.Random(1)
    for number in range(200):
        size = rng.randint(1000, 9000)
        slope = 1.2 if first <= number < end else 1
        call(app, size, round(slope * size) + rng.randint(0, 5))
    filled.take(app, range(200))
    (fit,) = analysis.token_error(filled.reader)
    assert fit["verdict"] == "ok"
    assert round(fit["changed_at"].timestamp()) == 1_790_000_000 + end
    finding = only_finding(filled, "counter_drift")
    assert finding.requests >= end - first - 2
    assert finding.share > 0.9


def test_cut_answers_are_blamed_on_the_cap_that_cut_them(filled, app):
    mended = policy(reserves={"output": 2000}, release="r2")
    for _ in range(52):
        answer(app, policy(), triage()[:1], 100, truncated=True)
    for _ in range(48):
        answer(app, mended, triage()[:1], 50)
    filled.take(app, range(100))
    finding = only_finding(filled, "reserve_exhausted")
    assert "cap of 100." in finding.message
    assert finding.fix == {}
    assert "raised since" in finding.remedy


def test_a_few_calls_are_too_few_to_tell_a_slope_from_an_offset(filled, app):
    for size in range(1000, 8000, 1000):
        call(app, size, size * 13 // 10)
    filled.take(app)
    (fit,) = analysis.token_error(filled.reader)
    assert fit["verdict"] == "too little data"
    assert "framing_offset" not in dict(kinds(filled))


def test_a_few_miscounted_calls_among_many_are_mentioned(filled, app):
    for number in range(300):
        call(app, 5000 + number, 5000 + number + 3000 * (number % 60 == 7))
    filled.take(app, range(300))
    (fit,) = analysis.token_error(filled.reader)
    assert "off by over 10% on 5 calls" in fit["in_words"]
    assert "throughout" not in fit["in_words"]


def test_a_larger_output_cap_counts_the_reasoning_reserve(filled, app):
    for _ in range(10):
        answer(app, policy(reserves={"output": 100, "reasoning": 900}), triage()[:1], 1000, truncated=True)
    filled.take(app, range(10))
    assert only_finding(filled, "reserve_exhausted").fix == {"reserves": {"output": 1100}}


def test_an_idle_output_cap_is_lowered_with_its_reasoning_reserve(filled, app):
    rules = policy(500, reserves={"output": 200, "reasoning": 3800})
    for _ in range(60):
        answer(app, rules, triage(), 300)
    filled.take(app, range(60))
    assert rules.override(only_finding(filled, "reserve_oversized").fix).output_cap == 380


def test_the_fix_for_an_overflow_admits_every_required_item(filled, app):
    rules = policy(lanes={"conversation": 100})
    offered = candidates(*[(name, "conversation", 200, {"required": True}) for name in ("file", "question")])
    refuse(app, rules, offered)
    filled.take(app)
    assert allocate(rules.override(only_finding(filled, "required_overflow").fix), offered).selected


def test_an_overflow_of_the_item_limit_is_not_blamed_on_the_lane_size(filled, app):
    offered = candidates(("file", "evidence", 200, {"required": True}))
    refuse(app, policy(lanes={"evidence": {"max_item_tokens": 100}}), offered)
    filled.take(app)
    finding = only_finding(filled, "required_overflow")
    assert "lanes.evidence.max_item_tokens" in finding.remedy
    assert not finding.fix


def test_failed_preflights_are_not_pooled_with_overflowing_turns(filled, app):
    for number in range(4):
        refuse(app, policy(), candidates((f"turn:{number}", "conversation", 2000, {"required": True})))
    for _ in range(2):
        with pytest.raises(LanescopeError):
            app.budgeter(policy(max_request_bytes=10), counter=Words()).fit("Hello").openai_chat()
    filled.take(app)
    counts = {finding.subject: finding.requests for finding in analysis.doctor(filled.reader)}
    assert counts == {"turn:0": 4, "preflight_failed": 2}


@pytest.mark.parametrize("kind", SUBJECTS)
def test_each_planted_fault_makes_its_one_finding(filled, kind):
    filled.add(simulate(faulty(kind, random.Random(0), requests=200, share=0.5), seed="test", start=1.79e9))
    assert kinds(filled) == [(kind, SUBJECTS[kind])]
    (finding,) = analysis.doctor(filled.reader)
    assert finding.examples
    assert finding.since
    assert finding.release
    assert finding.remedy
    assert finding.simulated


def test_healthy_noisy_traffic_has_no_finding(filled):
    filled.add(simulate(Workload(service="ok", requests=400, mishaps=0.01), seed="test", start=1.79e9))
    assert kinds(filled) == []


def test_explain_answers_why_the_model_missed_it(filled, app, tmp_path):
    extra = candidates(
        ("denied", "memory", 5, {"rejected": True, "original_position": 8}),
        ("long", "tools", 500, {"fallbacks": (form("short", 10),), "priority": 1, "original_position": 9}),
    )
    first = app.budgeter(triage_policy()).allocate(triage() + extra).manifest
    second = app.budgeter(triage_policy()).allocate(triage(291) + extra).manifest
    filled.take(app)
    found = analysis.explain(filled.reader, first.manifest_sha256[:20].upper())
    fates = {name: found.why(name)[0] for name in ("demo", "screenshot", "denied", "long", "absent")}
    assert list(fates.values()) == ["sent", "dropped", "rejected", "shortened", "never_offered"]
    assert "80 more tokens" in found.why("screenshot")[1]
    assert "'crash-log' (180)" in found.why("screenshot")[1]
    step = next(step for step in found.steps if step.id == "screenshot")
    assert found.verified is True
    assert step.turn == 4
    assert step.total_left == 250
    assert step.lane_left == 140
    changes = analysis.explain(filled.reader, second.manifest_sha256).changes_since(found)
    assert {
        "id": "demo",
        "lane": "demonstrations",
        "change": "outcome changed",
        "before": "sent",
        "after": "total_budget",
    } in changes
    rules, offered, manifest = found.export(tmp_path / "case")
    verify(Policy.load(rules), load_candidates(offered), Manifest.load(manifest))


def test_explain_blames_the_lane_that_made_an_item_shrink_or_drop(filled, app):
    offered = candidates(
        ("system", "instructions", 400, {"required": True}),
        ("best", "evidence", 150, {"priority": 900}),
        ("shrunk", "evidence", 100, {"priority": 800, "fallbacks": (form("a", 40),)}),
        ("lost", "evidence", 300, {"priority": 700, "fallbacks": (form("b", 40),)}),
    )
    manifest = app.budgeter(policy(lanes={"evidence": 200})).allocate(offered).manifest
    filled.take(app)
    found = analysis.explain(filled.reader, manifest.manifest_sha256)
    assert found.why("shrunk")[1].endswith("The room went to 'best' (150).")
    assert found.why("lost")[1].endswith("The room went to 'best' (150), 'shrunk' (40).")


def test_only_the_item_that_changed_place_has_moved(filled, app):
    manifests = [
        app.budgeter(policy()).allocate(candidates(*[(name, "tools", 10) for name in order])).manifest
        for order in ("abcd", "dabc")
    ]
    filled.take(app)
    old, new = (analysis.explain(filled.reader, manifest.manifest_sha256) for manifest in manifests)
    assert [(row["id"], row["change"]) for row in new.changes_since(old)] == [("d", "moved")]


def test_replay_with_a_bigger_lane_drops_nothing(filled, app):
    turns = candidates(*[(f"t{i}", "conversation", 1000) for i in range(10)])
    app.budgeter(policy(100_000, lanes={"conversation": 6000})).allocate(turns)
    app.budgeter(policy(100_000), detail_rate=0).allocate(turns)
    filled.take(app)
    result = analysis.replay(filled.reader, policy(100_000, lanes={"conversation": 10_000}))
    assert result.requests == 2
    assert result.replayed == 1
    assert result.before["drops"] == 4
    assert result.after["drops"] == 0
    assert result.before["stranded_tokens"] == 4000
    assert result.most_changed[0]["gained"] == ["t6", "t7", "t8", "t9"]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_replay_under_the_recorded_policy_reproduces_every_digest(demo, version):
    result = analysis.replay(
        demo, Policy.load(ROOT / f"examples/support/{version}.toml"), Scope(releases=(f"support-{version}",))
    )
    assert result.replayed == 160
    assert result.reproduced == 160
    assert result.changed == 0
    assert result.before == result.after
    assert result.regret["solved"] > 0


def test_replay_in_several_processes_gives_the_same_result(demo, monkeypatch):
    arguments = demo, Workload(service="sim-agent").policy({}), Scope(models=("gpt-4.1",))
    monkeypatch.setattr("lanescope_collector.analysis.whatif.source.BATCH_ALLOCATIONS", 200)
    monkeypatch.setattr("lanescope_collector.analysis.whatif.replay.PARALLEL_FROM", 1)
    assert analysis.replay(*arguments, processes=2) == analysis.replay(*arguments)


def test_tune_improves_later_traffic_within_the_constraints(demo):
    path = ROOT / "examples/support/v1.toml"
    start = {"policy": Policy.load(path), "text": path.read_text()}
    proposal = analysis.tune(demo, Scope(releases=("support-v1",)), keep=["lanes.conversation"], **start)
    assert proposal.holdout.after["starved_rate"] < 0.5 < proposal.holdout.before["starved_rate"]
    assert proposal.searched + proposal.holdout.replayed == 160
    assert proposal.holdout.new_failures == 0
    assert proposal.policy.lanes["conversation"] == start["policy"].lanes["conversation"]
    assert "#   lanes.evidence.max_tokens: 150 ->" in proposal.toml
    assert "plausible first guess" in proposal.toml


def test_tune_says_when_nothing_is_better_or_there_is_too_little(filled, app):
    with pytest.raises(LanescopeError, match="needs 30"):
        analysis.tune(filled.reader)
    for _ in range(40):
        app.budgeter(policy()).allocate(triage()[:2])
    filled.take(app, range(40))
    proposal = analysis.tune(filled.reader)
    assert proposal.improved is False
    assert proposal.changes == []
    assert proposal.policy == policy()


def test_tune_sees_a_loss_that_comes_in_a_fixed_rhythm(filled, app):
    rules = policy(lanes={"evidence": 100})
    for number in range(60):
        app.budgeter(rules).allocate(candidates(("page", "evidence", 300 if number % 3 == 2 else 50)))
    filled.take(app, range(60))
    assert analysis.tune(filled.reader).policy.lanes["evidence"].max_tokens == 300
    assert analysis.tune(filled.reader, keep=["release"]).policy.release == rules.release
    assert analysis.tune(filled.reader, text=to_toml(policy(release="mine"))).policy.release == "mine"


def test_tune_checks_on_requests_that_have_detail(filled, app):
    for number in range(50):
        app.budgeter(policy(), detail_rate=1 if number < 40 else 0).allocate(triage()[:2])
    filled.take(app, [0] * 10 + [1] * 30 + [2] * 10)
    assert analysis.tune(filled.reader).holdout.replayed == 30


def test_tune_does_not_shrink_a_reserve_on_the_evidence_of_cut_answers(filled, app):
    for _ in range(40):
        answer(app, policy(), triage(), 100, truncated=True)
    filled.take(app, range(40))
    raised = policy(500, lanes=dict.fromkeys(policy().lanes, 1000), reserves={"output": 1500})
    assert analysis.tune(filled.reader, policy=raised).policy.reserves.output == 1500


def test_releases_are_compared_on_scores_that_come_later(filled, app):
    for release, values in (("a", [0, 1] * 20), ("b", [1] * 39 + [0])):
        budgeter = app.budgeter(triage_policy(release=release))
        ids = []
        for _ in values:
            with budgeter.allocate(triage()[: 7 if release == "a" else 2]).call(
                provider="p", model="m"
            ) as made:
                made.score(-5)
                ids.append(made.id)
        for call_id, score in zip(ids, values, strict=True):
            budgeter.score(call_id, score)
    filled.take(app)
    row = analysis.compare(filled.reader, "a", "b")[0]
    assert row["figure"] == "score:quality"
    assert row["first"] == 0.5
    assert row["second"] == 0.975
    assert row["clear"] is True
    assert row["high"] - row["difference"] == pytest.approx(0.307, abs=1e-3)
    assert {(row["lane"], row["second"]) for row in analysis.scores_by_drops(filled.reader)} == {
        ("conversation", 0.5),
        ("evidence", 0.5),
    }
