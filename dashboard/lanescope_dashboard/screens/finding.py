"""The Finding page shows one finding's evidence, an example, and its fix replayed on the recorded traffic."""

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

LATEST_REQUESTS = 10


def show(traffic: Traffic) -> None:
    finding = _linked_finding(traffic)
    st.header("Finding", anchor=False)
    if finding is None:
        st.info("There is no such finding for this time range and these filters.")
        links.link("overview", "Overview", "arrow_back")
        return
    widgets.finding_summary(finding)
    with st.container(border=True, gap="xsmall"):
        st.markdown("**Remedy**")
        text.with_code(finding.remedy)
    affected = trials.affected(traffic, finding)
    _links(affected, finding)
    _evidence(traffic, finding)
    if finding.fix:
        _tested_fix(affected, finding)
    st.subheader("Latest affected requests", anchor=False)
    tables.requests(requests.latest(affected, [subset_named(finding.subset)], LATEST_REQUESTS))


def _linked_finding(traffic: Traffic) -> Finding | None:
    """Return the finding that the URL names, if the traffic has it."""
    kind = state.get("kind") or None
    subject = state.get("subject") or None
    service = state.get("of") or None
    if kind not in kinds():
        return None
    for finding in data.findings(traffic.scope, (kind,)):
        if finding.kind == kind and finding.subject == subject and finding.service == service:
            return finding
    return None


def _links(affected: Traffic, finding: Finding) -> None:
    period = {"start": affected.scope.since, "end": affected.scope.until}
    with st.container(horizontal=True):
        if finding.example_id:
            links.link(
                "request", "Open an example request", "receipt_long", id=finding.example_id, at=finding.until
            )
        links.link(
            "requests", "All affected requests", "list", subset=finding.subset, of=finding.service, **period
        )
        if finding.fix:
            fix = json.dumps(finding.fix)
            drafts = state.drafts("what_if", exclude="target")
            links.link(
                "what_if", "Edit the fix", "science", fix=fix, target=finding.service, **period, **drafts
            )


def _evidence(traffic: Traffic, finding: Finding) -> None:
    """Draw the table of evidence, beside a chart if this kind of finding has one."""
    if finding.service:
        traffic = data.traffic(replace(traffic.scope, services=(finding.service,)))
    table_slot = st.container()
    if chart := kinds()[finding.kind].chart:
        chart_slot, table_slot = table_slot.columns([3, 2], gap="medium")
        with chart_slot:
            figures = [name.replace("{}", finding.subject) for name in chart.figures]
            charts.over_time(traffic, chart.title, figures, by=chart.by)
    rows = []
    for key, value in finding.evidence.items():
        if value is not None:
            label = key.removesuffix("_usd").replace("_", " ")
            rows.append({"what": label, "value": _format_evidence(key, value)})
    with table_slot:
        st.markdown("**Evidence**")
        tables.table(rows)


def _format_evidence(key: str, value: object) -> str:
    if type(value) is float:
        return wording.usd(value) if key.endswith("_usd") else wording.number(value)
    if type(value) is int:
        return f"{value:,}"
    return str(value)


def _tested_fix(affected: Traffic, finding: Finding) -> None:
    st.subheader("The fix, tested on this traffic", anchor=False)
    try:
        policy, result = data.cached(
            (affected.scope, finding.fix), lambda: trials.tested_fix(affected, finding)
        )
        replays.summary(result)
        replays.figures(result)
        links.download("Download the TOML", "policy.toml", lambda: to_toml(policy))
    except LanescopeError as error:
        text.problem(error)
