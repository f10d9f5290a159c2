"""`lanescope run`, on programs that know nothing of it."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.agents.provider import provider
from tests.proxy.upstream import KEY, bare, proxying, upstream
from tests.servers import LANESCOPE, eventually, free_port, need

AGENT = """
from pydantic_ai import Agent

agent = Agent("openai-chat:gpt-5-mini", instructions="CANARY rules")

@agent.tool_plain
def read(path: str) -> str:
    return f"contents of {path} " + "CANARY " * 2000

print(agent.run_sync("CANARY task").output)
raise SystemExit(7)
"""


def start(filled, *command, url=None, flags=(), **options):
    url = url or f"http://127.0.0.1:{free_port()}"
    environment = bare(OPENAI_BASE_URL=f"{url}/v1", ANTHROPIC_BASE_URL=url, OPENAI_API_KEY=KEY)
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
    } | options
    return subprocess.Popen(
        [*LANESCOPE, "run", "--store", filled.path, *flags, "--", *command], env=environment, **options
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


def test_the_openai_sdk_for_node(filled, node_programs):
    with (
        provider() as server,
        start(filled, need("node"), node_programs / "ask.mjs", url=server.url) as process,
    ):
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
        assert "saw no model call" in process.communicate(timeout=60)[1]
        assert process.returncode == status


def test_the_program_has_the_terminal_and_a_missing_one_is_named(filled):
    ours, theirs = pty.openpty()
    with start(
        filled, sys.executable, "-c", "import sys; print(sys.stdin.isatty(), input())", stdin=theirs
    ) as process:
        os.write(ours, b"typed\n")
        assert process.communicate(timeout=60)[0] == "True typed\n"
    with start(filled, "no-such-program") as process:
        assert "cannot run no-such-program" in process.communicate(timeout=60)[1]
        assert process.returncode == 127


CALLER = """
import json, os, sys, urllib.request
body = json.dumps({"model": "gpt-5-mini", "messages": [{"role": "user", "content": "Hello."}]}).encode()
print(flush=True)
input()
for _ in range(int(sys.argv[1])):
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
print(flush=True)
input()
"""


def calling(filled, calls, url, *flags):
    process = start(
        filled, sys.executable, "-c", CALLER, str(calls), url=url, flags=flags, stdin=subprocess.PIPE
    )
    process.stdout.readline()
    return process


def make_the_calls(process):
    process.stdin.write("\n")
    process.stdin.flush()
    process.stdout.readline()


def test_two_runs_at_once_each_sum_up_their_own_calls(filled):
    with (
        provider() as server,
        calling(filled, 30, server.url) as first,
        calling(filled, 2, server.url) as second,
    ):
        make_the_calls(first)
        assert "lanescope: 30 calls" in first.communicate("\n", timeout=120)[1]
        make_the_calls(second)
        tokens = sum(server.counts[-2:])
        assert f"lanescope: 2 calls, {tokens} input tokens" in second.communicate("\n", timeout=120)[1]


def test_a_collector_that_refuses_is_said_to_have_got_nothing(filled):
    with provider() as server, upstream() as collector:
        collector.answer = lambda handler: handler.send({}, 401)
        url = collector.url.replace("//", "//me:CANARY@")
        with calling(filled, 5, server.url, "--collector", url) as process:
            make_the_calls(process)
            said = process.communicate("\n", timeout=120)[1]
    assert f"relayed 5 calls, but nothing was delivered to {collector.url}" in said
    assert "CANARY" not in said


def test_a_closed_terminal_loses_no_call(filled):
    with provider() as server, calling(filled, 13, server.url) as process:
        make_the_calls(process)
        os.killpg(process.pid, signal.SIGHUP)
        process.stderr.close()
        assert process.wait(60) == 128 + signal.SIGHUP
    assert filled.one("SELECT count(*) FROM calls") == 13


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR2, signal.SIGKILL])
def test_the_proxy_stores_its_calls_on_any_signal_and_without_one(filled, number):
    with provider() as server, proxying(filled, server.url) as proxy:
        for _ in range(13):
            proxy.open("/v1/chat/completions", {"model": "gpt-5-mini", "messages": []}).read()
        if number == signal.SIGKILL:
            eventually(lambda: filled.one("SELECT count(*) FROM spans") == 13)
        proxy.process.send_signal(number)
        assert proxy.process.wait(60) == (-number if number == signal.SIGKILL else 0)
    assert filled.one("SELECT count(*) FROM calls") == 13
