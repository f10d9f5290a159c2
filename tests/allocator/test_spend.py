import asyncio
import itertools
import multiprocessing
import os
import pickle
import sqlite3
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from openai import APIConnectionError, OpenAI

from lanescope import LanescopeError, Usage
from lanescope.spend import BudgetExhausted, Ledger, Price, RunBudget
from lanescope.telemetry.tenants import STATES
from tests.builders import Words, candidates, policy
from tests.servers import eventually, free_port

DAY = 86_400
PROMPT = candidates(("u", "conversation", 500, {"required": True}))  # With the output reserve, a hold of 600.


@pytest.fixture
def url(ledger_url):
    return ledger_url


@pytest.fixture
def ledger(url):
    opened = Ledger.open(url)
    opened.set_limit("acme", tokens=1000)
    return opened


def contend(url, barrier):
    ledger = Ledger.open(url)
    barrier.wait()
    try:
        hold = ledger.reserve("acme", tokens=300)
    except BudgetExhausted:
        hold = None
    barrier.wait()
    if hold:
        hold.settle(100)
    return hold is not None


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_exactly_three_of_ten_holds_are_admitted(url, ledger, kind):
    spawn = multiprocessing.get_context("forkserver")
    spawn.set_forkserver_preload([__name__])
    pool = ThreadPoolExecutor(10) if kind == "threads" else ProcessPoolExecutor(10, spawn)
    with spawn.Manager() as manager, pool:
        assert sum(pool.map(contend, [url] * 10, [manager.Barrier(10, timeout=120)] * 10)) == 3
    assert ledger.available("acme") == 700


