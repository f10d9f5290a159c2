"""The host comes first: forks, exits, the event loop and odd strings. Budgets charge what was spent."""

import asyncio
import os
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import httpx
import openai
import pytest
import redis
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from prometheus_client import generate_latest

from lanescope import Usage
from lanescope.spend import BudgetExhausted, Ledger
from tests.builders import ROOT, candidates, policy, starter
from tests.servers import eventually, free_port, need, running, serving

PROMPT = candidates(("u", "conversation", 500))
START = """
import os, sys, time
from lanescope import Budgeter, Policy, export_to_collector
from tests.builders import policy, triage
provider = export_to_collector(sys.argv[1], service="app")
budgeter = Budgeter(policy())
"""


def program(text, url, **options):
    return subprocess.run(
        [sys.executable, "-c", START + text, url],
        cwd=ROOT,
        check=True,
        text=True,
        capture_output=True,
        timeout=120,
        **options,
    )


def test_a_backlog_larger_than_any_one_request_is_all_stored_and_a_forked_child_sends_its_own(filled):
    with serving(filled.path) as server:
        program(
            """
tracer, padding = provider.get_tracer("t"), "x" * 225_000
budgeter.allocate(triage(), conversation="parent")
if not (child := os.fork()):
    budgeter.allocate(triage(), conversation="child")
    sys.exit()
for _ in range(512):
    tracer.start_span("large", attributes={"text": padding}).end()
assert os.waitpid(child, 0)[1] == 0
""",
            server.url,
        )
    assert filled.rows("SELECT conversation FROM allocations ORDER BY 1") == [("child",), ("parent",)]
    assert filled.one("SELECT count(*) FROM spans") == 514


@pytest.mark.parametrize("hung", [False, True])
def test_an_exit_gives_up_on_a_collector_that_is_down_or_hung(hung):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1] if hung else free_port()
        done = program("budgeter.allocate(triage())", f"http://127.0.0.1:{port}")
    assert "the collector is not answering, so 1 spans may be lost" in done.stderr


# Python warns of a fork beside other threads, which is the very case under test.
@pytest.mark.filterwarnings("ignore:This process")
def test_a_child_works_though_other_threads_were_using_the_ledger_at_the_fork(tmp_path, app):
    ledger = Ledger.open(f"sqlite:///{tmp_path}/spend.db")
    stop = threading.Event()
    ledger.set_limit("acme", tokens=10**12)
    budgeter = app.budgeter(policy(), ledger=ledger)
    made = []

    def call():
        with budgeter.allocate(PROMPT).call(provider="p", model="m", tenant="acme") as one:
            one.record(Usage(input_tokens=1, output_tokens=0))
        made.append(1)

    def work():
        while not stop.wait(0.001):
            call()

    (thread := threading.Thread(target=work)).start()
    try:
        for _ in range(20):
            if not (child := os.fork()):
                try:
                    call()
                    os._exit(0)
                finally:
                    os._exit(1)
            assert (
                eventually(lambda child=child: (ended := os.waitpid(child, os.WNOHANG))[0] and ended)[1] == 0
            )
    finally:
        stop.set()
        thread.join()
    assert ledger.balance("acme").spent == len(made) + 20


def test_the_event_loop_runs_while_the_ledger_is_busy(tmp_path, app):
    ledger = Ledger.open(f"sqlite:///{tmp_path}/spend.db")
    ledger.set_limit("acme", tokens=10**6)
    other = sqlite3.connect(tmp_path / "spend.db", isolation_level=None)

    async def work():
        context = app.budgeter(starter(), ledger=ledger).fit("Hello.")
        async with context.call(provider="anthropic", model="claude-sonnet-4-5", tenant="acme") as call:
            other.execute("BEGIN IMMEDIATE")
            asyncio.get_running_loop().call_later(
                0.2, other.rollback
            )  # Only a loop that runs can free the ledger.
            context.anthropic_messages(max_tokens=30_000)
            call.record(Usage(input_tokens=9, output_tokens=1))

    asyncio.run(work())
    assert ledger.balance("acme").spent == 10


