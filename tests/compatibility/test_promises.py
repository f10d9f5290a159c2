"""What a release stored keeps opening. Never rewrite a format folder."""

import json
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from lanescope import Manifest, Policy, Rollout, load_candidates, verify
from lanescope.spend import Ledger, RunBudget
from lanescope_collector import analysis
from lanescope_collector.store import health
from tests.traces import Filled, span

HERE = Path(__file__).parent
STORED = HERE / "format-1"


def test_a_policy_and_manifest_still_verify():
    manifest = Manifest.load(STORED / "manifest.json")
    verify(Policy.load(STORED / "policy.toml"), load_candidates(STORED / "candidates.json"), manifest)
    assert manifest.selected_tokens == 640


@pytest.mark.parametrize("name", ["left-out", "false"])
def test_a_manifest_verifies_however_its_policy_spelled_keep_first_user(name):
    stored = HERE / "keep-first-user"
    manifest = Manifest.load(stored / f"{name}.manifest.json")
    verify(Policy.load(stored / f"{name}.toml"), load_candidates(HERE / "format-2/candidates.json"), manifest)


def test_a_manifest_with_a_history_allowance_still_verifies():
    stored = HERE / "history-allowance"
    rules = Policy.load(stored / "policy.json")
    verify(rules, load_candidates(HERE / "format-2/candidates.json"), Manifest.load(stored / "manifest.json"))
    assert rules.learned.history_allowance > 0


def test_a_store_opens_whole_and_takes_more(tmp_path):
    filled = Filled(shutil.copytree(STORED / "store", tmp_path / "store"))
    assert health.check(filled.store) == []
    assert filled.one(
        "SELECT count(*), sum(input_tokens), (SELECT count(*) FROM cache_reuse) FROM calls"
    ) == (2, 1400, 2)
    assert analysis.explain(filled.reader, Manifest.load(STORED / "manifest.json").manifest_sha256).verified
    assert filled.send(span(1)).stored == 1


def test_a_ledger_and_a_saved_run_keep_their_balances(tmp_path):
    ledger = Ledger.open(f"sqlite:///{shutil.copy(STORED / 'ledger.sqlite', tmp_path)}")
    assert ledger.available("acme") == 900
    assert ledger.available("globex") == Decimal("2.25")
    assert RunBudget.from_dict(json.loads((STORED / "run.json").read_text())).balance.available == 3580


def test_a_history_and_a_store_of_format_2_still_verify_and_open(tmp_path):
    stored = HERE / "format-2"
    manifest = Manifest.load(stored / "manifest.json")
    verify(Policy.load(stored / "policy.toml"), load_candidates(stored / "candidates.json"), manifest)
    assert manifest.allocator_release == "greedy-2"
    assert any(each.cleared for each in manifest.decisions)
    filled = Filled(shutil.copytree(stored / "store", tmp_path / "store"))
    assert health.check(filled.store) == []
    assert filled.one("SELECT count(*), count(item_count) FROM calls") == (8, 8)
    assert analysis.explain(filled.reader, manifest.manifest_sha256).verified
    assert filled.send(span(1)).stored == 1
    filled.check_sums()


def test_a_rollout_a_saved_run_and_a_store_of_format_3_still_open(tmp_path):
    stored = HERE / "format-3"
    assert RunBudget.from_dict(json.loads((stored / "run.json").read_text())).balance.available == 987_168
    filled = Filled(shutil.copytree(stored / "store", tmp_path / "store"))
    assert health.check(filled.store) == []
    assert filled.send(span(1)).stored == 1
    assert filled.rows("SELECT shadow, count(*) FROM savings GROUP BY 1 ORDER BY 1") == [
        (False, 5),
        (True, 1),
    ]
    # A rollout that is under way keeps its id, and each conversation its arm.
    stage = Rollout(stored / "rollout.toml").stage
    for conversation, *recorded in filled.rows(
        "SELECT conversation, arm, rollout_id FROM calls WHERE arm IS NOT NULL"
    ):
        assert [stage.assign(conversation).arm, stage.rollout_id] == recorded
