"""What a budget tells its user: balances, refusals, a run's outcome and spans."""

import asyncio
import sqlite3
import threading
from decimal import Decimal

import pytest

from lanescope import LanescopeError
from lanescope.spend import Balance, BudgetExhausted, Ledger, RunBudget
from tests.builders import candidates, policy


@pytest.fixture
def ledger(tmp_path, app):
    return Ledger.open(f"sqlite:///{tmp_path}/spend.db", tracer_provider=app.provider, registry=app.registry)


def spend_spans(app, *names):
    spans = (span.attributes for span in app.spans() if span.name == "lanescope.spend")
    holds = [attributes for attributes in spans if attributes["lanescope.outcome"] != "limit_changed"]
    return [tuple(attributes.get(f"lanescope.{name}") for name in names) for attributes in holds]


@pytest.mark.parametrize(("unit", "one", "stored"), [("tokens", 1, 1), ("usd", Decimal("0.01"), 10**7)])
def test_a_refusal_says_what_was_spent_what_was_needed_and_what_would_do(ledger, app, unit, one, stored):
    ledger.set_limit("acme", period="month", **{unit: 100 * one})
    ledger.reserve("acme", **{unit: 40 * one}).settle(30 * one)
    open_hold = ledger.reserve("acme", **{unit: 20 * one})
    assert ledger.balance("acme") == Balance(unit, "month", 100 * one, 20 * one, 30 * one, 50 * one)
    with pytest.raises(BudgetExhausted) as caught:
        ledger.reserve("acme", **{unit: 55 * one})
    refusal = caught.value
    assert refusal.code == "budget_exhausted"
    assert refusal.scope == "tenant"
    assert refusal.account == "acme"
    assert [refusal.limit, refusal.spent, refusal.available, refusal.needed] == [
        n * one for n in (100, 30, 50, 55)
    ]
    assert f"--{unit} {105 * one}`" in str(refusal)
    ledger.reserve("acme", **{unit: one}).release()
    open_hold.release()
    assert spend_spans(app, "scope", "account", "outcome", "budget", "available", "held")[1:3] == [
        ("tenant", "acme", "refused", 100 * stored, 50 * stored, 55 * stored),
        ("tenant", "acme", "settled", 100 * stored, 50 * stored, stored),
    ]
    assert ledger.tenants() == ["acme"]


@pytest.mark.parametrize(
    ("tenant", "period", "code"),
    [("", "day", "unknown_tenant"), (7, "day", "unknown_tenant"), ("a", "week", "invalid_amount")],
)
def test_a_wrong_tenant_or_period_sets_no_limit(ledger, tenant, period, code):
    with pytest.raises(LanescopeError) as caught:
        ledger.set_limit(tenant, tokens=1, period=period)
    assert caught.value.code == code
    assert ledger.tenants() == []


def test_a_hold_that_arrives_after_its_task_was_cancelled_is_released(ledger, app, tmp_path):
    ledger.set_limit("acme", usd="1")
    other = sqlite3.connect(tmp_path / "spend.db", isolation_level=None, check_same_thread=False)
    assert other.execute("PRAGMA journal_mode").fetchone() == ("wal",)

    async def cancel_while_waiting():
        other.execute("BEGIN IMMEDIATE")
        task = asyncio.create_task(ledger.areserve("acme", usd="0.25"))
        await asyncio.sleep(0)
        task.cancel()
        threading.Timer(0.05, other.rollback).start()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_while_waiting())
    assert ledger.balance("acme").available == 1
    assert spend_spans(app, "held", "used") == [(250_000_000, 0)]


def test_a_run_in_dollars_is_raised_saved_and_completed():
    run = RunBudget(usd="0.10", id="job")
    with run:
        run.reserve(usd="0.25")
    assert "run 'job'" in run.outcome.message
    assert "run.set_limit(usd='0.25')" in run.outcome.message
    with pytest.raises(LanescopeError, match="is in usd"):
        run.set_limit(tokens=5)
    run.set_limit(usd="0.25")
    with RunBudget.from_dict(run.to_dict()) as resumed:
        resumed.reserve(usd="0.25").settle("0.2")
        resumed.result = "done"
    outcome = resumed.outcome
    assert resumed.id == "job"
    assert outcome.status == "completed"
    assert outcome.result == "done"
    assert outcome.spent == Decimal("0.2")


def test_a_run_swallows_a_task_groups_exhaustion_and_no_other_error():
    with pytest.raises(BudgetExhausted) as caught:
        RunBudget(1).reserve(tokens=2)
    with RunBudget(1) as run:
        raise ExceptionGroup("steps", [caught.value])
    assert run.outcome.status == "exhausted"
    with pytest.raises(ExceptionGroup), run:
        raise ExceptionGroup("steps", [caught.value, OSError()])
    assert run.outcome is None


def test_a_runs_hold_is_a_span(app):
    context = app.budgeter(policy()).allocate(candidates(("u", "conversation", 500)))
    with context.call(provider="p", model="m", run=RunBudget(900, id="job")):
        pass
    columns = ("scope", "account", "outcome", "unit", "budget", "available", "held")
    assert spend_spans(app, *columns) == [("run", "job", "settled", "tokens", 900, 900, 600)]
