"""What the Budgets page and `doctor` say of each tenant and run, and the filters by tenant and task."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from click.testing import CliRunner

from lanescope import Usage
from lanescope.spend import BudgetExhausted, Ledger, RunBudget
from lanescope_cli.main import main
from lanescope_collector import analysis
from lanescope_collector.analysis.spending import budgets
from lanescope_collector.analysis.traffic import Traffic
from tests.builders import candidates, policy
from tests.dashboard.site import PAGES

PROMPT = candidates(
    ("u", "conversation", 300, {"required": True}), ("big", "evidence", 5000)
)  # A hold of 400.


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/spend.db"


@pytest.fixture
def ledger(url, app):
    return Ledger.open(url, tracer_provider=app.provider)


@pytest.fixture
def call(app, ledger):
    budgeter = app.budgeter(policy(), ledger=ledger)

    def make(tokens=400, **scope):
        with (
            suppress(BudgetExhausted),
            budgeter.scope(**scope),
            budgeter.allocate(PROMPT).call(provider="openai", model="gpt-5-mini") as opened,
        ):
            opened.record(Usage(input_tokens=tokens, output_tokens=0, cache_read_tokens=0))

    return make


def states(filled, scope="tenant"):
    filled.reader.refresh()
    rows = budgets.accounts(Traffic(filled.reader), scope)
    return sorted(zip(rows["account"], rows["state"], strict=True))


def lanescope(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_each_tenant_has_the_state_that_its_next_call_would_meet(filled, app, ledger, url, call, site):
    ledger.set_limit("*", tokens=500)
    ledger.set_limit("busy", tokens=500)
    ledger.set_limit("near", tokens=10_000)
    call(920, tenant="over")
    call(8500, tenant="near")
    for tenant in ("raised", "raised", "default", "default"):
        call(tenant=tenant)
    with ledger.reserve("busy", tokens=300) as hold:
        call(tenant="busy")
        hold.release()
    yesterday = Ledger.open(url, tracer_provider=app.provider, clock=lambda: time.time() - 86_400)
    yesterday.set_limit("daily", tokens=10, period="day")
    yesterday.reserve("daily", tokens=1).settle(50)
    filled.take(app)
    options = ["--ledger", url, "--store", filled.path]
    assert lanescope("budget", "set", "raised", "--tokens", 5000, *options).exit_code == 0
    assert states(filled) == [
        ("busy", "ok"),
        ("daily", "period over"),
        ("default", "out of budget"),
        ("near", "near limit"),
        ("over", "out of budget"),
        ("raised", "ok"),
    ]
    assert "2 tenants are blocked" in site(filled.path).open("budgets")
    messages = {finding.kind: finding.message for finding in analysis.doctor(filled.reader)}
    assert messages["tenant_blocked"] == "2 tenants are blocked: over (184% spent), default (80% spent)."
    assert messages["tenant_near_limit"] == "1 tenant is past 80% of the limit: near (85% spent)."

    lanescope("budget", "set", "*", "--tokens", 900, *options)
    assert {("default", "ok"), ("over", "out of budget"), ("near", "near limit")} < set(states(filled))
    assert "takes the limit of '*'" in lanescope("budget", "remove", "near", *options).output
    assert ("near", "out of budget") in states(filled)
    lanescope("budget", "remove", "*", *options)
    assert {("near", "no limit"), ("over", "no limit"), ("raised", "ok")} < set(states(filled))
    assert "no limit of its own" in lanescope("budget", "remove", "near", *options).output


def test_runs_are_told_apart_and_show_a_refusal_by_their_tenant(filled, app, ledger, call, site):
    ledger.set_limit("acme", tokens=500)
    first = RunBudget(10**6, id="job")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: call(run=first), range(80)))
    call(run=RunBudget.from_dict(first.to_dict()))
    second = RunBudget(10**6, id="job")
    call(run=second, tenant="acme")
    call(run=second, tenant="acme")
    filled.take(app)
    assert states(filled, "run") == [("job", "ok"), ("job", "stopped")]
    shown = site(filled.path)
    assert "Run job: 2 steps." in shown.open("budgets")
    assert list(shown.table("step")["outcome"]) == ["Settled", "Stopped"]
    traffic = Traffic(filled.reader)
    earlier = budgets.accounts(traffic, "run")["run"].min()
    assert "Run job: 81 steps." in shown.open("budgets", run="job", started=str(earlier))
    assert budgets.run_steps(traffic, "job", int(earlier))["left"].is_monotonic_decreasing


def test_commands_and_pages_filter_by_tenant_and_task(filled, app, ledger, call, site):
    ledger.set_limit("*", tokens=10**6)
    for tenant, task in [("acme", "sort"), ("acme", "sum"), ("o'hare", "sum"), (None, None)]:
        call(tenant=tenant, task=task, conversation=f"{tenant}-{task}")
    filled.take(app)
    assert filled.rows("SELECT tenant, count(*) FROM drops GROUP BY 1 ORDER BY 1") == [
        ("acme", 2),
        ("o'hare", 1),
        (None, 1),
    ]
    for command in ("cost", "doctor", "cache", "reserves", "token-error"):
        result = lanescope(command, "--store", filled.path, "--tenant", "o'hare", "--task", "sum")
        assert result.exit_code == 0, result.output
    assert "for 2 calls" in lanescope("cost", "--store", filled.path, "--task", "sum").output
    assert "It has: acme, o'hare." in lanescope("cost", "--store", filled.path, "--tenant", "akme").output
    shown = site(filled.path)
    texts = {page: shown.open(page, tenant="acme", task="sum") for page in PAGES}
    assert "1 call cost" in texts["overview"]
    assert "o'hare" not in "".join(texts.values())
    assert "acme-sort" not in str(shown.open("conversations", task="sum") + str(shown.tables()))
