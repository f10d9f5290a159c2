"""The real Codex and pi under `run`, where they can reach nothing but a scripted provider on loopback."""

import json
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from lanescope.content.stand_ins import MARKER
from lanescope_collector.analysis.whatif.policy_text import to_toml
from tests.builders import reference, starter
from tests.servers import LANESCOPE, need

TASK = "count the parcels"
AGENTS = {
    "codex": ["codex", "exec", "--skip-git-repo-check", "-s", "danger-full-access", TASK],
    "pi": ["pi", "--provider", "anthropic", "--model", "claude-sonnet-4-5", "-p", TASK],
}
# Each window holds the agent's tools and instructions, one whole result, and a few cleared steps.
POLICIES = {
    "codex": starter("gpt-6.3-astra", 18_500, reserves={"output": 500}),
    "pi": starter("claude-sonnet-4-5", 8400),
}


def run_sealed(folder, store, agent, steps, *flags):
    """The provider's bill, and each request that it got. With no `store`, the agent runs without lanescope."""
    tools = reference("../tools")
    need("ip")
    need("npm")
    # Its first run installs the agents, which two workers must not do at once.
    with FileLock(Path(tempfile.gettempdir()) / "lanescope-agents.lock"):
        subprocess.run(["bash", tools / "sealed", folder, "true"], check=True)
    provider = shlex.join(map(str, [tools / "scripted-provider", 9000, folder / "bill.jsonl", steps]))
    proxy = [*LANESCOPE, "run", "--store", store, *flags, "--"] if store else []
    command = shlex.join(map(str, [*proxy, *AGENTS[agent]]))
    listening = "until (: </dev/tcp/127.0.0.1/9000) 2>/dev/null; do sleep 0.1; done"
    script = f"python3 {provider} & {listening}; {command}; status=$?; kill $!; exit $status"
    sealed = ["bash", tools / "sealed", folder, "bash", "-c", script]
    ran = subprocess.run(sealed, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr[-2000:]
    assert "Done." in ran.stdout, ran.stderr[-2000:]
    (folder / "stderr").write_text(ran.stderr)
    bill = [json.loads(line) for line in (folder / "bill.jsonl").read_text().splitlines()]
    return bill, [json.loads(path.read_text()) for path in sorted(folder.glob("bill.*.json"))]


def tools_of(request):
    return request.get("tools") or request["input"][0]["tools"]


@pytest.mark.parametrize("agent", AGENTS)
def test_every_call_is_recorded_with_its_tools_and_named_as_in_the_agents_log(make_filled, tmp_path, agent):
    filled = make_filled()
    logged = make_filled()
    bill, _ = run_sealed(tmp_path, filled.path, agent, 3)
    calls = "SELECT input_tokens, cache_read_tokens, service, conversation FROM calls ORDER BY start_ns"
    assert [row[:2] for row in filled.rows(calls)] == [(call["input"], call["read"]) for call in bill]
    (log,) = (tmp_path / "home").glob(".*/**/sessions/**/*.jsonl")
    logged.read(log.read_text(), log.name)
    assert filled.rows(calls) == logged.rows(calls)
    assert len(bill) == 4
    assert filled.one("SELECT sum(unseen_tokens) / sum(input_tokens) FROM calls") < 0.02
    schemas = "SELECT tool FROM items WHERE kind = 'tool_schema' ORDER BY 1"
    assert {"exec", "bash"} & {tool for (tool,) in filled.rows(schemas)}
    if agent == "codex":
        assert filled.prompts() == logged.prompts()


@pytest.mark.parametrize("agent", AGENTS)
def test_an_enforced_agent_finishes_with_its_tools_and_its_task(filled, tmp_path, agent):
    (tmp_path / "policy.toml").write_text(to_toml(POLICIES[agent]))
    bill, requests = run_sealed(
        tmp_path, filled.path, agent, 16, "--policy", tmp_path / "policy.toml", "--enforce"
    )
    texts = list(map(json.dumps, requests))
    assert len(bill) == 17
    assert all(TASK in text for text in texts)
    assert all(tools_of(request) == tools_of(requests[0]) for request in requests)
    assert any("Cleared to save room" in text for text in texts)
    assert any(MARKER in text for text in texts)
    assert filled.one("SELECT count(*), count(error) FROM allocations") == (17, 0)
