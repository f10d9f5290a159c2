"""A large store's ways of staying quick, forced on for a small one."""

import json
import shutil
from datetime import timedelta

import pandas as pd
import pytest
from click.testing import CliRunner

from lanescope_cli.main import main
from lanescope_collector import analysis, connect
from lanescope_collector.analysis import conversations, costs, prepared
from lanescope_collector.analysis.findings.run import examine
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import observed, trials
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.derived.rollups import update_answers
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.ingest.shapes import read_otlp
from lanescope_collector.store import reader
from lanescope_collector.store.rewrite import Removal
from lanescope_collector.store.store import PREPARED
from lanescope_dashboard import data
from tests.dashboard.site import Site
from tests.traces import Filled, chat, request, span


@pytest.fixture(scope="module")
def worked_out(demo, tmp_path_factory):
    path = shutil.copytree(demo.store.location.uri, tmp_path_factory.mktemp("prepared") / "store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepared, "MIN_SPANS", 1)
        update_answers(connect(path))
    return path


@pytest.fixture
def large(worked_out, tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "MIN_SPANS", 1)
    return Filled(shutil.copytree(worked_out, tmp_path / "store"))


def test_prepared_answers_equal_fresh_ones_and_need_no_query(large, monkeypatch):
    def answers(traffic):
        findings = examine(traffic)
        stale = next(each for each in findings if each.kind == "stale_results")
        fix = trials.tested_fix(trials.affected(traffic, stale), stale)
        return findings, fix, conversations.listed(traffic), costs.dearest_items(traffic)

    fresh, ready = answers(Traffic(large.reader)), Traffic(large.reader, prepared=prepared.load(large.reader))
    monkeypatch.setattr(large.reader, "batches", None)
    kept = answers(ready)
    assert kept[:2] == fresh[:2] and ready.prepared.as_of is None
    for pair in zip(kept[2:], fresh[2:], strict=True):
        pd.testing.assert_frame_equal(*pair)


def test_pages_use_older_answers_and_say_so_but_commands_never_do(large, monkeypatch):
    large.send(*(span(n, chat(10, gen_ai__request__model="unheard-of"), trace=n) for n in range(1, 200)))
    assert "app" in {each.service for each in analysis.doctor(large.reader)}
    monkeypatch.setattr(observed.Conversations, "compare", None)
    page = Site(large.path, monkeypatch).open("overview")
    assert "Stale results" in page and "may be as of" in page and "Telemetry gap: app" not in page
    monkeypatch.setattr(prepared, "MAX_AGE_MS", 0)
    assert prepared.load(large.reader) is None


def test_an_open_dashboard_takes_up_newer_answers_though_no_span_arrives(large, monkeypatch):
    monkeypatch.setattr(data, "HOLD_SECONDS", 0)
    large.send(span(1, chat(10)))
    shown = Site(large.path, monkeypatch)
    assert "may be as of" in shown.open("budgets")
    prepared.Preparing(large.reader).save()
    assert "may be as of" not in shown.open("budgets")


def test_answers_that_were_begun_before_a_removal_are_not_kept(large):
    preparing = prepared.Preparing(large.reader)
    large.store.remove(Removal(services=("sim-coder",)))
    preparing.save()
    assert not (large.path / PREPARED).exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda filled: filled.store.remove(Removal(services=("sim-coder",))),
        lambda filled: (filled.path / "models.toml").write_text("[prices.m]\ninput = 9\noutput = 9\n"),
        lambda filled: (filled.path / PREPARED).write_bytes((filled.path / PREPARED).read_bytes()[:-9]),
    ],
    ids=["removal", "prices", "damage"],
)
def test_answers_that_may_be_wrong_are_passed_over(large, change):
    assert prepared.load(large.reader)
    change(large)
    large.reader.refresh()
    assert prepared.load(large.reader) is None


def test_ingest_prepares_them_and_clears_away_rollups_of_format_1(filled, tmp_path, monkeypatch):
    monkeypatch.setattr(prepared, "MIN_SPANS", 1)
    monkeypatch.setattr("lanescope_collector.analysis.rollups.MIN_SPANS", 1)
    filled.store.location.replace("rollups/inventory.parquet", b"old")
    given = json.dumps(request(span(1, chat(5))))
    assert CliRunner().invoke(main, ["ingest", "-", "--store", str(filled.path)], given).exit_code == 0
    filled.reader.refresh()
    assert prepared.load(filled.reader).as_of is None and not list(filled.path.glob("rollups/*.parquet"))


def test_a_reader_trails_a_deriver_only_while_that_keeps_up(filled, monkeypatch):
    def seen(may_trail=1):
        trailing = reader.DuckDbReader(filled.store, may_trail=may_trail)
        return trailing.trailing, trailing.rows("SELECT count(*) AS calls FROM calls")[0]["calls"]

    filled.send(span(1, chat(5)))
    importer = Importer(filled.store)
    importer.add(*read_otlp(request(span(2, chat(5), trace=2))))
    importer.finish()
    assert (seen(), seen(may_trail=3)) == ((True, 1), (False, 2))
    with monkeypatch.context() as patch:
        patch.setattr(reader, "TRAIL", timedelta(0))
        assert seen() == (False, 2)
    Deriver(filled.store).catch_up()
    assert seen() == (False, 2)
