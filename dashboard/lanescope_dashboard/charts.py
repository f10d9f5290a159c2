"""What every Plotly chart shares: colours, release markers, and clicks that open the requests behind a point."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_collector.analysis.trends.definitions import FIGURES
from lanescope_collector.local_time import local
from lanescope_dashboard import links, state
from lanescope_dashboard.clocks import clock
from lanescope_dashboard.palette import LANE_COLOURS

# These colours are for series other than lanes. The dashes tell series apart without colour.
SERIES_COLOURS = ("#6D63F0", "#8A94A6", "#B08A00", "#C2418C", "#2A9DAD", "#D55E00", "#009E73", "#56B4E9")
DASHES = ("solid", "dot", "dash", "dashdot", "longdash")
GREY = "#8A94A6"
MINUTE = pd.Timedelta(minutes=1)
NS_PER_MS = 1_000_000
# A point's `customdata` is the list [destination of a click, number of requests there]. Plotly reads it by index.
ClickData = list[Any]
HOVER_REQUESTS = "requests: %{customdata[1]:,}"
_TICK_FORMATS = {"share": ".2~%", "error": "+,.2~f", "tokens": ",.2~f", "usd": "$,.6~f"}


def escape_label(text: object) -> str:
    """Escape text for a chart, because Plotly reads a subset of HTML in every label."""
    return escape(str(text), quote=False)


def click_to_list(subsets: Sequence[str], count: Any, **parameters: Any) -> ClickData:
    """Return the data for a point that opens the list of the `count` requests that are in all of `subsets`."""
    return [links.target("requests", subset=subsets, **parameters), int(count)]


def click_to_request(request_id: Any, time: Any) -> ClickData:
    """Return the data for a point that opens one request."""
    return [links.request_target(request_id, time) or "", 1]


def clicks_to_requests(ids: Iterable[Any], times: Iterable[Any]) -> list[ClickData]:
    """Return the data for a series in which each point opens one request."""
    return [click_to_request(request_id, time) for request_id, time in zip(ids, times, strict=True)]


def clicks_to_buckets(
    traffic: Traffic, subsets: Sequence[str], starts: Iterable[Any], counts: Iterable[Any], **parameters: Any
) -> list[ClickData]:
    """Return the data for a series in which each point opens the requests of one time bucket."""
    return [
        click_to_list(subsets, count, start=start, end=start + traffic.width, **parameters)
        for start, count in zip(starts, counts, strict=True)
    ]


def draw(
    title: str, figure: go.Figure, *, help: str | None = None, height: int = 280, clickable: bool = True
) -> None:
    """Draw a chart under its title, and follow any click on one of its points."""
    st.markdown(f"**{title}**", help=help)
    if not figure.data:
        st.caption("There is no data for this range.")
        return
    legend = {"orientation": "h", "yref": "container", "yanchor": "bottom", "y": 0, "x": 0, "title": None}
    top_margin = 30 if figure.layout.annotations else 8
    figure.update_layout(
        height=height, margin={"l": 0, "r": 8, "t": top_margin, "b": 0}, legend=legend, dragmode=False
    )
    # Plotly would write 0.0002 as 200μ.
    figure.update_xaxes(exponentformat="none", separatethousands=True)
    figure.update_yaxes(exponentformat="none", separatethousands=True)
    if not clickable:
        st.plotly_chart(figure, key=title, config={"displayModeBar": False})
        return
    event = st.plotly_chart(
        figure,
        key=state.visit_key(title),
        on_select=state.update,
        selection_mode="points",
        config={"displayModeBar": False},
    )
    for point in event["selection"]["points"]:
        click_data = point.get("customdata")
        if isinstance(click_data, dict):
            # The browser may send the list back as an object.
            click_data = list(click_data.values())
        if click_data and click_data[0]:
            links.go(click_data[0])


def mark_releases(figure: go.Figure, traffic: Traffic) -> None:
    """Add a labelled vertical line at the start of each release."""
    middle_ns = sum(traffic.extent) / 2
    for index, release in enumerate(figures.release_marks(traffic).to_dict("records")):
        began = local(release["time"]).replace(tzinfo=None)
        figure.add_shape(
            type="line",
            x0=began,
            x1=began,
            y0=0,
            y1=1,
            yref="paper",
            line={"color": GREY, "width": 1, "dash": "dash"},
        )
        # Labels alternate between two heights and point inwards, so that they neither overlap nor leave the chart.
        figure.add_annotation(
            x=began,
            y=1,
            yref="paper",
            yanchor="bottom",
            yshift=12 * (index % 2),
            xanchor="right" if release["first_ns"] > middle_ns else "left",
            text=escape_label(release["policy_release"]),
            showarrow=False,
            font={"size": 11},
        )


def over_time(
    traffic: Traffic, title: str, names: Sequence[str], *, by: str | None = None, height: int = 260
) -> None:
    """Draw a line for each named figure or, with `by`, for each of its lanes or models."""
    figure = go.Figure()
    for name in names:
        _add_lines(figure, traffic, name, by)
    unit = FIGURES[names[0]].unit
    figure.update_layout(showlegend=bool(by) or len(names) > 1)
    figure.update_yaxes(
        tickformat=_TICK_FORMATS[unit],
        rangemode="tozero",
        title="tokens" if unit in ("error", "tokens") else None,
    )
    times = {time for line in figure.data for time in line.x}
    if len(times) == 1:
        # Around a single point, Plotly would zoom in to a millisecond.
        time = pd.Timestamp(times.pop())
        margin = max(traffic.width, MINUTE)
        figure.update_xaxes(range=[time - margin, time + margin])
    mark_releases(figure, traffic)
    definitions = " ".join(FIGURES[name].definition for name in names)
    draw(title, figure, help=definitions, height=height)


def _add_lines(figure: go.Figure, traffic: Traffic, name: str, by: str | None) -> None:
    """Add the line for one named figure, or its line for each value of `by`."""
    if by:
        points = figures.breakdown(traffic, name, ["time", by])
        lines = {str(series): rows for series, rows in points.groupby(points[by].fillna(""))}
    else:
        points = figures.breakdown(traffic, name, ["time"])
        lines = {FIGURES[name].label: points}
    for series, rows in lines.items():
        if rows.empty:
            continue
        if by == "lane":
            # A lane that stays at zero is drawn only if every lane does.
            if points["value"].any() and not rows["value"].any():
                continue
            colour = LANE_COLOURS[series]
            dash = "solid"
        else:
            index = len(figure.data)
            colour = SERIES_COLOURS[index % len(SERIES_COLOURS)]
            dash = DASHES[index % len(DASHES)]
        clicks = clicks_to_buckets(
            traffic,
            subsets=figures.subsets_behind(traffic, name, series),
            starts=rows["time"],
            counts=rows["rows"],
            of=traffic.scope.services,
            on=series if by == "model" else None,
        )
        figure.add_scatter(
            x=clock(rows["time"]),
            y=rows["value"],
            name=escape_label(series or "no model"),
            mode="lines+markers",
            line={"color": colour, "width": 2, "dash": dash},
            marker={"size": 5},
            hovertemplate=f"%{{x}}: %{{y}}<br>{HOVER_REQUESTS}",
            customdata=clicks,
        )


def bars(
    *,
    names: Sequence[Any],
    values: Sequence[Any],
    texts: Sequence[str],
    clicks: Sequence[ClickData],
    unit: str,
    colours: Any = SERIES_COLOURS[0],
) -> go.Figure:
    """Return a chart with a horizontal bar for each name."""
    figure = go.Figure()
    if len(names):
        figure.add_bar(
            y=[escape_label(name) for name in names],
            x=list(values),
            orientation="h",
            marker_color=colours,
            customdata=clicks,
            text=list(texts),
            hovertemplate=f"%{{y}}: %{{text}}<br>{HOVER_REQUESTS}<extra></extra>",
        )
    figure.update_yaxes(autorange="reversed", type="category")
    figure.update_xaxes(title=unit, rangemode="tozero")
    return figure


def histogram(bins: pd.DataFrame, clicks: Sequence[ClickData], x_title: str) -> go.Figure:
    """Return a chart of the number of calls in each bin."""
    figure = go.Figure()
    if len(bins):
        figure.add_bar(
            x=bins["middle"],
            y=bins["calls"],
            width=0.95 * (bins["high"] - bins["low"]),
            marker_color=SERIES_COLOURS[0],
            customdata=clicks,
            hovertemplate="Calls around %{x}: %{y:,}<extra></extra>",
        )
    figure.update_xaxes(title=x_title, tickformat=",")
    figure.update_yaxes(title="calls")
    return figure
