"""How much of each reserve is used, how often it runs out, and what size to give it."""

import streamlit as st

from lanescope_collector.analysis.tokens import report
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_collector.wording import count
from lanescope_dashboard import charts, state, tables, text, widgets

RISKS = {"5%": 0.05, "1%": 0.01, "0.1%": 0.001}
MOST_USE = 200  # Per cent.


def show(traffic: Traffic) -> None:
    widgets.heading("Reserves", traffic)
    foreign = widgets.needs_allocator(traffic, "the protocol and safety reserves, besides the output cap")
    names = ["output"] if foreign else ["output", "protocol", "safety"]
    text.lead(_sentence(traffic, names))
    if any(traffic.calls[f"{name}_calls"].any() for name in names):
        _use(traffic, names)
    st.markdown("**Advice, in tokens**" + widgets.sample_note(traffic))
    risk = state.choice(
        "Calls that may exceed a reserve", "risk", list(RISKS), "1%", style="segmented_control"
    )
    rows = [
        row
        | {
            "advised": None
            if row["advised"] is None
            else "More than " * row["lower_bound"] + f"{row['advised']:,}"
        }
        for row in report.advice_rows(traffic, RISKS[risk])
    ]
    tables.table(rows, hide=["lower_bound"], empty="No call in this range reports usage.")


def _sentence(traffic: Traffic, names: list[str]) -> str:
    calls = traffic.calls
    total = f"{count(calls['calls'].sum(), 'call')} {widgets.when(traffic)}"
    cut = calls.groupby("service")["output_out"].sum()
    sentence = f"No answer was cut short in {total}."
    if cut.sum():
        sentence = f"The output cap cut {count(cut.sum(), 'answer')} short in {total}, {cut.max():,} of them in {cut.idxmax()}."
    if "safety" in names:
        over = calls["safety_out"].sum()
        sentence += (
            f" The input passed the safety reserve on {count(over, 'call')}."
            if over
            else " The safety reserve held."
        )
    return sentence


def _use(traffic: Traffic, names: list[str]) -> None:
    widgets.readings(traffic, [f"{name}_use" for name in names])
    widgets.readings(traffic, [f"{name}_out" for name in names])
    for column, name in zip(st.columns(len(names), gap="medium"), names, strict=True):
        bins = report.histogram(100 * traffic.sample[f"{name}_use"], 10, MOST_USE)
        marks = []
        for row in bins.to_dict("records"):
            ends = [f"{name}_from:{row['low']}"] * (row["low"] > 0) + [f"{name}_below:{row['high']}"] * (
                row["low"] < MOST_USE
            )
            marks.append(charts.behind(ends, row["calls"]))
        chart = charts.histogram(bins, marks, f"use, % ({MOST_USE} or more at the end)")
        chart.add_vline(100, line={"color": charts.GREY, "dash": "dash"})
        with column:
            title = f"Use of the {name} reserve" + widgets.sample_note(traffic)
            charts.draw(title, chart, height=220, help=figures.FIGURES[f"{name}_use"].definition)
    charts.over_time(traffic, "How often each ran out", [f"{name}_out" for name in names])
