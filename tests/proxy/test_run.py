"""`lanescope run`, on programs that know nothing of it."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents.provider import provider
from tests.proxy.upstream import KEY, bare
from tests.servers import LANESCOPE, free_port, need

AGENT = """
from pydantic_ai import Agent

agent = Agent("openai-chat:gpt-5-mini", instructions="CANARY rules")

@agent.tool_plain
def read(path: str) -> str:
    return f"contents of {path} " + "CANARY " * 2000

print(agent.run_sync("CANARY task").output)
raise SystemExit(7)
"""


def start(filled, *command, url=None, **options):
    url = url or f"http://127.0.0.1:{free_port()}"
    environment = bare(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url, OPENAI_API_KEY=KEY)
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
    } | options
    return subprocess.Popen(
        [*LANESCOPE, "run", "--store", filled.path, "--", *command], env=environment, **options
    )


def test_an_agent_framework_is_recorded_and_summed_up(filled, tmp_path):
    (tmp_path / "reader.py").write_text(AGENT)
    with (
        provider() as server,
        start(filled, sys.executable, tmp_path / "reader.py", url=server.url) as process,
    ):
        out, summary = process.communicate(timeout=120)
    assert (process.returncode, out) == (7, "CANARY answer\n"), summary
    assert filled.one("SELECT service, calls, input_tokens FROM conversations") == (
        "reader",
        4,
        sum(server.counts),
    )
    assert all(
        words in summary
        for words in ("4 calls", "$0.00", "tool_result", "read ", "finding", "lanescope dashboard --store")
    )
    assert "CANARY" not in summary + filled.stored_text()


def test_the_openai_sdk_for_node(filled, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("node"), tmp_path / "node")
    subprocess.run(
        [need("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, check=True, capture_output=True
    )
    with provider() as server, start(filled, need("node"), folder / "ask.mjs", url=server.url) as process:
        assert process.communicate(timeout=120)[0].split() == list(map(str, server.counts))
    assert filled.rows("SELECT input_tokens FROM calls ORDER BY start_ns") == [
        (count,) for count in server.counts
    ]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 5), (signal.SIGTERM, 143)])
def test_signals_and_the_exit_status_pass_through(filled, number, status):
    program = "import signal, sys, time; signal.signal(2, lambda *_: sys.exit(5)); print(flush=True); time.sleep(99)"
    with start(filled, sys.executable, "-c", program) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert "saw no model call" in process.communicate(timeout=60)[1] and process.returncode == status


def test_the_program_has_the_terminal_and_a_missing_one_is_named(filled):
    ours, theirs = pty.openpty()
    with start(
        filled, sys.executable, "-c", "import sys; print(sys.stdin.isatty(), input())", stdin=theirs
    ) as process:
        os.write(ours, b"typed\n")
        assert process.communicate(timeout=60)[0] == "True typed\n"
    with start(filled, "no-such-program") as process:
        assert (
            "cannot run no-such-program" in process.communicate(timeout=60)[1] and process.returncode == 127
        )
