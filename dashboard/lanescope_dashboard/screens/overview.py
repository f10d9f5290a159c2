"""What is wrong, then the four subjects."""

import streamlit as st

from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, data, links, widgets

FIRST_FINDINGS = 3


def show(traffic: Traffic) -> None:
    widgets.heading("Overview", traffic)
    findings_first = st.container(gap="small")  # Filled last, since it is the slowest part.
    widgets.readings(traffic, ["starved", "token_error", "prefix_hit_rate", "output_use"])
    if widgets.needs_allocator(traffic, "starved lanes, token error, and the cause of each cache miss"):
        widgets.readings(traffic, ["token_hit_rate", "cost", "savings", "output_out"])
    left, right = st.columns(2, gap="medium")
    with left:
        charts.over_time(traffic, "Lane starvation", [("lane_starved", "starved:{}")], by="lane")
        charts.over_time(traffic, "Cache hits", [("prefix_hit_rate", "all"), ("token_hit_rate", "all")])
    with right:
        charts.over_time(traffic, "Token error", [("token_error", "error_over:{}:-1e15")], by="model")
        charts.over_time(traffic, "Reserve use", [("output_use", "all"), ("safety_use", "protocol_out")])
    with findings_first:
        _findings(data.findings(traffic.scope), traffic)


def _findings(findings: list[Finding], traffic: Traffic) -> None:
    if not findings and not traffic.inventory.empty:
        st.success(
            f"No findings in {traffic.requests['requests'].sum():,} requests and {traffic.calls['calls'].sum():,} calls."
        )
    for finding in findings[:FIRST_FINDINGS]:
        _card(finding)
    if more := findings[FIRST_FINDINGS:]:
        with st.expander(
            f"{len(more)} more: {', '.join(dict.fromkeys(each.kind.replace('_', ' ') for each in more))}"
        ):
            for finding in more:
                _card(finding)


def _card(finding: Finding) -> None:
    with st.container(border=True, horizontal=True, vertical_alignment="center", wrap=False):
        with st.container():
            widgets.finding_summary(finding)
        links.link(
            "finding",
            "Cause and fix",
            "arrow_forward",
            kind=finding.kind,
            subject=finding.subject,
            of=finding.service,
        )
