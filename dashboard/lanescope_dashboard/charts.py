"""What every Plotly chart shares: colours, release marks, and a click that opens the requests behind it."""

from collections.abc import Sequence
from html import escape
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis import figures
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import links
from lanescope_dashboard.palette import LANE_COLOURS

# For what is not a lane. The dashes tell series apart without colour.
SERIES_COLOURS = ("#6D63F0", "#8A94A6", "#B08A00", "#C2418C", "#2A9DAD")
DASHES = ("solid", "dot", "dash", "dashdot", "longdash")
GREY = "#8A94A6"
MINUTE = pd.Timedelta(minutes=1)
_FORMATS = {"share": ".0%", "error": "+,.0f", "tokens": ",.0f", "usd": "$,.2f"}


def label(text: object) -> str:
    """Plotly reads a subset of HTML in every label."""
    return escape(str(text), quote=False)


def target(subset: str, start: Any = None, traffic: Traffic | None = None) -> list[Any]:
    """The `customdata` of a point: the requests that it stands for."""
    if start is None or traffic is None:
        return ["requests", subset, None, None]
    return ["requests", subset, start.value // 10**6, (start + traffic.width).value // 10**6]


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
        figure, key=title, on_select="rerun", selection_mode="points", config={"displayModeBar": False}
    )
    for point in event["selection"]["points"]:
        if len(chosen := point.get("customdata") or []) == 4:
            page, name, start, end = chosen.values() if isinstance(chosen, dict) else chosen
            if page == "request":
                links.go(page, id=name, at=start)
            links.go(page, subset=name, start=start, end=end)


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
    traffic: Traffic,
    title: str,
    lines: Sequence[tuple[str, str]],
    *,
    by: str | None = None,
    height: int = 260,
) -> None:
    """`lines` pairs a figure's name with the subset behind it. With `by`, `{}` there stands for each series."""
    figure, first = go.Figure(), figures.FIGURES[lines[0][0]]
    for name, subset in lines:
        points = figures.breakdown(traffic, name, ["time", *([by] if by else [])])
        for series, rows in points.groupby(by) if by else [(figures.FIGURES[name].label, points)]:
            if rows.empty or (by == "lane" and not rows["value"].any() and points["value"].any()):
                continue
            index = len(figure.data) % len(DASHES)
            colour = LANE_COLOURS[str(series)] if by == "lane" else SERIES_COLOURS[index]
            figure.add_scatter(
                x=rows["time"], y=rows["value"], name=label(series), mode="lines+markers",
                line={"color": colour, "width": 2, "dash": "solid" if by == "lane" else DASHES[index]},
                marker={"size": 5},
                customdata=[target(subset.replace("{}", str(series)), time, traffic) for time in rows["time"]],
            )  # fmt: skip
    figure.update_layout(showlegend=bool(by) or len(lines) > 1)
    figure.update_yaxes(
        tickformat=_FORMATS[first.unit],
        rangemode="tozero",
        title="tokens" if first.unit in ("error", "tokens") else None,
    )
    if (
        len(times := {time for line in figure.data for time in line.x}) == 1
    ):  # Plotly would zoom to a millisecond.
        figure.update_xaxes(
            range=[pd.Timestamp(min(times)) + side * max(traffic.width, MINUTE) for side in (-1, 1)]
        )
    mark_releases(figure, traffic)
    draw(title, figure, help=" ".join(figures.FIGURES[name].definition for name, _ in lines), height=height)


def bars(
    names: Sequence[Any],
    values: Sequence[Any],
    subsets: Sequence[str],
    unit: str,
    colours: Any = SERIES_COLOURS[0],
) -> go.Figure:
    figure = go.Figure()
    if len(names):
        figure.add_bar(
            y=[label(name) for name in names], x=list(values), orientation="h", marker_color=colours,
            customdata=list(map(target, subsets)), texttemplate="%{x:,.0f}",
            hovertemplate=f"%{{y}}: %{{x:,.0f}} {unit}<extra></extra>",
        )  # fmt: skip
    return figure.update_yaxes(autorange="reversed", type="category").update_xaxes(
        title=unit, rangemode="tozero"
    )


def histogram(bins: pd.DataFrame, subsets: Sequence[str], title: str, tick_format: str = ",") -> go.Figure:
    figure = go.Figure()
    if bins["calls"].any():
        figure.add_bar(
            x=bins["middle"],
            y=bins["calls"],
            marker_color=SERIES_COLOURS[0],
            customdata=list(map(target, subsets)),
            name="",
        )
    return (
        figure.update_layout(bargap=0.05)
        .update_xaxes(title=title, tickformat=tick_format)
        .update_yaxes(title="calls")
    )
