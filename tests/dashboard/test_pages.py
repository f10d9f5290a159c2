"""Each page's script, run without a browser."""

import re

import pytest
import streamlit as st

from lanescope_collector import analysis
from tests.builders import candidates, policy
from tests.dashboard.site import PAGES
from tests.traces import chat, span


def test_every_page_opens_on_the_demo(site, demo):
    shown = site(demo.store.location.uri)
    for name in PAGES:
        text = shown.open(name)
        assert not shown.app.error, name
        assert name in ("sql", "add_data") or "Simulated data" in text, name
        assert any("ls-lead" in each.proto.body for each in shown.elements("html")), name


def test_every_page_opens_on_agents_logs(site, real_logs):
    shown = site(real_logs.path)
    texts = {name: shown.open(name) for name in PAGES}
    assert "4,434 calls cost $322.01" in texts["overview"]
    assert "Lane starvation" not in texts["overview"]
    name, calls = real_logs.one(
        "SELECT conversation, calls FROM conversations WHERE service = 'pi' ORDER BY calls DESC LIMIT 1"
    )
    assert f"{calls} calls" in shown.open("conversation", id=name, of="pi")
    assert {"Tool results", "Unseen", "Cache miss"} <= {trace["name"] for trace in shown.charts()[0]["data"]}


def test_each_incident_has_its_cause_and_an_example(site, demo):
    shown = site(demo.store.location.uri)
    findings = analysis.doctor(demo)
    assert {finding.kind for finding in findings if finding.simulated} == {
        "required_overflow",
        "lane_starvation",
        "prefix_break",
        "counter_drift",
        "reserve_exhausted",
        "budget_exhaustion",
        "cache_lifetime",
        "heavy_tool",
        "stale_results",
    }
    assert shown.open("overview").count("Cause and fix") == len(findings)
    for finding in findings:
        text = shown.open("finding", kind=finding.kind, subject=finding.subject, of=finding.service)
        assert finding.remedy.replace("`", "") in text
        assert "Open an example request" in text
        assert not finding.fix or "Replayed" in text
        assert finding.examples[0] in shown.open("request", id=finding.example_id)


def test_every_page_works_empty_on_one_span_on_foreign_traces_and_on_a_failure(site, filled, app):
    shown = site(filled.path)

    def everywhere():
        st.cache_resource.clear()
        return {name: shown.open(name) for name in PAGES}

    assert "The store is empty" in everywhere()["lanes"]
    filled.send(span(1))
    assert "no model traffic" in everywhere()["overview"]
    filled.send(span(2, chat(100, gen_ai__request__model="gpt-4o")))
    texts = everywhere()
    assert "you would also see" in texts["lanes"]
    assert "Not known" in texts["cache"]
    with pytest.raises(Exception, match="required"):
        app.budgeter(policy(10)).allocate(candidates(("big", "tools", 99, {"required": True})))
    filled.take(app)
    assert "Required overflow: big" in everywhere()["overview"]


def test_what_if_proves_a_saving_on_agents_logs_for_a_service_and_a_conversation(site, real_logs):
    shown = site(real_logs.path)
    assert re.search(r"Input cost falls from \$22\d.\d\d to \$20\d", shown.open("what_if"))
    name, calls = real_logs.one(
        "SELECT conversation, calls FROM conversations ORDER BY calls DESC LIMIT 1 OFFSET 2"
    )
    assert f"Replayed {calls} of {calls}" in shown.open("what_if", conversation=name)
    assert [[line["name"] for line in chart["data"]] for chart in shown.charts()] == [["before", "after"]] * 2
    shown.app.selectbox(key="widget-clear").select("Never").run()
    assert "Input cost stays at" in shown.text()
    assert "[clear]" not in shown.app.text_area[0].value
