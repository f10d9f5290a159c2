"""The real Codex through each step of the README, on one store. Every figure is held to the provider's own bill."""

import json

import pytest
from click.testing import CliRunner

from lanescope_cli.main import main
from tests.proxy.test_agents import run_sealed

STEPS = 30
# Dollars a million tokens for the model that Codex asks for, from its maker's price list.
INPUT = 8
CACHE_READ = 0.4
OUTPUT = 40


def test_calls_and_dollars_equal_the_bill_at_every_step(filled, tmp_path):
    policy = tmp_path / "policy.toml"
    tuned = tmp_path / "tuned.toml"

    def lanescope(*arguments):
        done = CliRunner().invoke(main, [*map(str, arguments), "--store", str(filled.path)])
        assert done.exit_code == 0, done.output
        return done.stdout

    def work(store, *flags):
        """The bill grows with each run, and the agent's logs of all of them are read after each."""
        bill, _ = run_sealed(tmp_path, store, "codex", STEPS, *flags)
        lanescope("ingest", tmp_path / "home/.codex/sessions")
        input_usd = (
            sum((call["input"] - call["read"]) * INPUT + call["read"] * CACHE_READ for call in bill) / 1e6
        )
        output_usd = sum(call["output"] for call in bill) * OUTPUT / 1e6
        totals = filled.rows("SELECT service, count(*), sum(cost_usd) FROM calls GROUP BY 1")
        assert totals == [("codex", len(bill), pytest.approx(input_usd + output_usd))]
        if not policy.exists():
            lanescope("init", "--output", policy)
        replayed = json.loads(lanescope("replay", policy, "--format", "json"))
        assert replayed["requests"] == replayed["replayed"] == len(bill)
        assert replayed["recorded_input_cost_usd"] == pytest.approx(input_usd)
        assert replayed["before"]["input_cost_usd"] == pytest.approx(input_usd, rel=0.03)
        filled.check_sums()
        return bill

    work(None)
    work(filled.path)
    work(filled.path, "--policy", policy)
    assert "was in shadow" in (tmp_path / "stderr").read_text()
    proposal = json.loads(lanescope("tune", "--choice", "bold", "--output", tuned, "--format", "json"))
    assert proposal["searched"] + proposal["holdout"]["replayed"] == 3 * (STEPS + 1)
    bill = work(filled.path, "--policy", tuned, "--enforce")
    assert len(bill) == 4 * (STEPS + 1)
    assert bill[-1]["input"] < bill[STEPS]["input"]
    assert filled.rows("SELECT shadow, count(*) FROM allocations GROUP BY 1 ORDER BY 1") == [
        (False, STEPS + 1),
        (True, STEPS + 1),
    ]
