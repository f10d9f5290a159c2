"""One conversation's lanes, turn by turn."""

import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis import requests
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, widgets
from lanescope_dashboard.palette import LANE_COLOURS


def show(traffic: Traffic) -> None:
    st.header("Conversation", anchor=False)
    name, service = st.query_params.get("id", ""), st.query_params.get("of", "")
    rows, lanes = requests.conversation(traffic, service, name)
    widgets.text(f"{service} · {name}" + " · simulated" * bool(rows["simulated"].any()), "quiet")
    figure = go.Figure()
    for lane, colour in LANE_COLOURS.items():
        if len(turns := lanes[lanes["lane"] == lane]):
            targets = [
                ["request", each, start // 10**6, None]
                for each, start in zip(turns["id"], turns["start_ns"], strict=True)
            ]
            figure.add_bar(
                x=turns["turn"],
                y=turns["selected_tokens"],
                name=lane,
                marker_color=colour,
                customdata=targets,
            )
    if figure.data:
        offered = lanes.groupby("turn")["offered_tokens"].sum()
        figure.add_scatter(
            x=offered.index,
            y=offered,
            name="offered",
            mode="lines",
            line={"color": charts.GREY, "dash": "dot"},
        )
    figure.update_layout(barmode="stack", legend_traceorder="normal").update_xaxes(title="turn").update_yaxes(
        title="tokens"
    )
    charts.draw("Selected tokens by lane", figure, height=340)
    widgets.request_table(rows)
