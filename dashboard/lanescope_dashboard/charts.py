"""What every Plotly chart shares: colours, release marks, and a click that opens the requests behind a mark."""

from collections.abc import Sequence
from html import escape
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_dashboard import links, state
from lanescope_dashboard.palette import LANE_COLOURS

# For what is not a lane. The dashes tell series apart without colour.
SERIES_COLOURS = ("#6D63F0", "#8A94A6", "#B08A00", "#C2418C", "#2A9DAD", "#D55E00", "#009E73", "#56B4E9")
DASHES = ("solid", "dot", "dash", "dashdot", "longdash")
GREY = "#8A94A6"
MINUTE = pd.Timedelta(minutes=1)
ROWS = "%{customdata[1]:,} requests"  # For a hover text.
Mark = list[Any]  # A point's `customdata`: where a click leads, and how many rows it finds there.
_FORMATS = {"share": ".2~%", "error": "+,.2~f", "tokens": ",.2~f", "usd": "$,.6~f"}


def label(text: object) -> str:
    """Plotly reads a subset of HTML in every label."""
    return escape(str(text), quote=False)


def behind(subsets: Sequence[str], rows: Any, **more: Any) -> Mark:
    return [links.target("requests", subset=subsets, **more), int(rows)]


def during(traffic: Traffic, start: pd.Timestamp) -> dict[str, Any]:
    return {"start": start, "end": start + traffic.width}


def one_request(name: Any, time: Any) -> Mark:
    return [links.target("request", id=name, at=time) if pd.notna(name) else "", 1]


def draw(
    title: str, figure: go.Figure, *, help: str | None = None, height: int = 280, clickable: bool = True
) -> None:
    st.markdown(f"**{title}**", help=help)
    if not figure.data:
        st.caption("Nothing is known for this range.")
        return
    legend = {"orientation": "h", "yref": "container", "yanchor": "bottom", "y": 0, "x": 0, "title": None}
    figure.update_layout(
        height=height,
        margin={"l": 0, "r": 8, "t": 30 if figure.layout.annotations else 8, "b": 0},
        legend=legend,
        dragmode=False,
    )
    if not clickable:
        st.plotly_chart(figure, key=title, config={"displayModeBar": False})
        return
    event = st.plotly_chart(
        figure,
        key=state.fresh(title),
        on_select=state.put,
        selection_mode="points",
        config={"displayModeBar": False},
    )
    for point in event["selection"]["points"]:
        mark = point.get("customdata") or [""]
        if destination := next(iter(mark.values() if isinstance(mark, dict) else mark)):
            links.go(destination)


def mark_releases(figure: go.Figure, traffic: Traffic) -> None:
    for index, mark in enumerate(figures.release_marks(traffic).to_dict("records")):
        late = mark["first_ns"] > sum(traffic.extent) / 2
        figure.add_shape(
            type="line",
            x0=mark["time"],
            x1=mark["time"],
            y0=0,
            y1=1,
            yref="paper",
            line={"color": GREY, "width": 1, "dash": "dash"},
        )
        figure.add_annotation(
            x=mark["time"], y=1, yref="paper", yanchor="bottom", yshift=12 * (index % 2), xanchor="right" if late else "left",
            text=label(mark["policy_release"]), showarrow=False, font={"size": 11},
        )  # fmt: skip


def over_time(
    traffic: Traffic, title: str, names: Sequence[str], *, by: str | None = None, height: int = 260
) -> None:
    """A line for each named figure or, with `by`, for each of its lanes or models."""
    figure = go.Figure()
    first = figures.FIGURES[names[0]]
    for name in names:
        points = figures.breakdown(traffic, name, ["time", *([by] if by else [])])
        for series, rows in (
            points.groupby(points[by].fillna("")) if by else [(figures.FIGURES[name].label, points)]
        ):
            if rows.empty or (by == "lane" and not rows["value"].any() and points["value"].any()):
                continue
            index = len(figure.data)
            subsets = figures.subsets_behind(traffic, name, str(series))
            colour = (
                LANE_COLOURS[str(series)] if by == "lane" else SERIES_COLOURS[index % len(SERIES_COLOURS)]
            )
            within = {"of": traffic.scope.services, "on": series if by == "model" else None}
            figure.add_scatter(
                x=rows["time"], y=rows["value"], name=label(series or "no model"), mode="lines+markers",
                line={"color": colour, "width": 2, "dash": "solid" if by == "lane" else DASHES[index % len(DASHES)]},
                marker={"size": 5}, hovertemplate=f"%{{x}}: %{{y}}<br>{ROWS}",
                customdata=[behind(subsets, count, **during(traffic, time), **within)
                            for time, count in zip(rows["time"], rows["rows"], strict=True)],
            )  # fmt: skip
    figure.update_layout(showlegend=bool(by) or len(names) > 1)
    figure.update_yaxes(
        tickformat=_FORMATS[first.unit],
        rangemode="tozero",
        title="tokens" if first.unit in ("error", "tokens") else None,
    )
    times = {time for line in figure.data for time in line.x}
    if len(times) == 1:  # Plotly would zoom to a millisecond.
        figure.update_xaxes(
            range=[pd.Timestamp(min(times)) + side * max(traffic.width, MINUTE) for side in (-1, 1)]
        )
    mark_releases(figure, traffic)
    draw(title, figure, help=" ".join(figures.FIGURES[name].definition for name in names), height=height)


def bars(
    names: Sequence[Any],
    values: Sequence[Any],
    texts: Sequence[str],
    marks: Sequence[Mark],
    unit: str,
    colours: Any = SERIES_COLOURS[0],
) -> go.Figure:
    figure = go.Figure()
    if len(names):
        figure.add_bar(
            y=[label(name) for name in names], x=list(values), orientation="h", marker_color=colours, customdata=marks,
            text=list(texts), hovertemplate=f"%{{y}}: %{{text}}<br>{ROWS}<extra></extra>",
        )  # fmt: skip
    return figure.update_yaxes(autorange="reversed", type="category").update_xaxes(
        title=unit, rangemode="tozero"
    )


def histogram(bins: pd.DataFrame, marks: Sequence[Mark], title: str) -> go.Figure:
    figure = go.Figure()
    if len(bins):
        figure.add_bar(
            x=bins["middle"], y=bins["calls"], width=0.95 * (bins["high"] - bins["low"]), marker_color=SERIES_COLOURS[0],
            customdata=marks, hovertemplate="Around %{x}: %{y:,} calls<extra></extra>",
        )  # fmt: skip
    return figure.update_xaxes(title=title, tickformat=",").update_yaxes(title="calls")
