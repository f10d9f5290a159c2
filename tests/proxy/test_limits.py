"""Limits bind under load, failures and missing usage, and the ledger agrees with the store."""

import http.client
import json
import sqlite3
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lanescope.spend import Ledger
from lanescope_collector import analysis
from tests import wire
from tests.provider import providing
from tests.proxy.upstream import proxying
from tests.servers import eventually

MODELS = {
    "openai_chat": "gpt-5-mini",
    "openai_responses": "own-model",
    "anthropic_messages": "claude-sonnet-4-5",
}
PRICES = "[prices.own-model]\ninput = 10\noutput = 40\ncache_read = 1\n"


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/spend.db"


def send(proxy, api="openai_chat", *, tokens=10, cap=100, headers=None, path=None, **more):
    body = wire.request(api, MODELS[api], [], task=wire.filler(tokens), cap=cap) | more
    response = proxy.open(path or wire.PATHS[api], body, {"x-lanescope-tenant": "acme"} | (headers or {}))
    response.text = response.read().decode()
    return response


def burst(count, work):
    with ThreadPoolExecutor(count) as pool:
        return Counter(pool.map(lambda _: work().status, range(count)))


def settled(ledger, tenant="acme"):
    return eventually(lambda: not ledger.balance(tenant).held and ledger.balance(tenant))


def test_a_burst_cannot_pass_a_limit_that_is_spent(filled, ledger_url):
    Ledger.open(ledger_url).set_limit("acme", tokens=1)
    with providing() as provider, proxying(filled, provider.url, "--ledger", ledger_url) as proxy:
        assert burst(60, lambda: send(proxy, tokens=20_000)) == {402: 60}
        for path in (
            "/v1/chat/%63ompletions",
            "/v1//chat/completions//",
            "/v1/Chat/./Completions",
            "/v1/batches",
        ):
            assert send(proxy, path=path).status == 402
    assert provider.seen == []


@pytest.mark.parametrize("cap", [None, 9000])
def test_calls_with_or_without_a_cap_overspend_by_one_at_most(filled, ledger_url, cap):
    ledger = Ledger.open(ledger_url)
    ledger.set_limit("acme", tokens=50_000)
    statuses = Counter()
    with (
        providing(words=9000, seconds=0.1) as provider,
        proxying(filled, provider.url, "--ledger", ledger_url) as proxy,
    ):
        while not statuses[402]:
            statuses += burst(40, lambda: send(proxy, cap=cap))
        spent = settled(ledger).spent
    assert statuses[429]
    assert spent == sum(counts["input"] + counts["output"] for counts in provider.billed)
    assert 40_000 < spent < 59_200
    assert filled.one("SELECT count(*) FROM spend WHERE outcome = 'refused'") == statuses[402]


@pytest.mark.parametrize("flags", [[], ["--fail-open"]])
def test_a_locked_ledger_gives_503_or_lets_calls_through_and_charges_them_afterwards(
    filled, url, tmp_path, flags
):
    ledger = Ledger.open(url)
    ledger.set_limit("acme", usd=100)
    other = sqlite3.connect(tmp_path / "spend.db", isolation_level=None)
    with providing() as provider, proxying(filled, provider.url, "--ledger", url, *flags) as proxy:
        assert proxy.open("/healthz", method="GET").status == 200
        other.execute("BEGIN IMMEDIATE")
        assert burst(20, lambda: send(proxy)) == {200 if flags else 503: 20}
        other.rollback()
    assert len(provider.seen) == 20 * len(flags)
    assert float(ledger.balance("acme").spent) == pytest.approx(
        filled.one("SELECT coalesce(sum(cost_usd), 0) FROM calls")
    )
    assert filled.one("SELECT count(*) FROM spend WHERE outcome = 'refused'") == 0


def test_missing_usage_is_estimated_from_what_was_sent_and_streamed(filled, url):
    ledger = Ledger.open(url)
    ledger.set_limit("acme", tokens=10**6)
    with providing(words=100) as provider, proxying(filled, provider.url, "--ledger", url) as proxy:
        provider.faults = [500] * 10
        assert [send(proxy, cap=32_000).status for _ in range(10)] == [500] * 10
        assert settled(ledger).spent == 0
        send(proxy, cap=32_000, stream=True)
        short = eventually(lambda: settled(ledger).spent)
        assert 150 < short < 500
        provider.faults = ["cut"]
        with pytest.raises(http.client.IncompleteRead):
            send(proxy, "anthropic_messages", tokens=100_000, cap=32_000, stream=True)
    assert 50 <= ledger.balance("acme").spent - short - provider.billed[-1]["input"] <= 120


