"""What is wrong, where the money goes, and how the allocator is doing."""

import streamlit as st

from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count
from lanescope_dashboard import charts, data, links, text, widgets
from lanescope_dashboard.screens import conversations as listing
from lanescope_dashboard.screens import cost

FIRST_FINDINGS = 3
FIRST_CONVERSATIONS = 5


def show(traffic: Traffic) -> None:
    widgets.heading("Overview", traffic)
    if traffic.inventory.empty:
        return
    if traffic.calls.empty:
        text.lead(
            f"{count(traffic.requests['requests'].sum(), 'request')} and no model call {widgets.when(traffic)}."
        )
    else:
        cost.summary(traffic)
    allocated = (traffic.inventory["kind"] == "allocation").any()
    if not allocated:
        _spending(traffic)
    findings = st.container(gap="small")  # Filled last, since it is the slowest part.
    if allocated:
        _allocator(traffic)
    with findings:
        _findings(data.findings(traffic.scope), traffic)


def _spending(traffic: Traffic) -> None:
    widgets.readings(traffic, ["cost", "token_hit_rate", "savings", "lost_usd"])
    left, right = st.columns([2, 3], gap="medium")
    with left:
        cost.over_time(traffic, height=300)
    with right:
        cost.treemap(traffic, height=300)
    if len(dearest := data.conversation_list(traffic).head(FIRST_CONVERSATIONS)):
        st.markdown("**The dearest conversations**")
        listing.table(dearest)


def _allocator(traffic: Traffic) -> None:
    widgets.readings(traffic, ["starved", "token_error", "prefix_hit_rate", "output_use"])
    left, right = st.columns(2, gap="medium")
    with left:
        charts.over_time(traffic, "Lane starvation", ["lane_starved"], by="lane")
        charts.over_time(traffic, "Cache hits", ["prefix_hit_rate", "token_hit_rate"])
    with right:
        charts.over_time(traffic, "Token error", ["token_error"], by="model")
        charts.over_time(traffic, "Reserve use", ["output_use", "safety_use"])


def _findings(findings: list[Finding], traffic: Traffic) -> None:
    if not findings:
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
