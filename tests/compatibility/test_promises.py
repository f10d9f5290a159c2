"""What a release offered keeps working, and what it stored keeps opening. Never rewrite format-1/."""

import json
import shutil
from decimal import Decimal
from pathlib import Path

from lanescope import Manifest, Policy, load_candidates, verify
from lanescope.spend import Ledger, RunBudget
from lanescope_collector import analysis
from lanescope_collector.store import health
from tests.compatibility.surface import surface
from tests.traces import Filled, span

HERE = Path(__file__).parent
STORED = HERE / "format-1"


def test_no_public_name_goes_away():
    assert set((HERE / "surface.txt").read_text().splitlines()) - surface() == set()


def test_a_policy_and_manifest_still_verify():
    manifest = Manifest.load(STORED / "manifest.json")
    verify(Policy.load(STORED / "policy.toml"), load_candidates(STORED / "candidates.json"), manifest)
    assert manifest.selected_tokens == 640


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
    assert (ledger.available("acme"), ledger.available("globex")) == (900, Decimal("2.25"))
    assert RunBudget.from_dict(json.loads((STORED / "run.json").read_text())).balance.available == 3580
