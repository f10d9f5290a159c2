"""Runs' balances and tenants' ceilings."""

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis import figures
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, links, widgets


def show(traffic: Traffic) -> None:
    widgets.heading("Budgets", traffic)
    if traffic.spend.empty:
        st.info(
            "No budgets in this range. Pass `run=` or `tenant=` to `context.call` to see balances and refusals here."
        )
        return
    widgets.readings(traffic, ["refused", "overshot"])
    left, right = st.columns(2, gap="medium")
    with left:
        _run(traffic)
    with right:
        st.markdown(
            "**Tenants against their limits**", help="As of each tenant's latest call, in its current period."
        )
        tenants = figures.accounts(traffic, "tenant")[
            ["account", "use", "committed", "budget", "unit", "refused"]
        ]
        widgets.table(tenants, empty="No tenant has been charged.")
    groups = list(figures.held_and_used(traffic).groupby(["scope", "unit"]))
    for column, ((scope, unit), rows) in zip(st.columns(len(groups), gap="medium"), groups, strict=True):
        figure = go.Figure()
        for name, colour in (("held", charts.GREY), ("used", charts.SERIES_COLOURS[0])):
            targets = [charts.target("all", time, traffic) for time in rows["time"]]
            figure.add_bar(x=rows["time"], y=rows[name], name=name, marker_color=colour, customdata=targets)
        with column:
            charts.draw(
                f"Held against used: {scope}s, in {unit}",
                figure.update_layout(barmode="overlay").update_yaxes(title=unit),
            )
    refusals = figures.refusals(traffic)
    st.markdown(
        "**Refusals**",
        help="The likely cost is the counted input plus the mean output of calls that went through.",
    )
    if len(refusals):
        st.caption(
            f"{refusals['would_fit'].sum():,} of the latest {len(refusals):,} would probably have fitted."
        )
    if (row := widgets.table(refusals, key="refusals", hide=["allocation_id"])) is not None and pd.notna(
        row["allocation_id"]
    ):
        links.go("request", id=row["allocation_id"], at=row["time"])


def _run(traffic: Traffic) -> None:
    if not (runs := list(dict.fromkeys(figures.accounts(traffic, "run")["account"]))):
        st.caption("No run has a budget.")
        return
    steps = figures.run_steps(
        traffic, st.selectbox("Run, exhausted ones first", runs, key="run", bind="query-params")
    )
    targets = [
        ["request", name, time.value // 10**6, None]
        for name, time in zip(steps["allocation_id"], steps["time"], strict=True)
    ]
    figure = go.Figure(
        go.Bar(
            x=steps["step"],
            y=steps["available"],
            name="balance before the step",
            marker_color=charts.GREY,
            customdata=targets,
        )
    )
    symbols = ["x" if outcome == "refused" else "circle" for outcome in steps["outcome"]]
    marker = {"symbol": symbols, "size": 9, "color": charts.SERIES_COLOURS[0]}
    figure.add_scatter(
        x=steps["step"],
        y=steps["held"],
        name="worst case (× refused)",
        mode="markers",
        marker=marker,
        customdata=targets,
    )
    charts.draw(
        "A run's balance", figure.update_xaxes(title="step").update_yaxes(title=steps["unit"].iloc[0])
    )
