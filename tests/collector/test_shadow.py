"""What happened is the default. What a policy in shadow would have done is kept apart."""

import pytest
from click.testing import CliRunner

from lanescope import Usage
from lanescope.spend import BudgetExhausted, Ledger
from lanescope_cli.main import main
from lanescope_collector import analysis
from lanescope_collector.analysis import Scope
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.saved import saved_queries
from tests.builders import candidates, policy
from tests.conftest import App

OFFERED = candidates(*((f"doc{number}", "evidence", 200) for number in range(4)))


@pytest.fixture(scope="module")
def both(make_filled):
    """A live policy with room, and one in shadow that starves and reserves too little, on the same requests."""
    app = App()
    filled = make_filled()
    tight = policy(release="next", lanes={"evidence": 250})
    for _ in range(60):
        app.budgeter(policy()).allocate(OFFERED)
        with app.budgeter(tight, shadow=True).allocate(OFFERED).call(provider="p", model="m") as call:
            call.record(Usage(input_tokens=950, output_tokens=500))
    filled.take(app, range(120))
    filled.registry = app.registry
    return filled


def test_views_and_saved_queries_hold_only_what_happened(both):
    counts = {
        view: both.one(f"SELECT count(*) FROM {view}") for view in ("drops", "drop_totals", "shadow_drops")
    }
    assert counts == {"drops": 0, "drop_totals": 0, "shadow_drops": 180}
    assert both.one("SELECT bool_or(starved) FROM lane_usage") is False
    assert both.one("SELECT count(*) FROM shadow_lane_usage WHERE starved") == 60
    assert both.one("SELECT count(*), count(*) FILTER (WHERE shadow) FROM allocations") == (120, 60)
    assert not any("next" in str(both.rows(query)) for query in saved_queries().values())


def test_findings_of_the_shadow_are_behind_its_flag(both):
    def doctor(*flags):
        return CliRunner().invoke(main, ["doctor", "--store", str(both.path), *flags])

    assert {each.kind for each in analysis.doctor(both.reader)} <= {"telemetry_gap"}
    assert "--shadow" in doctor().stderr
    assert {"lane_starvation", "reserve_exhausted"} <= {
        each.kind for each in analysis.doctor(both.reader, Scope(shadow=True))
    }
    assert "This was in shadow" in doctor("--shadow").stdout


def test_a_shadowed_call_is_still_a_call(both):
    traffic = Traffic(both.reader)
    assert traffic.calls["input_tokens"].sum() == 60 * 950
    assert requests.list_requests(traffic).found == 120
    assert requests.list_requests(traffic.narrowed(shadow=True)).found == 60


@pytest.mark.parametrize("scope", [Scope(), Scope(shadow=True), Scope(releases=("next",))])
def test_every_report_counts_the_same_calls(app, filled, scope):
    for shadow, release in ((True, "next"), (False, "next"), (False, "r1")):
        context = app.budgeter(policy(release=release), shadow=shadow).allocate(OFFERED)
        with context.call(provider="openai", model="gpt-4o") as call:
            call.record(Usage(input_tokens=800, output_tokens=5, cache_read_tokens=0))
    filled.take(app, range(3))
    calls = Traffic(filled.reader, scope).calls["calls"].sum()
    assert calls == (1 if scope.shadow else 2 if scope.releases else 3)
    for by in ("kind", "model"):
        assert sum(row["input_tokens"] for row in analysis.cost(filled.reader, scope, by=by)) == 800 * calls
    assert sum(row["calls"] for row in analysis.cache_summary(filled.reader, scope)) == calls
    assert analysis.replay(filled.reader, policy(), scope, baseline=policy()).replayed == calls


def test_the_shadow_has_metrics_of_its_own(both):
    def total(name):
        samples = (sample for family in both.registry.collect() for sample in family.samples)
        return sum(each.value for each in samples if each.name == f"lanescope_{name}_total")

    assert [total(name) for name in ("lane_starved", "drops", "reserve_exhausted", "allocations")] == [
        0,
        0,
        0,
        60,
    ]
    assert [total(name) for name in ("shadow_lane_starved", "shadow_drops", "calls")] == [60, 180, 60]


def test_explain_says_what_would_have_been(both):
    found = analysis.explain(both.reader, both.one("SELECT max(allocation_id) FROM shadow_drops"))
    fate, sentence = found.why("doc3")
    assert fate == "dropped"
    assert "would have been dropped" in sentence
    assert "went out as it was given" in sentence


def test_a_request_that_a_budget_refused_is_not_shown_as_sent(app, filled, tmp_path):
    ledger = Ledger.open(f"sqlite:///{tmp_path}/spend.db")
    ledger.set_limit("acme", tokens=10)
    context = app.budgeter(policy(), ledger=ledger).allocate(OFFERED, tenant="acme")
    with pytest.raises(BudgetExhausted), context.call(provider="p", model="m"):
        pass
    filled.take(app)
    fate, sentence = analysis.explain(filled.reader, filled.one("SELECT allocation_id FROM allocations")).why(
        "doc0"
    )
    assert fate == "not_sent"
    assert "tenant budget refused" in sentence
    assert "The model had it" not in sentence
