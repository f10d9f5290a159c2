"""The Overview page shows what is wrong, where the money goes, and how the allocator is doing."""

import streamlit as st

from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count
from lanescope_dashboard import charts, data, widgets
from lanescope_dashboard.screens import conversations, cost

FIRST_FINDINGS = 2
FIRST_CONVERSATIONS = 5


def show(traffic: Traffic) -> None:
    if traffic.calls.empty:
        widgets.explain_no_calls(traffic)
    else:
        cost.summary(traffic)
    allocated = widgets.has_allocations(traffic)
    if allocated:
        widgets.metrics(traffic, ["starved", "token_error", "prefix_hit_rate", "output_use"])
    else:
        widgets.metrics(traffic, ["cost", "token_hit_rate", "savings", "lost_usd"])
    # The findings are drawn last, because they are the slowest part.
    findings_slot = st.container(gap="small")
    if allocated:
        _allocator(traffic)
    else:
        _spending(traffic)
    with findings_slot:
        _findings(data.findings(traffic.scope), traffic)


def _spending(traffic: Traffic) -> None:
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
    left, right = st.columns(2, gap="medium")
    with left:
        charts.over_time(traffic, "Lane starvation", ["lane_starved"], by="lane")
        charts.over_time(traffic, "Cache hits", ["prefix_hit_rate", "token_hit_rate"])
    with right:
        charts.over_time(traffic, "Token error", ["token_error"], by="model")
        charts.over_time(traffic, "Reserve use", ["output_use", "safety_use"])


def _findings(findings: list[Finding], traffic: Traffic) -> None:
    if not findings:
        examined = count(traffic.calls["calls"].sum(), "call")
        if widgets.has_allocations(traffic):
            examined = f"{count(traffic.requests['requests'].sum(), 'request')} and {examined}"
        st.success(f"No findings in {examined}.")
    for finding in findings[:FIRST_FINDINGS]:
        widgets.finding_card(finding)
    widgets.more_findings(findings[FIRST_FINDINGS:])
