"""How much of each reserve is used, how often it runs out, and what size to give it."""

import streamlit as st

from lanescope_collector.analysis import figures
from lanescope_collector.analysis.tokens import report
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, widgets

RISKS = {"5%": 0.05, "1%": 0.01, "0.1%": 0.001}


def show(traffic: Traffic) -> None:
    widgets.heading("Reserves", traffic)
    foreign = widgets.needs_allocator(traffic, "the protocol and safety reserves, besides the output cap")
    names = ["output"] if foreign else ["output", "protocol", "safety"]
    widgets.readings(traffic, [f"{name}_use" for name in names])
    widgets.readings(traffic, [f"{name}_out" for name in names])
    for column, name in zip(st.columns(len(names), gap="medium"), names, strict=True):
        with column:
            bins = report.histogram(traffic.sample[f"{name}_use"].clip(0, 2), 20)
            subsets = [
                f"{name}_use:{row['low'] if row['low'] > 0 else -1e15}:{row['high'] if row['high'] < 2 else 1e15}"
                for row in bins.to_dict("records")
            ]
            chart = charts.histogram(bins, subsets, "use (200% or more at the end)", ".0%")
            chart.add_vline(1, line={"color": charts.GREY, "dash": "dash"})
            charts.draw(
                f"Use of the {name} reserve",
                chart,
                height=220,
                help=figures.FIGURES[f"{name}_use"].definition,
            )
    charts.over_time(traffic, "How often each ran out", [(f"{name}_out", f"{name}_out") for name in names])
    st.markdown("**Advice, in tokens**" + widgets.sample_note(traffic))
    risk = st.radio(
        "Calls that may exceed a reserve", list(RISKS), 1, horizontal=True, key="risk", bind="query-params"
    )
    widgets.table(
        report.advice_rows(traffic, RISKS[risk]),
        hide=["lower_bound"],
        empty="No call in this range reports usage.",
    )
