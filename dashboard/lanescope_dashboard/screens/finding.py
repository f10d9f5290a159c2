"""One finding: its evidence, an example, and its fix tested on the recorded traffic."""

import json
from datetime import timedelta

import streamlit as st
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector import analysis, wording
from lanescope_collector.analysis import requests
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.kinds import kinds
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.needs import current_policy
from lanescope_collector.analysis.whatif.policy_text import to_toml
from lanescope_dashboard import charts, data, links, replays, state, tables, text, widgets

TEST_REQUESTS, TEST_CALLS = 1000, 5000


def show(traffic: Traffic) -> None:
    wanted = tuple(state.get(name) or None for name in ("kind", "subject", "of"))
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
        text.text(finding.remedy)
    own = data.traffic(replace(traffic.scope, services=(finding.service,))) if finding.service else traffic
    during = own.narrowed(
        since=max(filter(None, (finding.since, traffic.scope.since)), default=None),
        until=finding.until and finding.until + timedelta(milliseconds=1),
    )
    span = {"of": finding.service, "start": during.scope.since, "end": during.scope.until}
    with st.container(horizontal=True):
        if finding.example_id:
            links.link(
                "request", "Open an example request", "receipt_long", id=finding.example_id, at=finding.until
            )
        links.link("requests", "All affected requests", "list", subset=finding.subset, **span)
        if finding.fix:
            links.link(
                "what_if",
                "Edit the fix",
                "science",
                fix=json.dumps(finding.fix),
                target=finding.service,
                start=span["start"],
                end=span["end"],
            )
    left, right = st.columns([3, 2], gap="medium")
    with left:
        _chart(own, finding)
    with right:
        st.markdown("**Evidence**")
        tables.table(
            [
                {"what": key.removesuffix("_usd").replace("_", " "), "value": _written(key, value)}
                for key, value in finding.evidence.items()
                if value is not None
            ]
        )
    if finding.fix:
        _tested_fix(during, finding)
    st.subheader("Latest affected requests", anchor=False)
    tables.requests(requests.listed(during, [finding.subset], size=10).rows)


def _written(key: str, value: object) -> str:
    if type(value) is float:
        return wording.usd(value) if key.endswith("_usd") else wording.number(value)
    return f"{value:,}" if type(value) is int else str(value)


def _chart(traffic: Traffic, finding: Finding) -> None:
    chart = kinds()[finding.kind].chart
    charts.over_time(
        traffic, chart.title, [name.replace("{}", finding.subject) for name in chart.figures], by=chart.by
    )


def _tested_fix(during: Traffic, finding: Finding) -> None:
    st.subheader("The fix, tested on this traffic", anchor=False)
    try:
        current, recorded = current_policy(during)
        fixed = current.override(finding.fix | {"release": f"{current.release[:190]}-fix"})
        latest = TEST_REQUESTS if recorded else TEST_CALLS
        result = data.kept(
            (during.scope, fixed), lambda: analysis.replay(during.reader, fixed, during.scope, latest=latest)
        )
        replays.summary(result)
        replays.figures(result)
        st.download_button("Download the TOML", to_toml(fixed), "policy.toml", on_click="ignore")
    except LanescopeError as error:
        text.problem(error)
