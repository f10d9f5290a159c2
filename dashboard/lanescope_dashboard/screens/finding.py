"""One finding: its evidence, an example, and its fix tested on the recorded traffic."""

import json
from datetime import timedelta

import streamlit as st
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector import analysis
from lanescope_collector.analysis import requests
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.kinds import kinds
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, data, links, widgets
from lanescope_dashboard.screens import what_if

TEST_REQUESTS = 1000


def show(traffic: Traffic) -> None:
    wanted = tuple(st.query_params.get(name) for name in ("kind", "subject", "of"))
    finding = next(
        (f for f in data.findings(traffic.scope) if (f.kind, f.subject, f.service) == wanted), None
    )
    st.header("Finding", anchor=False)
    if finding is None:
        st.info("This range and these filters have no such finding.")
        links.link("overview", "Overview", "arrow_back")
        return
    widgets.finding_summary(finding)
    with st.container(border=True, gap="xsmall"):
        st.markdown("**Remedy**")
        widgets.text(finding.remedy)
    own = data.traffic(replace(traffic.scope, services=(finding.service,))) if finding.service else traffic
    during = own.narrowed(
        since=finding.since, until=finding.until and finding.until + timedelta(milliseconds=1)
    )
    span = {"of": finding.service, "start": during.scope.since, "end": during.scope.until}
    with st.container(horizontal=True):
        if finding.example_id:
            links.link(
                "request", "Open an example request", "receipt_long", id=finding.example_id, at=finding.until
            )
        links.link("requests", "All affected requests", "list", subset=finding.subset, **span)
        if finding.fix:
            links.link("what_if", "Edit the fix", "science", fix=json.dumps(finding.fix), **span)
    left, right = st.columns([3, 2], gap="medium")
    with left:
        _chart(own, finding)
    with right:
        st.markdown("**Evidence**")
        widgets.table(
            [
                {
                    "what": key.replace("_", " "),
                    "value": f"{value:,}" if isinstance(value, int) else str(value),
                }
                for key, value in finding.evidence.items()
                if value is not None
            ]
        )
    if finding.fix:
        _tested_fix(during, finding)
    st.subheader("Latest affected requests", anchor=False)
    widgets.request_table(requests.listed(during, finding.subset).head(10))


def _chart(traffic: Traffic, finding: Finding) -> None:
    chart = kinds()[finding.kind].chart
    subset = "starved:{}" if chart.by == "lane" else finding.subset
    lines = [(name.replace("{}", finding.subject), subset) for name in chart.figures]
    charts.over_time(traffic, chart.title, lines, by=chart.by)


def _tested_fix(during: Traffic, finding: Finding) -> None:
    if (current := latest_policy(during)) is None:
        return
    st.subheader("The fix, tested on this traffic", anchor=False)
    try:
        fixed = current.override(finding.fix | {"release": f"{current.release[:190]}-fix"})
        what_if.show_replay(
            analysis.replay(during.reader, fixed, during.scope, latest=TEST_REQUESTS), brief=True
        )
        what_if.download(fixed)
    except LanescopeError as error:
        widgets.problem(error)
