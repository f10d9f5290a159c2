"""What `rollout status` and `compare` conclude, and how often they are wrong."""

import json
import statistics
from datetime import UTC, datetime
from random import Random

import pandas as pd
import pytest

from benchmarks.rollouts import read_outcomes, stops
from lanescope import LanescopeError, Rollout, Usage
from lanescope_collector import analysis
from lanescope_collector.analysis.rollouts import cohort, guards, status
from lanescope_collector.analysis.trends.intervals import Sample, difference
from tests.builders import candidates, policy, reference

SECOND = 10**9


def converse(budgeter, name, calls, *, fails=False):
    """`calls` gives the length of the conversation under each release."""
    offered = candidates(("u", "conversation", 10**6 if fails else 10, {"required": True}))
    made = 0
    while True:
        try:
            context = budgeter.allocate(offered, conversation=name)
        except LanescopeError:
            return
        with context.call(provider="openai", model="gpt-5-mini") as call:
            call.record(Usage(input_tokens=1000, output_tokens=10))
        made += 1
        if made >= calls[context.policy.release]:
            return


def try_out(run, app, filled, conversations, calls):
    run("rollout", "start", "v2.toml", "--live", "v1.toml", "--share", "0.5")
    budgeter = app.budgeter(Rollout("rollout.toml"))
    for number in range(conversations):
        converse(budgeter, f"c{number}", {release: length + number % 2 for release, length in calls.items()})
    filled.take(app, range(10**6))


def test_harm_is_named_and_can_stop_the_rollout(run, app, filled):
    try_out(run, app, filled, 50, {"v1": 2, "v2": 6})
    said = run("rollout", "status", status=3).stdout
    assert "Harm: calls_per_conversation" in said
    assert "Next: lanescope rollout stop" in said
    assert Rollout("rollout.toml").stage.share == 0.5
    run("rollout", "status", "--stop-on-harm", status=3)
    assert Rollout("rollout.toml").stage.share == 0


def test_too_early_says_about_how_many_more_it_takes_and_that_many_are_enough(run, app, filled):
    try_out(run, app, filled, 30, {"v1": 1, "v2": 1})
    found = json.loads(run("rollout", "status", "--format", "json").stdout)
    assert found["verdict"] == "too_early"
    budgeter = app.budgeter(Rollout("rollout.toml"))
    for number in range(30, 30 + round(1.2 * found["more_needed"])):
        converse(budgeter, f"c{number}", dict.fromkeys(("v1", "v2"), 1 + number % 2))
    filled.take(app, range(1000, 10**6))
    said = run("rollout", "status").stdout
    assert "No harm larger than 5 points in a rate, or than 20%" in said
    assert found["more_needed"] < 400


def test_status_before_any_traffic_is_too_early(run):
    run("rollout", "start", "v2.toml", "--share", "0.1")
    assert "about 100 more conversations" in run("rollout", "status").stdout


def test_a_candidate_that_is_edited_under_its_name_begins_afresh(run, app, filled, folder):
    try_out(run, app, filled, 50, {"v1": 2, "v2": 6})
    (folder / "v2.toml").write_text((folder / "v2.toml").read_text().replace("1500", "2500"))
    said = run("rollout", "status").stdout
    assert "Too early" in said
    assert "also on trial as a different policy" in said


def test_compare_takes_only_the_latest_policy_of_a_name(run, app, filled):
    for rules, fails in (
        (policy(release="a"), False),
        (policy(release="b"), True),
        (policy(900, release="b"), False),
    ):
        budgeter = app.budgeter(rules)
        for number in range(30):
            converse(budgeter, f"{rules.source_sha256}-{number}", {"a": 1, "b": 1}, fails=fails)
    filled.take(app, range(100))
    compared = run("compare", "a", "b", "--format", "json", "--fail-if", "failure_rate>before")
    assert "b names 2 different policies" in compared.stderr
    assert {row["figure"]: row["second"] for row in json.loads(compared.stdout)}["failure_rate"] == 0


def test_no_failure_in_ten_is_not_an_improvement_on_five_in_250(run, app, filled):
    for release, requests, failures in (("a", 250, 5), ("b", 10, 0)):
        budgeter = app.budgeter(policy(release=release))
        for number in range(requests):
            converse(budgeter, None, {release: 1}, fails=number < failures)
    filled.take(app, range(300))
    rows = {row["figure"]: row for row in analysis.compare(filled.reader, "a", "b")}
    assert rows["failure_rate"]["verdict"] == "too little data"
    assert "too little data" in run("compare", "a", "b", "--fail-if", "failure_rate>before", status=1).stderr


