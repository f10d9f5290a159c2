"""Shadowing, enforcing and budgets, with the providers' own SDKs."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from lanescope.rollouts.following import PolicyFile
from lanescope.spend import Ledger
from lanescope_collector import analysis
from lanescope_collector.analysis.whatif.policy_text import to_toml
from lanescope_collector.proxy import recorder, running
from lanescope_collector.proxy.callers import Naming
from lanescope_collector.proxy.routes import Ports
from lanescope_collector.proxy.services import Rules
from tests import wire
from tests.agents.provider import chat
from tests.builders import starter
from tests.claude import Claude, asking, history
from tests.proxy.upstream import KEY, proxying, upstream

BILL = "SELECT sum(input_cost_usd) FROM calls"


def saved(tmp_path, rules):
    (tmp_path / "p.toml").write_text(to_toml(rules))
    return tmp_path / "p.toml"


def as_claude(server):
    claude = Claude()
    server.answer = lambda handler: handler.send(
        claude.answer(json.loads(handler.body), lasts=0) | {"type": "message", "content": []}
    )


def test_a_shadow_changes_nothing_and_enforcing_saves_what_its_replay_said(make_filled, tmp_path):
    rules = starter(clear={"when": "pays", "keep_steps": 3})
    own = {"model": "claude-sonnet-4-5", "max_tokens": 77, "metadata": {"user_id": "u"}, "new": [1]}
    requests = [json.dumps(asking(history(steps, size=8000), **own)).encode() for steps in range(40)]
    shadowed = make_filled()
    enforced = make_filled()
    with upstream() as server:
        for filled, flags in ((shadowed, []), (enforced, ["--enforce"])):
            as_claude(server)
            with proxying(filled, server.url, "--policy", saved(tmp_path, rules), *flags) as proxy:
                for (
                    body
                ) in requests:  # Each is read to its end, or the next would overlap it and miss the cache.
                    answer = proxy.open("/v1/messages", body, {"anthropic-beta": "b"})
                    assert answer.status == 200
                    assert answer.read()
    assert [each.body for each in server.seen[:40]] == requests
    last = json.loads(server.seen[-1].body)
    assert own.items() <= last.items()
    assert "Cleared to save room" in str(last)
    assert server.seen[-1].headers["anthropic-beta"] == "b"
    facts = "SELECT count(*), bool_and(shadow), max(cleared_candidates) > 20 FROM allocations"
    assert shadowed.one(facts) == (40, True, True)
    assert enforced.one(facts) == (40, False, True)
    assert enforced.one("SELECT count(*), max(calls) FROM conversations") == (1, 40)
    predicted = analysis.replay(shadowed.reader, rules).after["input_cost_usd"]
    assert enforced.one(BILL) == pytest.approx(predicted, rel=0.12)
    assert enforced.one(BILL) < 0.8 * shadowed.one(BILL)


def test_a_request_that_cannot_be_fitted_or_whose_edit_is_refused_goes_out_as_it_came(filled, tmp_path):
    rules = starter(lanes={"instructions": {"max_tokens": 100}})
    with (
        upstream() as server,
        proxying(filled, server.url, "--policy", saved(tmp_path, rules), "--enforce") as proxy,
    ):
        server.answer = lambda handler: handler.send({}, 400 if b"cache_control" in handler.body else 200)
        bodies = [
            asking(history(1), marker=None),
            asking(history(1), "Short.", None),
            {"messages": history(1)[2:]},
        ]
        for body in bodies:
            sent = json.dumps(body | {"model": "claude-sonnet-4-5", "max_tokens": 5}, indent=2).encode()
            assert proxy.open("/v1/messages", sent).status == 200
            assert server.seen[-1].body == sent
        assert (
            'requests_total{outcome="unfitted"} 3.0' in proxy.open("/metrics", method="GET").read().decode()
        )
    assert len(server.seen) == 4
    assert filled.one("SELECT count(*), count(error) FROM calls") == (4, 1)
    assert filled.one("SELECT count(*), count(error) FROM allocations WHERE NOT superseded") == (3, 3)
    findings = [each for each in analysis.doctor(filled.reader) if "1 request" in each.message]
    assert all("went out unfitted" in each.message for each in findings)
    assert sorted((each.kind, each.subject) for each in findings) == [
        ("required_overflow", "system"),
        ("unfitted_requests", "edit_refused"),
        ("unfitted_requests", "unpaired_tool_result"),
    ]


def test_a_request_that_the_provider_refuses_on_its_own_account_is_not_blamed_on_the_policy(filled, tmp_path):
    body = asking(history(60), model="claude-sonnet-4-5", max_tokens=5)
    rules = saved(tmp_path, starter(window=20_000))
    with upstream() as server, proxying(filled, server.url, "--policy", rules, "--enforce") as proxy:
        for message, attempts in (("prompt is too long", 1), ("temperature: out of range", 2)):
            server.seen.clear()
            server.answer = lambda handler, error={"error": {"message": message}}: handler.send(error, 400)
            response = proxy.open("/v1/messages", body)
            assert response.status == 400
            assert len(server.seen) == attempts
            assert message in response.read().decode()
    assert filled.one("SELECT count(*), count(error) FROM allocations") == (2, 0)


def test_a_burst_of_long_requests_is_all_fitted(filled, tmp_path):
    def send(number):
        steps = [wire.tool_step("openai_chat", f"c{number}_{step}", wire.filler(40)) for step in range(600)]
        return proxy.open("/v1/chat/completions", wire.request("openai_chat", "gpt-5-mini", steps)).status

    rules = saved(tmp_path, starter("gpt-5-mini", 20_000))
    with upstream() as server, proxying(filled, server.url, "--policy", rules, "--enforce") as proxy:
        server.answer = lambda handler: handler.send(wire.usage("openai_chat", 15_000))
        with ThreadPoolExecutor(30) as pool:
            assert list(pool.map(send, range(30))) == [200] * 30
    assert [len(json.loads(each.body)["messages"]) < 600 for each in server.seen] == [True] * 30
    assert filled.one("SELECT count(*), count(allocation_id) FROM calls") == (30, 30)


def test_past_the_length_of_its_queue_the_proxy_answers_what_sdks_retry(filled, monkeypatch, tmp_path):
    policy_file = tmp_path / "policy.json"
    policy_file.write_text(json.dumps(starter("gpt-5-mini").to_dict()))
    monkeypatch.setattr(recorder, "MAX_QUEUED_FITS", 0)
    monkeypatch.setattr(running, "SWITCH_SECONDS", sys.getswitchinterval())
    with upstream() as server:
        server.answer = lambda handler: handler.send(chat("c", None, 10, 0))
        ports = Ports({"openai": server.url})
        client = openai.OpenAI(base_url=f"{ports.to_either(0)}/v1", api_key=KEY, max_retries=1)
        rules = Rules(PolicyFile(policy_file, shadow=False))
        with (
            running.running(ports, rules, Naming(default_service="app"), store=str(filled.path)) as relay,
            pytest.raises(openai.InternalServerError, match="too many requests are waiting"),
        ):
            client.chat.completions.create(model="gpt-5-mini", messages=[{"role": "user", "content": "Hi."}])
    assert relay.counts["overloaded"] == 2
    assert server.seen == []


def test_a_tenant_past_its_limit_is_refused_in_the_providers_shape_and_not_retried(filled, tmp_path):
    ledger = Ledger.open(url := f"sqlite:///{tmp_path}/spend.db")
    ledger.set_limit("acme", tokens=1100)
    options = {"api_key": KEY, "default_headers": {"x-lanescope-tenant": "acme"}, "max_retries": 3}
    hello = {"model": "gpt-5-mini", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello."}]}
    with upstream() as server, proxying(filled, server.url, "--ledger", url) as proxy:
        server.answer = lambda handler: handler.send(chat("c", None, 1000, 0))
        client = openai.OpenAI(base_url=f"{proxy.url}/v1", **options)
        client.chat.completions.create(**hello)
        assert proxy.rows("SELECT used FROM spend") == [(1020,)]
        with pytest.raises(openai.APIStatusError, match="has spent 1,020 tokens") as refusal:
            client.chat.completions.create(**hello)
        with pytest.raises(anthropic.APIStatusError, match="billing_error"):
            anthropic.Anthropic(base_url=proxy.url, **options).messages.create(**hello)
        assert refusal.value.code == "insufficient_quota"
        assert len(server.seen) == 1
        client.chat.completions.create(**hello, extra_headers={"x-lanescope-tenant": "no-limit"})
    assert filled.one("SELECT count(*) FROM calls") == 2


def test_the_real_sdks_against_a_real_server(filled, base_url):
    hello = {"model": "smollm2", "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 4}
    with proxying(filled, base_url) as proxy:
        first = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=KEY)
        second = anthropic.Anthropic(base_url=proxy.url, api_key=KEY)
        counts = [first.chat.completions.create(**hello).usage.prompt_tokens]
        counts += [
            list(first.chat.completions.create(**hello, stream=True, stream_options={"include_usage": True}))[
                -1
            ].usage.prompt_tokens
        ]
        counts += [
            first.responses.create(
                model="smollm2", input="Say hello.", max_output_tokens=4
            ).usage.input_tokens
        ]
        counts += [
            list(first.responses.create(model="smollm2", input="Hi.", max_output_tokens=4, stream=True))[
                -1
            ].response.usage.input_tokens
        ]
        with second.messages.stream(**hello) as stream:
            messages = [stream.get_final_message(), second.messages.create(**hello)]
        counts += [each.usage.input_tokens + (each.usage.cache_read_input_tokens or 0) for each in messages]
    assert filled.rows("SELECT input_tokens, item_count, error, cost_usd FROM calls ORDER BY start_ns") == [
        (n, 1, None, None) for n in counts
    ]
