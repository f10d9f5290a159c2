"""Unmodified agents under the real instrumentors, through a real collector."""

import shutil
import subprocess
from pathlib import Path

import pytest

from lanescope_collector import analysis
from tests.servers import eventually, missing, need

# These two record no tool schemas.
WITHOUT_SCHEMAS = ["otel", "anthropic_sdk"]
WITH_SCHEMAS = [
    "openllmetry",
    "openinference_responses",
    "openinference_anthropic",
    "langgraph",
    "pydantic_ai",
]


def check(collector, name, counts):
    filled = collector.filled
    own = f"WHERE service = '{name}'"
    eventually(lambda: filled.one(f"SELECT count(item_count) FROM calls {own}") == len(counts))
    assert [
        tokens for (tokens,) in filled.rows(f"SELECT input_tokens FROM calls {own} ORDER BY start_ns")
    ] == counts
    steps = len(counts) - 1
    kinds = {"system": 1, "user": 1, "tool_call": steps, "tool_result": steps, "unseen": 1}
    assert dict(filled.rows(f"SELECT kind, count(*) FROM items {own} GROUP BY 1")) == kinds | (
        {} if name in WITHOUT_SCHEMAS else {"tool_schema": 1}
    )
    assert filled.one(f"SELECT calls FROM conversations {own}") == len(counts)
    results = f"SELECT DISTINCT tool, tool_call_id[:5] FROM items {own} AND kind = 'tool_result'"
    assert filled.rows(results) == [("read", "call_")]
    filled.check_sums()
    assert "CANARY" not in filled.stored_text()


@pytest.mark.parametrize("name", WITH_SCHEMAS + WITHOUT_SCHEMAS)
def test_an_agents_items_are_found_and_its_text_is_not_kept(collector, name):
    check(collector, name, collector.run(name))
    size = f"SELECT max(tokens) FROM items WHERE service = '{name}' AND kind = 'tool_result'"
    assert collector.filled.one(size) == pytest.approx(700 * 12 / 4, rel=0.05)


def test_usage_and_items_outlive_the_sdks_limit_on_attributes(collector):
    check(collector, "openinference", collector.run("openinference", steps=34, words=20))
    assert collector.filled.one("SELECT count(gap) FROM calls") == 0


def diagnosis(collector, name, calls):
    judged = f"SELECT count(item_count) FROM calls WHERE service = '{name}'"
    eventually(lambda: collector.filled.one(judged) == calls)
    found = analysis.doctor(collector.filled.reader, analysis.Scope(services=(name,)))
    return [(each.kind, each.subject) for each in found if each.severity != "info"]


def test_a_time_in_the_system_prompt_is_found(collector):
    calls = len(collector.run("langgraph_with_a_clock", steps=12))
    assert diagnosis(collector, "langgraph_with_a_clock", calls) == [("prefix_break", "system")]


def test_an_agent_that_never_caches_and_then_overflows_is_found(collector):
    calls = len(collector.run("growing", steps=99, window=199_000, words=5000)) + 1
    assert diagnosis(collector, "growing", calls) == [
        ("context_overflow", "claude-sonnet-4-5"),
        ("cache_unused", "claude-sonnet-4-5"),
    ]


def test_the_vercel_sdk(collector, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("vercel"), tmp_path / "agent")
    if subprocess.run([need("npm"), "install", "--no-audit", "--no-fund", "--silent"], cwd=folder).returncode:
        missing("the Vercel AI SDK")
    check(collector, "vercel", collector.run("vercel", [need("node"), folder / "agent.cjs"]))
