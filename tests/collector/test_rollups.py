"""Rollups and short scans, forced on for a small store, against the plain queries."""

import shutil
import time
from contextlib import closing
from datetime import timedelta

import pandas as pd
import pyarrow.parquet as pq
import pytest

from lanescope import Usage
from lanescope_collector import analysis
from lanescope_collector.analysis import rollups, traffic
from lanescope_collector.analysis.findings import finding
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.derived.rollups import update_rollups
from lanescope_collector.server.upkeep import Upkeep
from lanescope_collector.store.rewrite import Removal
from tests.builders import candidates, policy
from tests.servers import eventually
from tests.traces import T0, Filled, chat, span

HOUR_NS = 3600 * 10**9


@pytest.fixture
def rolled(demo, tmp_path, monkeypatch):
    monkeypatch.setattr("lanescope_collector.store.freshness.LARGE_SPANS", 0)
    monkeypatch.setattr("lanescope_collector.derived.rollups.MAX_SAMPLED", 0.9)
    filled = Filled(shutil.copytree(demo.store.location.uri, tmp_path / "store"))
    update_rollups(filled.reader)
    return filled


def middle(filled):
    return filled.one("SELECT median(time) FROM allocations WHERE simulated")


def queries_for_the_same_answers(filled, scope, monkeypatch, names=rollups.NAMES):
    """Check each rollup against the views, and return the queries that it still had to run."""
    sent = []
    table = filled.reader.table
    for name in names:
        plain = table(rollups.query(name, scope, 3 * HOUR_NS, "c"))
        with monkeypatch.context() as patch:
            patch.setattr(filled.reader, "table", lambda sql: sent.append(sql) or table(sql))
            quick = rollups.read(filled.reader, name, scope, 3 * HOUR_NS, "c")
        frames = [each.to_pandas() for each in (plain, quick)]
        keys = [key for key, kind in frames[0].dtypes.items() if kind != "float64"]
        pd.testing.assert_frame_equal(
            *(frame.sort_values(keys, ignore_index=True) for frame in frames), obj=name
        )
    return sent


def test_rollups_answer_as_the_views_do_in_any_scope(rolled, monkeypatch):
    assert queries_for_the_same_answers(rolled, Scope(), monkeypatch) == []
    assert queries_for_the_same_answers(rolled, Scope(releases=("support-v1",)), monkeypatch) == []
    service, model = rolled.rows("SELECT service, model FROM calls WHERE simulated ORDER BY ALL LIMIT 1")[0]
    start = middle(rolled) + timedelta(milliseconds=1)
    ragged = Scope(since=start, until=start + timedelta(hours=30, minutes=7), services=(service,))
    assert len(queries_for_the_same_answers(rolled, ragged, monkeypatch)) == 2 * len(rollups.NAMES)
    queries_for_the_same_answers(rolled, Scope(models=(model,)), monkeypatch)
    queries_for_the_same_answers(rolled, Scope(since=start, until=start + timedelta(minutes=2)), monkeypatch)


def test_a_model_has_the_same_requests_in_the_rollups_as_in_the_views(rolled):
    for (model,) in rolled.rows("SELECT DISTINCT model FROM calls WHERE allocation_id IS NOT NULL"):
        scope = Scope(models=(model,))
        from_views = rolled.reader.table(rollups.query("series_requests", scope, HOUR_NS, "g")).to_pandas()
        requests = Traffic(rolled.reader, scope).requests
        assert requests["requests"].sum() == from_views["requests"].sum() > 0


def test_a_request_belongs_to_the_models_it_called_or_else_to_those_of_its_service(app, filled):
    budgeter = app.budgeter(policy(1000))
    for models in (["a"], ["a", "b"], ["b"], []):
        context = budgeter.allocate(candidates(("one", "evidence", 10)))
        for model in models:
            with context.call(provider="openai", model=model) as call:
                call.record(Usage(input_tokens=10, output_tokens=1))
    filled.take(app)
    assert Traffic(filled.reader, Scope(models=("a",))).requests["requests"].sum() == 3
    assert Traffic(filled.reader, Scope(models=("a", "b"))).requests["requests"].sum() == 4


def test_the_hour_that_is_being_written_is_answered_by_the_views_until_it_is_rolled_up(rolled, monkeypatch):
    rolled.send(span(1, chat(70), at=time.time() - T0 / 10**9))
    update_rollups(rolled.reader, is_being_written=True)
    assert len(queries_for_the_same_answers(rolled, Scope(), monkeypatch, ["series_calls"])) == 1
    update_rollups(rolled.reader)
    assert queries_for_the_same_answers(rolled, Scope(), monkeypatch, ["series_calls"]) == []


def test_late_spans_pruning_and_prices_show_at_once(rolled, monkeypatch):
    at = middle(rolled).timestamp() // 900 * 900 - T0 / 10**9
    rolled.send(span(1, chat(70), at=at - 1, lasts=5))
    update_rollups(rolled.reader)
    rolled.send(span(2, chat(70), parent=1, at=at + 1))  # It takes its parent's place, in the next grain.
    assert queries_for_the_same_answers(rolled, Scope(), monkeypatch)
    rolled.store.prune(middle(rolled))
    rolled.reader.refresh()
    assert queries_for_the_same_answers(rolled, Scope(), monkeypatch)
    update_rollups(rolled.reader)
    assert queries_for_the_same_answers(rolled, Scope(), monkeypatch) == []
    model = rolled.one("SELECT min(model) FROM calls WHERE simulated")
    (rolled.path / "models.toml").write_text(f'[prices."{model}"]\ninput = 900\noutput = 900\n')
    rolled.reader.refresh()
    assert queries_for_the_same_answers(rolled, Scope(), monkeypatch, ["series_calls"])


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:40] + bytes(300) + data[340:]]
)
def test_a_damaged_rollup_is_passed_over_and_can_be_rebuilt(rolled, monkeypatch, damage):
    path = rolled.path / "rollups/series_lanes.rollup"
    path.write_bytes(damage(path.read_bytes()))
    assert queries_for_the_same_answers(rolled, Scope(), monkeypatch, ["series_lanes"])
    update_rollups(rolled.reader, rebuild=True)
    assert queries_for_the_same_answers(rolled, Scope(), monkeypatch, ["series_lanes"]) == []


def test_upkeep_rewrites_the_rollups_of_a_store_that_has_become_small(rolled):
    def services():
        rolled.reader.refresh()
        return set(pq.read_table(rollups.load(rolled.reader, "inventory")[1])["service"].to_pylist())

    rolled.store.remove(Removal(services=("sim-coder",)))
    assert "sim-coder" in services()
    with closing(Upkeep(rolled.store, lambda news: None)):
        assert eventually(lambda: "sim-coder" not in services())


def test_short_scans_find_the_same_requests_and_findings(rolled, monkeypatch):
    def answers():
        listed = requests.list_requests(traffic.Traffic(rolled.reader), ["any_starved"]).rows["id"].tolist()
        found = analysis.doctor(rolled.reader)
        return listed, {(f.kind, f.subject, f.requests, f.since, f.until, f.example_id) for f in found}

    monkeypatch.setattr("lanescope_collector.store.freshness.LARGE_SPANS", 10**9)
    whole = answers()
    monkeypatch.setattr("lanescope_collector.store.freshness.LARGE_SPANS", 0)
    for module in (traffic, finding):
        monkeypatch.setattr(module, "DETAIL_REQUESTS", 20)
    assert len(list(traffic.Traffic(rolled.reader).widening_scopes())) > 2
    assert answers() == whole
