"""Each page's script, run without a browser."""

import html
import json
import re

import pytest
import streamlit as st
from streamlit.testing.v1 import AppTest
from streamlit.util import calc_hash

from lanescope_collector import analysis
from tests.builders import ROOT, candidates, policy
from tests.traces import chat, span

PAGES = "overview cost conversations lanes token_error cache reserves budgets requests what_if releases sql add_data".split()  # noqa: SIM905


class Site:
    def __init__(self, store, monkeypatch):
        monkeypatch.setenv("LANESCOPE_STORE", str(store))
        st.cache_resource.clear()

    def open(self, page, /, **query):
        self.app = AppTest.from_file(str(ROOT / "dashboard/lanescope_dashboard/app.py"), default_timeout=120)
        self.app._page_hash = calc_hash(page)  # switch_page knows only pages that are files.
        self.app.query_params.update(query)
        assert not self.app.run().exception, page
        return self.text()

    def text(self):
        said = [
            getattr(each.proto, "body", None) or getattr(each.proto, "label", "") for each in self.elements()
        ]
        return html.unescape(re.sub("<[^>]*>", "", "\n".join(map(str, said))))

    def elements(self, kind=None):
        return [each for each in self.app.main if each.proto is not None and kind in (None, each.type)]

    def charts(self):
        return [json.loads(each.proto.spec) for each in self.elements("plotly_chart")]


@pytest.fixture
def site(monkeypatch):
    yield lambda store: Site(store, monkeypatch)
    st.cache_resource.clear()


def test_every_page_opens_on_the_demo(site, demo):
    shown = site(demo.store.location.uri)
    for name in PAGES:
        text = shown.open(name)
        assert not shown.app.error and (name in ("sql", "add_data") or "Simulated data" in text), name


def test_every_page_opens_on_agents_logs(site, real_logs):
    shown = site(real_logs.path)
    texts = {name: shown.open(name) for name in PAGES}
    assert "4,434 calls cost $322.01" in texts["overview"] and "Lane starvation" not in texts["overview"]
    name, calls = real_logs.one(
        "SELECT conversation, calls FROM conversations WHERE service = 'pi' ORDER BY calls DESC LIMIT 1"
    )
    assert f"{calls} calls" in shown.open("conversation", id=name, of="pi")
    assert {"Tool results", "Unseen", "Cache miss"} <= {trace["name"] for trace in shown.charts()[0]["data"]}


def test_each_incident_has_its_cause_and_an_example(site, demo):
    shown, findings = site(demo.store.location.uri), analysis.doctor(demo)
    assert {finding.kind for finding in findings if finding.simulated} == {
        "required_overflow",
        "lane_starvation",
        "prefix_break",
        "counter_drift",
        "reserve_exhausted",
        "budget_exhaustion",
        "cache_lifetime",
        "heavy_tool",
    }
    assert shown.open("overview").count("Cause and fix") == len(findings)
    for finding in findings:
        text = shown.open("finding", kind=finding.kind, subject=finding.subject, of=finding.service)
        assert finding.remedy in text and "Open an example request" in text
        assert not finding.fix or "newly fail" in text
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
    assert "you would also see" in texts["lanes"] and "Not known" in texts["cache"]
    with pytest.raises(Exception, match="required"):
        app.budgeter(policy(10)).allocate(candidates(("big", "tools", 99, {"required": True})))
    filled.take(app)
    assert "Required overflow: big" in everywhere()["overview"]