def test_a_dollar_limit_goes_by_the_stores_prices_and_refuses_a_model_without_one(filled, url):
    ledger = Ledger.open(url)
    ledger.set_limit("acme", usd=1)
    with providing() as provider, proxying(filled, provider.url, "--ledger", url) as proxy:
        refusal = send(proxy, "openai_responses")
        assert refusal.status == 402
        assert "no known price" in refusal.text
        (filled.path / "models.toml").write_text(PRICES.replace("cache_read = 1", "cache_read = 10"))
        while send(proxy, "openai_responses", tokens=10_000).status != 402:
            pass
    assert 0.85 < ledger.balance("acme").spent <= 1.05


def test_a_conversation_has_a_budget_of_its_own_which_its_subagents_share(filled):
    def call(session, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return send(proxy, tokens=1000, headers={"x-claude-code-session-id": session} | named)

    def calls_until_refused(session, **headers):
        statuses = []
        while 402 not in statuses:
            statuses.append(call(session, **headers).status)
        return statuses.count(200)

    with providing() as provider, proxying(filled, provider.url, "--conversation-tokens", "4000") as proxy:
        assert calls_until_refused("one", x_lanescope_budget_tokens="1000000") == 3
        assert "conversation 'one' has spent" in call("one", x_claude_code_agent_id="helper").text
        assert calls_until_refused("two", x_lanescope_budget_tokens="2000") == 1
        assert call("two").status == 402
        assert call("three", x_lanescope_budget_usd="lots").status == 400
    assert {account for (account,) in filled.rows("SELECT account FROM spend WHERE scope = 'run'")} == {
        "one",
        "two",
    }


CALLS = st.fixed_dictionaries(
    {
        "api": st.sampled_from(list(MODELS)),
        "tokens": st.sampled_from([10, 3000]),
        "cap": st.sampled_from([None, 50, 4000]),
        "stream": st.booleans(),
        "fault": st.sampled_from(["", "", "400", "429", "500", "504", "no_usage", "cut", "reset", "hang_up"]),
    }
)


def test_the_ledger_and_the_cost_command_agree_whatever_goes_wrong(filled, ledger_url):
    (filled.path / "models.toml").write_text(PRICES)
    ledger = Ledger.open(ledger_url)
    sent = Counter()

    def attempt(tenant, api, tokens, cap, stream, fault):
        body = wire.request(api, MODELS[api], [], task=wire.filler(tokens), cap=cap) | {"stream": stream}
        response = proxy.open(
            wire.PATHS[api], json.dumps(body), {"x-lanescope-tenant": tenant, "x-fault": fault}
        )
        if fault != "hang_up":
            with suppress(http.client.IncompleteRead):
                response.read()
        response.hang_up()

    @settings(max_examples=25)
    @given(st.lists(CALLS, min_size=1, max_size=8), st.sampled_from(["tokens", "usd"]))
    def traffic(calls, unit):
        tenant = uuid.uuid4().hex
        ledger.set_limit(tenant, **{unit: 9_000_000})
        sent[tenant] = len(calls)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda call: attempt(tenant, **call), calls))

    with providing(words=200) as provider, proxying(filled, provider.url, "--ledger", ledger_url) as proxy:
        traffic()
    filled.reader.refresh()
    rows = analysis.cost(filled.reader, by="tenant")
    assert {row["tenant"]: row["calls"] for row in rows} == sent
    for row in rows:
        balance = ledger.balance(row["tenant"])
        tokens = (row["input_tokens"] or 0) + (row["output_tokens"] or 0)
        assert balance.held == 0
        assert float(balance.spent) == pytest.approx(
            tokens if balance.unit == "tokens" else row["cost_usd"] or 0, abs=1e-8
        )
    by_kind = sum(row["cost_usd"] for row in analysis.cost(filled.reader))
    assert by_kind == pytest.approx(sum(row["cost_usd"] or 0 for row in rows))
