"""One finding: its evidence, an example, and its fix tested on the recorded traffic."""

import json

import streamlit as st
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector import wording
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.kinds import kinds, subset_named
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import trials
from lanescope_collector.analysis.whatif.policy_text import to_toml
from lanescope_dashboard import charts, data, links, replays, state, tables, text, widgets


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
        text.with_code(finding.remedy)
    own = data.traffic(replace(traffic.scope, services=(finding.service,))) if finding.service else traffic
    during = trials.affected(traffic, finding)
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
    evidence = st.container()
    if chart := kinds()[finding.kind].chart:
        left, evidence = evidence.columns([3, 2], gap="medium")
        with left:
            figures = [name.replace("{}", finding.subject) for name in chart.figures]
            charts.over_time(own, chart.title, figures, by=chart.by)
    with evidence:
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
    tables.requests(requests.latest(during, [subset_named(finding.subset)], 10))


def _written(key: str, value: object) -> str:
    if type(value) is float:
        return wording.usd(value) if key.endswith("_usd") else wording.number(value)
    return f"{value:,}" if type(value) is int else str(value)


def _tested_fix(during: Traffic, finding: Finding) -> None:
    st.subheader("The fix, tested on this traffic", anchor=False)
    try:
        fixed, result = data.kept((during.scope, finding.fix), lambda: trials.tested_fix(during, finding))
        replays.summary(result)
        replays.figures(result)
        st.download_button("Download the TOML", to_toml(fixed), "policy.toml", on_click="ignore")
    except LanescopeError as error:
        text.problem(error)