def test_odd_strings_leave_the_hosts_scrape_and_export_working(app):
    odd = 'a\ud800\0\n"b'
    with (
        app.budgeter(starter())
        .fit("Hi.", conversation=odd, task=odd, model=odd)
        .call(provider=odd, model=odd) as call
    ):
        call.record({"model": odd, "id": odd, "usage": {"input_tokens": 5, "output_tokens": 1}})
        call.score(1, name=odd)
    assert b"lanescope_calls_total{" in generate_latest(app.registry)
    assert encode_spans(app.spans()).SerializeToString().count(b"a?\0") >= 4


@pytest.mark.parametrize(
    ("status", "charged"), [(400, 0), (401, 0), (429, 0), (529, 0), (408, 600), (504, 600), (None, 600)]
)
def test_a_refused_request_costs_nothing_and_an_unknown_cost_is_marked(filled, app, status, charged):
    ledger = Ledger.open("sqlite:///:memory:")
    ledger.set_limit("acme", tokens=1000)
    context = app.budgeter(policy(), ledger=ledger).allocate(PROMPT)
    with suppress(openai.APIError), context.call(provider="p", model="m", tenant="acme") as call:
        if status:
            raise openai.APIStatusError(
                "no", response=httpx.Response(status, request=httpx.Request("POST", "http://a")), body=None
            )
        call.record({"choices": []})
    filled.take(app)
    assert filled.one("SELECT used, estimated FROM spend") == (charged, bool(charged))
    assert ledger.balance("acme").spent == charged


def redis_server(folder, port, *flags):
    command = [need("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", "", *flags]
    return running(command, port, cwd=folder, stdout=subprocess.DEVNULL)


def test_redis_restarts_empty_or_from_an_earlier_snapshot(tmp_path):
    url = f"redis://127.0.0.1:{(port := free_port())}/0"
    ledger = Ledger.open(url, fail_open=True)
    with redis_server(tmp_path, port):
        ledger.set_limit("acme", tokens=1000)
    with redis_server(tmp_path, port):
        ledger.reserve("acme", tokens=10**6).settle(5)
        ledger.set_limit("acme", tokens=1000)
        redis.Redis.from_url(url).save()
        hold = ledger.reserve("acme", tokens=300)
    with redis_server(tmp_path, port):
        eventually(lambda: not redis.Redis.from_url(url).info()["loading"])
        hold.settle(200)
        assert ledger.available("acme") == 800


def test_a_redis_cluster_holds_the_limit_whatever_a_hosts_clock_says_and_old_periods_expire(tmp_path):
    ports = [free_port() for _ in range(4)]
    with ExitStack() as servers:
        clients = [redis.Redis("127.0.0.1", port) for port in ports[:2]]
        for port, bus, client, slots in zip(
            ports, ports[2:], clients, ((0, 8000), (8001, 16383)), strict=False
        ):
            flags = [
                "--cluster-enabled",
                "yes",
                "--cluster-port",
                str(bus),
                "--cluster-config-file",
                f"{port}.conf",
            ]
            servers.enter_context(redis_server(tmp_path, port, *flags))
            client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
        clients[0].execute_command("CLUSTER MEET", "127.0.0.1", ports[1], ports[3])
        eventually(
            lambda: all(client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for client in clients)
        )
        url = f"redis://127.0.0.1:{ports[0]}"
        right = Ledger.open(url)
        fast = Ledger.open(url, clock=lambda: time.time() + 700)
        for tenant in ("a", "b}{", "c", "d"):
            right.set_limit(tenant, tokens=100, period="day")
            hold = right.reserve(tenant, tokens=100)
            with pytest.raises(BudgetExhausted):
                fast.reserve(tenant, tokens=100)
            hold.settle(60)
            assert fast.available(tenant) == 40
        lifetimes = [client.ttl(key) for client in clients for key in client.keys("*account*")]
        assert len(lifetimes) == 4
        assert min(lifetimes) > 31 * 86_400