def test_a_cancelled_task_is_charged_what_is_known(ledger, app):
    async def work(started):
        async with (
            app.budgeter(policy(), ledger=ledger)
            .allocate(PROMPT)
            .call(provider="p", model="m", tenant="acme") as call
        ):
            assert ledger.balance("acme").held == 600
            call.record(Usage(input_tokens=140, output_tokens=10))
            started.set()
            await asyncio.sleep(60)

    async def cancel():
        task = asyncio.create_task(work(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())
    assert ledger.balance("acme").held == 0
    assert ledger.available("acme") == 850


def hold_and_die(url):
    Ledger.open(url, clock=lambda: 0).reserve("acme", tokens=600)
    os._exit(9)


def test_a_dead_processes_hold_expires(url, ledger):
    process = multiprocessing.get_context("spawn").Process(target=hold_and_die, args=(url,))
    process.start()
    process.join()
    assert [Ledger.open(url, clock=lambda now=now: now).available("acme") for now in (599, 600)] == [
        400,
        1000,
    ]


def test_a_late_settlement_is_charged_once_and_can_overdraw(url, ledger):
    now = [0]
    timed = Ledger.open(url, clock=lambda: now[0])
    late = timed.reserve("acme", tokens=600)
    now[0] = 1000
    timed.reserve("acme", tokens=1000).settle(1000)
    late.settle(150)
    late.settle(999)
    assert timed.available("acme") == -150


def test_a_hold_settles_in_the_period_that_it_was_made_in(url):
    now = [DAY - 1]
    ledger = Ledger.open(url, clock=lambda: now[0])
    ledger.set_limit("acme", usd="0.30", period="day")
    holds = [ledger.reserve("acme", usd=Decimal("0.1")) for _ in range(3)]
    now[0] = DAY
    holds[0].settle("0.05")
    assert ledger.available("acme") == Decimal("0.3")
    now[0] = DAY - 1
    assert ledger.available("acme") == Decimal("0.05")


def test_an_unsettled_block_is_charged_whole_and_a_released_one_nothing(ledger):
    async def work():
        async with await ledger.areserve("acme", tokens=200):
            pass

    with pytest.raises(OSError), ledger.reserve("acme", tokens=100):
        raise OSError
    asyncio.run(work())
    with ledger.reserve("acme", tokens=400) as hold:
        hold.release()
    assert ledger.available("acme") == 700


def test_available_held_and_spent_always_add_up(url):
    names = itertools.count()

    class Books(RuleBasedStateMachine):
        holds = Bundle("holds")

        def __init__(self):
            super().__init__()
            self.now = 0
            self.limit = 1000
            self.spent = 0
            self.open = {}
            self.tenant = f"t{next(names)}"
            self.ledger = Ledger.open(url, hold_seconds=10, clock=lambda: self.now)
            self.ledger.set_limit(self.tenant, tokens=self.limit)

        def held(self):
            return sum(hold.amount for hold, made in self.open.items() if made + 10 > self.now)

        @rule(target=holds, tokens=st.integers(0, 600))
        def reserve(self, tokens):
            if tokens > self.limit - self.held() - self.spent:
                with pytest.raises(BudgetExhausted):
                    self.ledger.reserve(self.tenant, tokens=tokens)
                return None
            self.open[hold := self.ledger.reserve(self.tenant, tokens=tokens)] = self.now
            return hold

        @rule(hold=holds, tokens=st.integers(0, 700))
        def settle(self, hold, tokens):
            if hold:
                hold.settle(tokens)
                self.spent += 0 if self.open.pop(hold, None) is None else tokens

        @rule(seconds=st.integers(1, 10), limit=st.integers(0, 3000))
        def later(self, seconds, limit):
            self.now = self.now + seconds
            self.limit = limit
            self.ledger.set_limit(self.tenant, tokens=limit)

        @invariant()
        def adds_up(self):
            found = self.ledger.balance(self.tenant)
            assert found.held == self.held()
            assert found.spent == self.spent
            assert found.available + found.held + found.spent == self.limit

    run_state_machine_as_test(Books, settings=settings(max_examples=25, stateful_step_count=25))


def test_bad_input_changes_no_balance(ledger, app):
    ledger.set_limit("paid", usd=5)
    unpriced = (
        app.budgeter(policy(), ledger=ledger)
        .allocate(PROMPT)
        .call(provider="p", model="home-made", tenant="paid")
    )
    attempts = {
        lambda: ledger.reserve("acme", tokens=-1): "invalid_amount",
        lambda: ledger.reserve("acme", usd="1"): "invalid_amount",
        lambda: ledger.reserve("paid", usd=0.1): "invalid_amount",
        lambda: ledger.reserve("paid", usd="NaN"): "invalid_amount",
        lambda: ledger.balance("nobody"): "unknown_tenant",
        lambda: ledger.remove_limit("nobody"): "unknown_tenant",
        unpriced.__enter__: "unknown_price",
    }
    for attempt, code in attempts.items():
        with pytest.raises(LanescopeError) as caught:
            attempt()
        assert caught.value.code == code
    assert ledger.available("acme") == 1000
    assert ledger.available("paid") == 5


def test_a_damaged_foreign_or_newer_file_is_refused_untouched(tmp_path):
    (tmp_path / "noise.db").write_bytes(b"not a database" * 100)
    sqlite3.connect(tmp_path / "foreign.db").execute("CREATE TABLE mine (x)")
    Ledger.open(f"sqlite:///{tmp_path}/newer.db").close()
    newer = sqlite3.connect(tmp_path / "newer.db")
    newer.execute("PRAGMA user_version = 2")
    newer.close()
    for name in ("noise.db", "foreign.db", "newer.db"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(LanescopeError, match=name) as caught:
            Ledger.open(f"sqlite:///{tmp_path / name}")
        assert caught.value.code == "ledger_damaged"
        assert (tmp_path / name).read_bytes() == before


def test_an_unreachable_ledger_refuses_unless_told_to_let_calls_through():
    address = f"redis://:hunter2@127.0.0.1:{free_port()}/0"
    with pytest.raises(LanescopeError) as caught:
        Ledger.open(address).reserve("acme", tokens=1)
    assert caught.value.code == "ledger_unavailable"
    assert "hunter2" not in str(caught.value)
    with Ledger.open(address, fail_open=True).reserve("acme", tokens=1) as hold:
        assert hold.amount == 1


def test_a_call_is_charged_what_it_reported_before_it_was_cut_and_nothing_if_never_sent(ledger, app):
    context = app.budgeter(policy(), ledger=ledger, counter=Words()).fit("w " * 100)
    client = OpenAI(base_url=f"http://127.0.0.1:{free_port()}", api_key="k", max_retries=0)
    with pytest.raises(KeyError), context.call(provider="p", model="m", tenant="acme"):
        raise KeyError("before rendering")
    with pytest.raises(APIConnectionError), context.call(provider="p", model="m", tenant="acme"):
        client.chat.completions.create(model="m", **context.openai_chat())
    assert ledger.available("acme") == 1000
    with context.call(provider="p", model="m", tenant="acme") as call:
        next(
            call.stream(
                [{"type": "message_start", "message": {"usage": {"input_tokens": 5, "output_tokens": 1}}}]
            )
        )
    assert ledger.available("acme") == 995


def test_money_is_charged_exactly_at_the_models_price(url, app):
    ledger = Ledger.open(url, prices={"m": Price(Decimal(3), Decimal(15), cache_read=Decimal("0.3"))})
    ledger.set_limit("acme", usd=1)
    with (
        app.budgeter(policy(), ledger=ledger)
        .allocate(PROMPT)
        .call(provider="p", model="m", tenant="acme") as call
    ):
        assert ledger.balance("acme").held == Decimal("0.003")
        call.record(Usage(input_tokens=500, cache_read_tokens=400, output_tokens=10))
    assert ledger.balance("acme").spent == Decimal("0.00057")


def test_a_quantile_hold_is_smaller_and_its_overshoot_is_recorded(url, app):
    ledger = Ledger.open(url, output_quantile=0.9)
    ledger.set_limit("acme", tokens=10**6)
    context = app.budgeter(policy(), ledger=ledger).allocate(PROMPT)
    for output in [10] * 20 + [90]:
        with context.call(provider="p", model="m", tenant="acme") as call:
            call.record(Usage(input_tokens=500, output_tokens=output))
    assert [app.spans()[-1].attributes[f"lanescope.{key}"] for key in ("held", "used")] == [510, 590]
    assert app.registry.get_sample_value("lanescope_budget_overshoots_total", {"scope": "tenant"}) == 1


def test_a_tenants_refusal_releases_the_runs_hold(ledger, app):
    ledger.set_limit("acme", tokens=599)
    run = RunBudget(5000)
    call = (
        app.budgeter(policy(), ledger=ledger)
        .allocate(PROMPT)
        .call(provider="p", model="m", run=run, tenant="acme")
    )
    with pytest.raises(BudgetExhausted, match="--tokens 600"), call:
        pass
    assert run.balance.available == 5000


def test_a_run_ends_with_its_partial_result_and_resumes(app):
    context = app.budgeter(policy()).allocate(PROMPT)
    with RunBudget(2000) as run:
        for number in itertools.count():
            with context.call(provider="p", model="m", run=run) as call:
                call.record(Usage(input_tokens=500, output_tokens=20))
            run.result = number
    assert run.outcome.status == "exhausted"
    assert run.outcome.result == 2
    assert run.outcome.spent == 1560
    assert run.outcome.needed == 600
    assert "set_limit(tokens=2160)" in run.outcome.message
    resumed = RunBudget.from_dict(run.to_dict())
    resumed.set_limit(tokens=2160)
    resumed.reserve(tokens=600)
    assert pickle.loads(pickle.dumps(resumed)).balance.spent == 2160


def test_parallel_steps_cannot_overspend_a_run():
    async def step(run):
        async with run.reserve(tokens=300):
            await asyncio.sleep(0)

    async def fan_out(run):
        async with asyncio.TaskGroup() as group:
            for _ in range(10):
                group.create_task(step(run))

    with RunBudget(1000) as run:
        asyncio.run(fan_out(run))
    assert run.outcome.status == "exhausted"
    assert run.balance.spent == 900
    assert run.balance.held == 0


def test_the_hold_grows_to_what_is_rendered_inside_the_block(ledger, app):
    context = app.budgeter(policy(), ledger=ledger, counter=Words()).fit("w " * 100)
    with context.call(provider="p", model="m", tenant="acme") as call:
        context.openai_chat(n=3, response_format={"description": "w " * 49})
        assert ledger.balance("acme").held == 450
        call.not_sent()
    with pytest.raises(BudgetExhausted), context.call(provider="p", model="m", tenant="acme"):
        context.openai_chat(n=20)
    assert ledger.available("acme") == 1000
    assert [span.attributes.get("lanescope.outcome") for span in app.spans()[1:]] == ["settled", "refused"]


def test_rendering_inside_an_async_block_is_refused_as_under_with(ledger, app):
    context = app.budgeter(policy(), ledger=ledger, counter=Words()).fit("w " * 100)

    async def work():
        async with context.call(provider="p", model="m", tenant="acme"):
            context.openai_chat(n=20)

    with pytest.raises(BudgetExhausted):
        asyncio.run(work())
    assert ledger.available("acme") == 1000


def test_a_tenant_without_a_limit_takes_the_default_or_else_passes_and_is_recorded(ledger, app):
    context = app.budgeter(policy(), ledger=ledger).allocate(PROMPT)

    def call(tenant):
        with context.call(provider="p", model="m", tenant=tenant) as opened:
            opened.record(Usage(input_tokens=500, output_tokens=20))

    call("new:one")
    assert app.spans()[-1].attributes["lanescope.tenant"] == "new:one"
    ledger.set_limit("*", tokens=700, period="day")
    call("new:one")
    call("other")
    with pytest.raises(BudgetExhausted, match="new:one"):
        call("new:one")
    assert ledger.tenants() == ["*", "acme", "new:one", "other"]
    assert ledger.balance("acme").limit == 1000
    ledger.remove_limit("acme")
    assert ledger.balance("acme").limit == 700
    ledger.remove_limit("*")
    call("new:one")
    assert ledger.tenants() == []


def test_a_charge_that_the_ledger_cannot_take_is_made_when_it_is_back(tmp_path):
    ledger = Ledger.open(f"sqlite:///{tmp_path}/spend.db", timeout=0.1, fail_open=True)
    ledger.set_limit("acme", tokens=1000)
    checked = ledger.reserve("acme", tokens=300)
    other = sqlite3.connect(tmp_path / "spend.db", isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    checked.settle(200)
    ledger.reserve("acme", tokens=5000).settle(30)
    other.rollback()
    assert eventually(lambda: ledger.balance("acme").spent == 230)
    assert ledger.balance("acme").held == 0


def test_prices_can_come_from_a_stores_file(tmp_path, app):
    (tmp_path / "models.toml").write_text("[prices.m]\ninput = 1000\noutput = 0\n")
    ledger = Ledger.open("sqlite:///:memory:", prices=tmp_path / "models.toml")
    ledger.set_limit("acme", usd="0.4")
    context = app.budgeter(policy(), ledger=ledger).allocate(PROMPT)
    with (
        pytest.raises(BudgetExhausted, match=r"needs \$0.5"),
        context.call(provider="p", model="m", tenant="acme"),
    ):
        pass


def test_the_gauge_counts_tenants_that_are_blocked_or_near_their_limits(app):
    ledger = Ledger.open("sqlite:///:memory:", registry=app.registry)
    ledger.set_limit("*", tokens=100)

    def counts():
        return [
            app.registry.get_sample_value("lanescope_budget_tenants", {"state": state}) for state in STATES
        ]

    for tenant, used in {"calm": 10, "near": 85, "over": 120, "refused": 50}.items():
        ledger.reserve(tenant, tokens=1).settle(used)
    with pytest.raises(BudgetExhausted):
        ledger.reserve("refused", tokens=60)
    assert counts() == [2, 1]
    ledger.set_limit("over", tokens=1000)
    assert counts() == [1, 1]
    ledger.set_limit("*", tokens=1000)
    assert counts() == [0, 0]
