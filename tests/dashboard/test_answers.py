"""What pages say about traffic that was made to mislead them."""

import re
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

import pytest

from lanescope import LanescopeError, Usage
from lanescope.spend import Ledger, RunBudget
from lanescope_cli.demo.simulator import simulate
from lanescope_cli.demo.workloads import Fault, Workload
from lanescope_collector import analysis
from lanescope_collector.analysis import Scope
from lanescope_collector.analysis.whatif.policy_text import to_toml
from lanescope_dashboard.state import packed
from tests.builders import candidates, policy, triage, triage_policy
from tests.claude import Claude, asking, history
from tests.traces import T0, chat, span


def answered(budgeter, offered, usage, model="m", **options):
    with budgeter.allocate(offered).call(provider="openai", model=model, **options) as call:
        call.record(usage)


def test_a_long_conversation_is_whole_and_truly_numbered(site, filled, app):
    budgeter = app.budgeter(policy(lanes={"conversation": {"max_tokens": 200, "order": "recent"}}))
    for number in range(1, 231):
        turns = [(f"t{n}", "conversation", 10) for n in range(number)]
        with suppress(LanescopeError):
            big = [("big", "tools", 5000, {"required": True})] * (number in (5, 100))
            budgeter.allocate(candidates(*turns, *big), conversation="c")
    filled.take(app, range(230))
    shown = site(filled.path)
    assert "230 requests" in shown.open("conversation", id="c", of="app")
    (chart,) = shown.charts()
    assert chart["layout"]["annotations"][0]["text"] == "History first cut at 21"


def test_both_allocations_of_a_trace_are_offered(site, filled, app):
    budgeter = app.budgeter(triage_policy())
    with app.provider.get_tracer("app").start_as_current_span("request") as parent:
        budgeter.allocate(triage())
        budgeter.allocate(triage()[:2])
    filled.take(app)
    shown = site(filled.path)
    assert "2 requests have this id" in shown.open("request", id=f"{parent.context.trace_id:032x}")
    fates = [shown.follow(f"{target}&candidate=screenshot") for target in shown.table("opens")["opens"]]
    assert "never offered" in fates[0]
    assert "was dropped" in fates[1]


def test_a_search_finds_failed_requests_parts_of_ids_and_conversations(site, demo):
    shown = site(demo.store.location.uri)
    failed = demo.rows("SELECT count(*) AS n FROM allocations WHERE error_candidate = 'attachment'")[0]["n"]
    assert f"{failed} requests" in shown.open("requests", q="attachment")
    assert set(shown.table("its_fate")["its_fate"]) == {"The request failed"}
    shown.open("requests", q="Warranty")
    assert {fate.partition(":")[0] for fate in shown.table("its_fate")["its_fate"]} == {"Sent", "Dropped"}
    calls = demo.rows("SELECT calls FROM conversations WHERE conversation = 'sim-coder-2'")[0]["calls"]
    assert "requests" in shown.open("requests", q="sim-coder-2", page="2")
    assert calls > 0
    assert "0 requests" in shown.open("requests", q="attachment", subset="any_starved")


def test_an_incident_keeps_its_start_and_stays_ongoing_in_a_range_inside_it(demo):
    whole = next(each for each in analysis.doctor(demo) if each.kind == "lane_starvation" and each.simulated)
    for hours in (1, 3, 5):
        scope = Scope(
            since=whole.since + timedelta(hours=10),
            until=whole.until - timedelta(hours=hours),
            services=(whole.service,),
        )
        (part,) = [each for each in analysis.doctor(demo, scope) if each.kind == whole.kind]
        assert part.ongoing
        assert abs(part.began - whole.since) < timedelta(minutes=30)


def test_failed_requests_stay_under_the_model_filter(demo):
    overflow = analysis.doctor(demo)[0]
    (model,) = demo.rows(f"SELECT DISTINCT model FROM calls WHERE service = '{overflow.service}'")
    again = analysis.doctor(demo, Scope(models=(model["model"],)))[0]
    assert again.kind == "required_overflow"
    assert again.requests == overflow.requests


def test_each_stretch_of_miscounting_is_told_with_its_dates(site, filled):
    faults = (
        Fault("counter_drift", size=1.2, start=0.2, end=0.4),
        Fault("framing_offset", size=600, start=0.7),
    )
    filled.add(
        simulate(Workload(service="s", requests=500, faults=faults), seed=1, start=1.79e9, seconds=7 * 86_400)
    )
    text = site(filled.path).open("token_error")
    assert "From 22 Sep" in text
    assert "1.20 tokens for each one" in text
    assert "Since 26 Sep" in text
    assert "more than predicted" in text
    last_day = Scope(until=datetime.fromtimestamp(1.79e9 + 7 * 86_400, UTC))
    found = {each.kind: each.ongoing for each in analysis.doctor(filled.reader, last_day)}
    assert found["counter_drift"] is False
    assert found["framing_offset"] is True


def test_dollars_that_leave_out_a_model_are_marked(site, filled):
    for model, size in (("claude-sonnet-4-5", 500), ("our-claude", 9000)):
        claude = Claude(model)
        for number in range(12):
            claude.send(asking(history(number, size=size, task=model)), 400 * number)
        filled.send(*claude.spans)
    text = site(filled.path).open("cache")
    assert "at least $" in text
    assert "of lost tokens" in text


