"""The Overview page shows what is wrong, where the money goes, and how the allocator is doing."""

import streamlit as st

from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count
from lanescope_dashboard import charts, data, text, widgets
from lanescope_dashboard.screens import conversations, cost

FIRST_FINDINGS = 3
FIRST_CONVERSATIONS = 5


def show(traffic: Traffic) -> None:
    widgets.heading("Overview", traffic)
    if traffic.inventory.empty:
        return
    if traffic.calls.empty:
        requests = count(traffic.requests["requests"].sum(), "request")
        text.lead(f"{requests} and no model call {widgets.date_range(traffic)}.")
    else:
        cost.summary(traffic)
    allocated = widgets.has_allocations(traffic)
    if not allocated:
        _spending(traffic)
    # The findings are drawn last, because they are the slowest part.
    findings_slot = st.container(gap="small")
    if allocated:
        _allocator(traffic)
    with findings_slot:
        _findings(data.findings(traffic.scope), traffic)


def _spending(traffic: Traffic) -> None:
    widgets.metrics(traffic, ["cost", "token_hit_rate", "savings", "lost_usd"])
    left, right = st.columns([2, 3], gap="medium")
    with left:
        cost.over_time(traffic, height=300)
    with right:
        cost.treemap(traffic, height=300)
    most_expensive = data.conversation_list(traffic).head(FIRST_CONVERSATIONS)
    if not most_expensive.empty:
        st.markdown("**Most expensive conversations**")
        conversations.table(most_expensive)


def _allocator(traffic: Traffic) -> None:
    widgets.metrics(traffic, ["starved", "token_error", "prefix_hit_rate", "output_use"])
    left, right = st.columns(2, gap="medium")
    with left:
        charts.over_time(traffic, "Lane starvation", ["lane_starved"], by="lane")
        charts.over_time(traffic, "Cache hits", ["prefix_hit_rate", "token_hit_rate"])
    with right:
        charts.over_time(traffic, "Token error", ["token_error"], by="model")
        charts.over_time(traffic, "Reserve use", ["output_use", "safety_use"])


def _findings(findings: list[Finding], traffic: Traffic) -> None:
    if not findings:
        requests = traffic.requests["requests"].sum()
        calls = traffic.calls["calls"].sum()
        st.success(f"No findings in {requests:,} requests and {calls:,} calls.")
    for finding in findings[:FIRST_FINDINGS]:
        widgets.finding_card(finding)
    if rest := findings[FIRST_FINDINGS:]:
        kinds = dict.fromkeys(finding.kind.replace("_", " ") for finding in rest)
        with st.expander(f"{len(rest)} more: {', '.join(kinds)}"):
            for finding in rest:
                widgets.finding_card(finding)
