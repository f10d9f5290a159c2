"""Fifty-two real logs, against figures that were worked out apart from this code."""

import json

import pytest
from click.testing import CliRunner

from lanescope_cli.main import main
from lanescope_collector import analysis
from tests.builders import reference

FIGURES = {
    "calls": "count(*)",
    "subagent_calls": "count(parent_conversation)",
    "calls_with_usage": "count(input_tokens)",
    **{name: f"sum({name})" for name in ("input_tokens", "output_tokens", "input_cost_usd", "cost_usd")},
    **{name: f"sum({name})" for name in ("cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens")},
}
PI_SESSIONS = {"before-compaction": "ffae836b", "large-session": "d703a1a9"}


def test_calls_tokens_and_dollars_are_as_expected(real_logs):
    expected = json.loads(reference("agent_logs/expected.json").read_text())
    columns = ", ".join(f"{sql} AS {name}" for name, sql in FIGURES.items())
    rows = real_logs.reader.rows(f"SELECT conversation[:8] AS log, {columns} FROM calls GROUP BY 1")
    found = {row["log"]: row for row in rows}
    (found["claude_c"],) = real_logs.reader.rows(f"SELECT {columns} FROM calls WHERE service = 'claude-code'")
    assert len(found) == len(expected) == 53
    for path, figures in expected.items():
        name = path.rpartition("/")[2].partition(".")[0]
        row = found[PI_SESSIONS.get(name, name[:8])]
        assert {key: row[key] for key in figures} == pytest.approx(figures, abs=0.0001), path


def test_items_make_up_every_call_and_every_split_makes_up_the_bill(real_logs):
    real_logs.check_sums()
    bill = real_logs.one("SELECT sum(cost_usd), sum(input_tokens) FROM calls")
    for by in ("kind", "tool", "conversation", "model", "service", "tenant", "task", "day"):
        rows = analysis.cost(real_logs.reader, by=by)
        dollars = [row["cost_usd"] or 0 for row in rows]
        assert by == "day" or dollars == sorted(dollars, reverse=True)
        assert (sum(dollars), sum(row["input_tokens"] or 0 for row in rows)) == pytest.approx(bill), by


def test_each_item_is_stored_once_and_a_second_import_adds_nothing(real_logs):
    versions = [table.snapshot()[0] for table in real_logs.store.tables.values()]
    again = CliRunner().invoke(main, ["ingest", str(reference("agent_logs")), "--store", str(real_logs.path)])
    assert again.exit_code == 0
    assert "Stored 0 spans" in again.stderr
    assert again.stderr.count("torn") == 2
    assert [table.snapshot()[0] for table in real_logs.store.tables.values()] == versions
    nodes, distinct, mentions = real_logs.one(
        "SELECT count(*), count(DISTINCT node), (SELECT sum(item_count) FROM calls) FROM _nodes"
    )
    assert nodes == distinct < mentions / 30


def test_the_cache_model_agrees_with_the_providers(real_logs):
    pairs = """FROM (
        SELECT *, lag(input_tokens) OVER own AS before, epoch(time - lag(time) OVER own) AS pause,
            max(cache_write_1h_tokens) OVER own > 0 AS hourly
        FROM calls WHERE service = 'claude-code' AND parent_conversation IS NULL
        WINDOW own AS (PARTITION BY conversation ORDER BY start_ns)
    ) AS c LEFT JOIN cache_misses AS m USING (call_id)"""
    whole, blamed = real_logs.one(
        f"SELECT count(*), count(cause) {pairs} WHERE c.cache_read_tokens >= before - 20"
    )
    assert whole > 3000
    assert blamed < 0.002 * whole
    late = "before - c.cache_read_tokens > 10000 AND pause > if(hourly, 3600, 300) + 60"
    count, expired = real_logs.one(
        f"SELECT count(*), count(*) FILTER (cause = 'expired') {pairs} WHERE {late}"
    )
    assert count > 50
    assert expired >= 0.95 * count
    close = "abs(expected_read_tokens - cache_read_tokens) <= 0.02 * input_tokens"
    assert real_logs.one(f"SELECT avg(({close})::INT) FROM cache_reuse") >= 0.97
