"""Each page at the edges, where a sentence is most easily false."""

import re

import pytest

from lanescope import LanescopeError, Usage
from lanescope.spend import RunBudget
from lanescope_collector.store import freshness
from lanescope_dashboard.widgets import EMPTY
from tests.builders import candidates, policy
from tests.dashboard.site import PAGES
from tests.traces import chat, span

FILTERED_PAGES = [name for name in PAGES if name not in ("sql", "add_data")]


def lead(shown):
    return " ".join(
        each.proto.body for each in shown.elements("html") if 'class="ls-text ls-lead"' in each.proto.body
    )


@pytest.mark.parametrize(
    "query",
    [
        {"since": "2020-01-01T00:00", "until": "2020-01-02T00:00"},
        {"service": "sim-coder", "model": "gpt-4.1"},
        {"service": "sim-coder", "tenant": "acme"},
    ],
)
def test_with_no_traffic_every_page_says_only_that(site, demo, query):
    shown = site(demo.store.location.uri)
    for name in FILTERED_PAGES:
        shown.open(name, **query)
        assert lead(shown).count("<p") == 1, name
        assert EMPTY in lead(shown), name
        assert not shown.charts() + shown.tables() + list(shown.app.error), name


def test_one_call_is_never_plural(site, filled, app):
    context = app.budgeter(policy()).allocate(candidates(("u", "conversation", 10)), conversation="c")
    with context.call(provider="openai", model="gpt-5-mini", run=RunBudget(5000)) as call:
        call.record(Usage(input_tokens=10, output_tokens=1, cache_read_tokens=0))
    filled.take(app)
    shown = site(filled.path)
    for name in PAGES:
        text = shown.open(name)
        assert not re.search(
            r"(?<![\d,.])1 (call|request|conversation|hold|token|step)s|1970|\bnan\b|`", lead(shown)
        ), text
        assert not shown.app.error, name


@pytest.mark.parametrize("is_large", [False, True])
def test_the_leads_equal_sql_under_a_filter(site, demo, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(freshness, "LARGE_SPANS", 100)
    where = "service = 'sim-fixer'"
    (sums,) = demo.rows(
        "SELECT count(*) AS calls, sum(cost_usd) AS usd, count(DISTINCT conversation) AS conversations, "
        f"min(time) AS first, max(time) AS last FROM calls WHERE {where}"
    )
    (requests,) = demo.rows(f"SELECT count(*) AS n FROM allocations WHERE {where} AND NOT shadow")
    expected = {
        "overview": f"{sums['calls']} calls cost ${sums['usd']:.2f}",
        "cost": f"{sums['calls']} calls cost ${sums['usd']:.2f}",
        "conversations": f"{sums['conversations']} conversations",
        "lanes": f"No lane starved in {requests['n']} requests",
        "token_error": f"{sums['calls']} calls",
        "reserves": f"{sums['calls']} calls",
        "requests": f"{requests['n']} requests",
    }
    shown = site(demo.store.location.uri)
    for name, words in expected.items():
        text = shown.open(name, service="sim-fixer")
        assert words in lead(shown), name
        assert f"{sums['first']:%d %b %Y %H:%M} to {sums['last']:%d %b %Y %H:%M} UTC" in text


def test_a_models_dates_are_its_own(site, demo):
    (times,) = demo.rows("SELECT min(time) AS first FROM calls WHERE model = 'claude-haiku-4-5'")
    assert f"{times['first']:%d %b %Y %H:%M} to" in site(demo.store.location.uri).open(
        "cost", model="claude-haiku-4-5"
    )


def test_a_search_for_a_candidate_is_answered_for_that_candidate(site, demo):
    shown = site(demo.store.location.uri)
    (row,) = demo.rows(
        "SELECT count(DISTINCT allocation_id) AS n FROM decisions WHERE candidate_id = 'article:1'"
    )
    assert f"{row['n']} requests" in shown.open("requests", q=" article:1 ")
    shown.follow(shown.table("opens")["opens"][0])
    assert "article:1&#x27; was" in lead(shown)
    (item,) = demo.rows("SELECT min(tool_call_id) AS id FROM items WHERE service = 'sim-coder'")
    shown.open("requests", q=item["id"])
    shown.follow(shown.table("opens")["opens"][0])
    assert lead(shown).count("<p") == 2


def test_a_refused_request_was_not_sent(site, filled, app):
    context = app.budgeter(policy()).allocate(candidates(("u", "conversation", 10)))
    with pytest.raises(LanescopeError), context.call(provider="openai", model="gpt-5-mini", run=RunBudget(1)):
        pass
    filled.take(app)
    text = site(filled.path).open("request", id=context.manifest.manifest_sha256, candidate="u")
    assert "budget refused the call" in text
    assert "The model had it" not in text


def test_sql_shows_intervals_and_keeps_rows_with_one_label_apart(site, filled):
    filled.send(span(1, chat(100)))
    shown = site(filled.path)
    shown.open("sql", query="SELECT 'a' AS label, 0.8 AS share, INTERVAL 90 MINUTE AS gap FROM range(2)")
    assert list(shown.table("gap")["gap"]) == ["1:30:00"] * 2
    assert shown.charts()[0]["data"][0]["x"] == ["a (1)", "a (2)"]


def test_choosing_a_proposal_leaves_the_proposals_as_they_were(site, demo):
    shown = site(demo.store.location.uri)
    text = shown.open("what_if", target="sim-coder", propose="true")
    first = shown.table("choice")
    assert "held out" in text
    assert any("lanescope tune --store" in code.value for code in shown.app.code)
    next(button for button in shown.app.button if button.label == "Use the bold policy").click().run()
    next(button for button in shown.app.button if button.label == "Propose a policy").click().run()
    assert shown.table("choice").equals(first)