def test_releases_are_compared_within_a_service(site, filled):
    for service, scale in (("small", 1), ("large", 5)):
        for release, requests, start in (("v1", 150 // scale, 1.79e9), ("v2", 30 * scale, 1.791e9)):
            workload = Workload(
                service=service,
                scale=scale,
                requests=requests,
                faults=(Fault("", policy={"release": release}),),
            )
            filled.add(simulate(workload, seed=release, start=start))
    rows = [row for row in analysis.compare(filled.reader, "v1", "v2") if row["figure"] == "selected_tokens"]
    assert [row["service"] for row in rows] == ["large", "small"]
    assert all(abs(row["difference"]) < 0.15 * row["first"] for row in rows)
    assert "In small" in site(filled.path).open("rollout", of="small")


def test_a_cut_answer_shows_only_a_lower_bound(site, filled, app):
    for _ in range(20):
        answered(
            app.budgeter(policy(reserves={"output": 1000})),
            triage(),
            Usage(input_tokens=900, output_tokens=1000, output_truncated=True),
        )
    filled.take(app)
    shown = site(filled.path)
    assert "cut 20 answers short" in shown.open("reserves")
    assert shown.table("advised")["advised"][0] == "More than 1,000"


def test_budgets_show_what_was_used_and_who_is_blocked(site, filled, app):
    ledger = Ledger.open("sqlite:///:memory:", registry=app.registry)
    ledger.set_limit("acme", tokens=2000)
    ledger.set_limit("tiny", usd="0.001")
    budgeter = app.budgeter(policy(), ledger=ledger)
    offered = candidates(("u", "conversation", 42))
    with ExitStack() as overlapping:
        for _ in range(10):
            overlapping.enter_context(
                budgeter.allocate(offered).call(provider="p", model="m", tenant="acme")
            ).record(Usage(input_tokens=20, output_tokens=5))
    with pytest.raises(LanescopeError):
        for _ in range(99):
            answered(budgeter, offered, Usage(input_tokens=42, output_tokens=90), "gpt-5-mini", tenant="tiny")
    for name in (42, *range(1000, 1510)):
        answered(budgeter, offered, Usage(input_tokens=20, output_tokens=5), run=RunBudget(500, id=name))
    filled.take(app)
    shown = site(filled.path)
    text = shown.open("budgets", run="42")
    assert "1 tenant is blocked: tiny." in text
    assert "Run 42: 1 step" in text
    assert "The first 500 of 511" in text
    assert shown.table("account")[["account", "spent", "budget"]].values.tolist() == [
        ["tiny", "$0.00095", "$0.0010"],
        ["acme", "250 tokens", "2,000 tokens"],
    ]
    assert shown.table("step")[["used", "left"]].values.tolist() == [["25 tokens", "475 tokens"]]


@pytest.mark.parametrize(
    ("page", "query", "says"),
    [
        (
            "overview",
            {"range": "Custom", "since": "2026-12-02T00:00", "until": "2026-12-01T00:00"},
            "From is not before To",
        ),
        ("overview", {"service": "nobody"}, "has no service 'nobody'"),
        ("cost", {"by": "colour"}, "is not among the choices"),
        ("requests", {"start": "yesterday"}, "is not a time"),
        ("requests", {"page": "-3"}, "is not a number"),
        ("requests", {"subset": "nonsense"}, "no set of requests"),
        ("budgets", {"run": "absent"}, "is not in the store"),
        ("what_if", {"target": "sim-search", "fix": "{"}, "cannot be applied"),
        ("sql", {"query": packed("SELECT 1 " * 99)[:-9]}, "was cut short"),
    ],
)
def test_a_value_that_cannot_be_used_gets_a_message(site, demo, page, query, says):
    text = site(demo.store.location.uri).open(page, **query)
    assert says in text
    assert "No findings" not in text


def test_a_span_from_the_future_leaves_the_pages_as_they_were(site, filled):
    filled.send(*(span(n, chat(100, gen_ai__request__model="gpt-4o"), at=n) for n in range(1, 9)))
    filled.send(
        span(99, chat(100), at=time.time() - T0 / 1e9 + 400 * 86_400),
        span(98, chat(100), at=(2**63 - T0) // 10**9 - 9),
    )
    shown = site(filled.path)
    for page in ("overview", "cost", "requests"):
        for query in ({}, {"range": "Last hour"}):
            assert "8 calls" in (text := shown.open(page, **query)) or "8 requests" in text


def test_lanes_names_the_service_and_totals_a_candidates_drops(site, demo):
    shown = site(demo.store.location.uri)
    (service,) = demo.rows(
        "SELECT service, lane FROM lane_usage WHERE starved GROUP BY 1, 2 ORDER BY count(*) DESC LIMIT 1"
    )
    (top,) = demo.rows(
        f"SELECT count(*) AS n FROM drops WHERE service = '{service['service']}' AND lane = '{service['lane']}' "
        "GROUP BY candidate_id ORDER BY 1 DESC LIMIT 1"
    )
    text = shown.open("lanes")
    assert f"lane of {service['service']} starved most" in text
    assert re.search(rf"lane of {service['service']} dropped '[^']+' {top['n']:,} times", text)


def test_a_policy_that_fails_every_request_is_warned_of_first(site, filled, app):
    for _ in range(5):
        app.budgeter(triage_policy()).allocate(triage())
    filled.take(app)
    shown = site(filled.path)
    bad = triage_policy().override({"lanes": {"instructions": {"max_tokens": 1}}})
    text = shown.open("what_if", **{"policy:app": packed(to_toml(bad))})
    assert text.index("5 requests that worked would fail") < text.index("Replayed")
    assert "0.0%" not in list(shown.table("figure")["after"])
