"""The Reserves page shows how much of each reserve is used, how often it runs out, and what size to give it."""

import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis.tokens import report
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.definitions import FIGURES
from lanescope_collector.wording import count
from lanescope_dashboard import charts, inputs, tables, text, widgets

# A miscount is shown in place of the safety reserve that it used up.
FINDINGS = ("reserve_exhausted", "reserve_oversized", "counter_drift", "framing_offset")
RISKS = {"5%": 0.05, "1%": 0.01, "0.1%": 0.001}
# The histograms are in percent of the reserve. Their last bin holds all use from MAX_PERCENT up.
BIN_PERCENT = 10
MAX_PERCENT = 200


def show(traffic: Traffic) -> None:
    if traffic.calls.empty:
        widgets.explain_no_calls(traffic)
        return
    if widgets.has_allocations(traffic):
        reserves = ["output", "safety"]
        if traffic.calls["protocol_calls"].any():
            reserves.insert(1, "protocol")
    else:
        widgets.explain_no_allocations(
            traffic, missing="the protocol and safety reserves, besides the output cap"
        )
        reserves = ["output"]
    text.lead(_sentence(traffic, reserves))
    with widgets.worst_findings(traffic, FINDINGS):
        if any(traffic.calls[f"{reserve}_calls"].any() for reserve in reserves):
            _use(traffic, reserves)
        _advice(traffic)


def _sentence(traffic: Traffic, reserves: list[str]) -> str:
    calls = traffic.calls
    total = f"{count(calls['calls'].sum(), 'call')} {widgets.date_range(traffic)}"
    cut_by_service = calls.groupby("service")["output_out"].sum()
    if cut_by_service.sum():
        sentence = (
            f"The output cap cut {count(cut_by_service.sum(), 'answer')} short in {total}, "
            f"{cut_by_service.max():,} of them in {cut_by_service.idxmax()}."
        )
    else:
        sentence = f"No answer was reported as cut short in {total}."
    if "safety" in reserves:
        if exceeded := calls["safety_out"].sum():
            sentence += f" The input exceeded the safety reserve on {count(exceeded, 'call')}."
        elif calls["safety_calls"].any():
            sentence += " No call exceeded the safety reserve."
    return sentence


def _use(traffic: Traffic, reserves: list[str]) -> None:
    ran_out = [f"{reserve}_out" for reserve in reserves]
    widgets.metrics(traffic, [f"{reserve}_use" for reserve in reserves])
    widgets.metrics(traffic, ran_out)
    for column, reserve in zip(st.columns(len(reserves), gap="medium"), reserves, strict=True):
        title = f"Use of the {reserve} reserve" + widgets.sample_note(traffic)
        definition = FIGURES[f"{reserve}_use"].definition
        with column:
            charts.draw(title, _use_histogram(traffic, reserve), height=220, help=definition)
    charts.over_time(traffic, "How often each reserve ran out", ran_out)


def _use_histogram(traffic: Traffic, reserve: str) -> go.Figure:
    bins = report.histogram(100 * traffic.sample[f"{reserve}_use"], BIN_PERCENT, MAX_PERCENT)
    clicks = []
    for row in bins.to_dict("records"):
        # The first bin has no lower bound, and the last has no upper bound.
        bounds = []
        if row["low"] > 0:
            bounds.append(f"{reserve}_from:{row['low']}")
        if row["low"] < MAX_PERCENT:
            bounds.append(f"{reserve}_below:{row['high']}")
        clicks.append(charts.click_to_list(bounds, row["calls"]))
    figure = charts.histogram(bins, clicks, x_title=f"% used (capped at {MAX_PERCENT})")
    figure.add_vline(100, line={"color": charts.GREY, "dash": "dash"})
    return figure


def _advice(traffic: Traffic) -> None:
    st.markdown("**Recommended reserves, in tokens**" + widgets.sample_note(traffic))
    risk = inputs.choice(
        "Share of calls that may exceed a reserve",
        name="risk",
        options=list(RISKS),
        default="1%",
        style="segmented_control",
    )
    rows = []
    for row in report.advice_rows(traffic, RISKS[risk]):
        if row["advised"] is None:
            advised = None
        elif row["lower_bound"]:
            advised = f"More than {row['advised']:,}"
        else:
            advised = f"{row['advised']:,}"
        first_columns = {name: row[name] for name in ("service", "model", "reserve", "current")}
        rows.append(first_columns | {"advised": advised, "calls": row["calls"], "note": row["note"]})
    tables.table(rows, empty="No call in this range reports usage.")