def test_compare_gates_on_figures_by_conversation(run, app, filled):
    for release in ("a", "b"):
        budgeter = app.budgeter(policy(release=release))
        for number in range(30):
            converse(budgeter, f"{release}{number}", {"a": 2, "b": 5})
    filled.take(app, range(300))
    rows = {row["figure"]: row for row in analysis.compare(filled.reader, "a", "b")}
    assert rows["latency_ms"]["first_n"] == 30
    assert rows["cost_per_conversation_usd"]["second"] == pytest.approx(5 * rows["cost_usd"]["second"])
    run("compare", "a", "b", "--fail-if", "calls_per_conversation>before", status=3)
    run("compare", "a", "b", "--fail-if", "calls_per_conversation>4", status=3)
    run("compare", "b", "a", "--fail-if", "calls_per_conversation>before", "--fail-if", "cost_usd>before")
    run("compare", "a", "b", "--fail-if", "nonsense>1", status=2)


def units_at(now, arrivals):
    """Conversations as they stand at `now`. Each arrival is a start, an arm and a length, with a call every 10 s."""
    rows = []
    for start, arm, length in arrivals:
        calls = min(length, (now - start) // 10 + 1)
        times = {"first_ns": start * SECOND, "last_ns": (start + 10 * (calls - 1)) * SECOND}
        counts = {"requests": calls, "calls": calls, "failures": 0, "errors": 0, "truncated": 0, "one": 1}
        rows.append(
            {"arm": arm, "stands_alone": False, "longest_pause_ns": 10 * SECOND, "cost_usd": calls}
            | times
            | counts
        )
    return cohort.old_enough(pd.DataFrame(rows), datetime.fromtimestamp(now, UTC))


def test_a_rush_of_open_conversations_does_not_flatter_the_candidate():
    rng = Random(1)
    early = [(start, rng.choice(["live", "candidate"]), rng.randint(20, 40)) for start in range(0, 3000, 10)]
    rush = [(start, "candidate", 30) for start in range(3000, 3100)]
    live, candidate = cohort.samples_of(units_at(3100, early + rush))["calls_per_conversation"]
    assert candidate.value == pytest.approx(live.value, rel=0.05)


def test_conversations_that_never_end_are_not_left_out():
    rng = Random(1)
    arms = [(start, rng.choice(["live", "candidate"])) for start in range(0, 3000, 2)]
    arrivals = [
        (start, arm, 10**6 if arm == "candidate" and rng.random() < 0.5 else 5) for start, arm in arms
    ]
    assert guards.judge(cohort.samples_of(units_at(3000, arrivals))).verdict == "harm"


@pytest.mark.parametrize(("rate", "share"), [(0.02, 0.1), (0.02, 0.9), (0.3, 0.5)])
def test_equal_rates_seldom_look_different_however_often_one_looks(rate, share):
    rng = Random(1)
    alarms = 0
    for _ in range(100):
        arms = [Sample(), Sample()]
        for _ in range(100):
            for arm, size in enumerate((round(10 * share), round(10 - 10 * share))):
                events = sum(rng.random() < rate for _ in range(size))
                arms[arm] += Sample(n=size, a=events, b=size, aa=events, ab=events, bb=size)
            interval = difference(*arms, is_rate=True)
            if interval and interval.excludes_zero:
                alarms += 1
                break
    assert alarms <= 5


def test_the_guards_on_real_outcomes():
    outcomes = read_outcomes(reference("outcomes/masking.csv"))
    assert len(stops(outcomes, "openhands", ("whole", "whole"), 40)) <= 2
    assert len(stops(outcomes, "swe-agent", ("whole", "cleared"), 40)) <= 4
    stopped = stops(outcomes, "openhands", ("whole", "cleared_short"), 40)
    assert len(stopped) >= 38
    assert statistics.median(stopped) <= 100


def test_the_demo_has_a_rollout_that_goes_well_and_one_that_was_stopped(demo):
    found = {trial.service: status.status(demo, trial) for trial in status.trials(demo)}
    assert {service: (each.trial.state, each.verdict) for service, each in found.items()} == {
        "sim-helpdesk": ("running", "no_harm"),
        "sim-fixer": ("stopped", "harm"),
    }
    history = status.history(demo, found["sim-helpdesk"].trial)
    widths = (history["high"] - history["low"])[history["figure"] == "calls_per_conversation"]
    assert widths.iloc[-1] < widths.iloc[0] / 3
