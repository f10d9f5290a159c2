"""Which lanes starve, and where their tokens go."""

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope.vocabulary import LANES
from lanescope_collector import wording
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_dashboard import charts, links, tables, text, widgets
from lanescope_dashboard.palette import LANE_COLOURS


def show(traffic: Traffic) -> None:
    widgets.heading("Lanes", traffic)
    if widgets.needs_allocator(traffic, "what each lane was offered, what it dropped, and why"):
        return
    starved = figures.starved_by_service(traffic)
    dropped = figures.most_dropped(traffic)
    text.lead(_sentence(traffic, starved, dropped))
    widgets.readings(traffic, ["starved", "stranded", "failed"])
    left, right = st.columns([3, 2], gap="medium")
    with left:
        charts.draw("Starvation by lane", _heat_map(traffic), help=figures.FIGURES["starved"].definition)
        charts.draw("Where offered tokens went", _flow(traffic), height=340, clickable=False)
    with right:
        st.markdown("**Starved lanes, by service**")
        tables.table(
            starved,
            key="starved",
            opens=lambda row: links.target("requests", subset=f"starved:{row['lane']}", of=row["service"]),
            empty="No lane starved.",
            height=280,
        )
        charts.draw("Stranded capacity", _stranded(traffic), help=figures.FIGURES["stranded"].definition)
    st.markdown("**Drops by lane and reason**")
    tables.table(
        figures.drops_by_reason(traffic),
        key="reasons",
        opens=lambda row: links.target("requests", subset=f"dropped:{row['lane']}:{row['reason']}"),
    )
    st.markdown("**Most-dropped candidates**" + widgets.recent_note(traffic))
    reasons = [
        wording.REASONS[first] if first == last else "Several"
        for first, last in zip(dropped["first_reason"], dropped["last_reason"], strict=True)
    ]
    tables.table(
        dropped.assign(why=reasons),
        key="dropped",
        opens=lambda row: links.target(
            "requests",
            subset=[f"candidate_dropped:{row['candidate_id']}", f"in_lane:{row['lane']}"],
            of=row["service"],
            start=traffic.recent.since,
        ),
        hide=["first_reason", "last_reason"],
    )


def _sentence(traffic: Traffic, starved: pd.DataFrame, dropped: pd.DataFrame) -> str:
    sentence = f"No lane starved in {wording.count(traffic.requests['requests'].sum(), 'request')} {widgets.when(traffic)}."
    if len(starved):
        top = starved.iloc[0]
        sentence = (
            f"The {top['lane']} lane of {top['service']} starved most {widgets.when(traffic)}: "
            f"in {wording.count(top['requests'], 'request')}, {wording.share(top['share'])} of those that used it."
        )
    if len(dropped):
        top = dropped.iloc[0]
        sentence += f" {top['candidate_id']} of {top['service']} was dropped most, {wording.count(top['drops'], 'time')}."
    return sentence


def _stranded(traffic: Traffic) -> go.Figure:
    rows = figures.stranded_by_lane(traffic)
    names = list(rows["lane"])
    values = list(rows["value"])
    marks = [
        charts.behind([f"lane_stranded:{lane}"], count)
        for lane, count in zip(names, rows["rows"], strict=True)
    ]
    texts = list(map(wording.number, values))
    colours = [LANE_COLOURS[lane] for lane in names]
    return charts.bars(names, values, texts, marks, "tokens a request", colours)


def _heat_map(traffic: Traffic) -> go.Figure:
    rows = figures.breakdown(traffic, "lane_starved", ["time", "lane"])
    figure = go.Figure()
    # Bars, because Plotly's own heat map reports no clicks.
    width = traffic.width_ns / 1e6
    for lane, cells in rows.groupby("lane"):
        figure.add_bar(
            x=cells["time"], y=[0.9] * len(cells), base=LANES.index(lane) - 0.45, width=0.94 * width, offset=0,
            marker={"color": cells["value"], "coloraxis": "coloraxis"},
            customdata=[charts.behind([f"starved:{lane}"], count, **charts.during(traffic, time))
                        for time, count in zip(cells["time"], cells["rows"], strict=True)],
            hovertemplate=f"{lane}: starved in %{{marker.color:.2~%}}, {charts.ROWS}<br>%{{x}}<extra></extra>",
        )  # fmt: skip
    # Ever more opaque, so that more stands out more in both themes.
    scale = [[0, "rgba(138,148,166,0.12)"], [0.25, "rgba(108,99,240,0.5)"], [1, "rgba(108,99,240,1)"]]
    figure.update_layout(
        barmode="overlay",
        showlegend=False,
        coloraxis={
            "colorscale": scale,
            "cmin": 0,
            "cmax": 1,
            "colorbar": {"tickformat": ".0%", "thickness": 12},
        },
    )
    figure.update_yaxes(
        tickvals=list(range(len(LANES))),
        ticktext=LANES,
        range=[len(LANES) - 0.5, -0.5],
        showgrid=False,
        zeroline=False,
    )
    charts.mark_releases(figure, traffic)
    return figure


def _flow(traffic: Traffic) -> go.Figure:
    rows = figures.token_flow(traffic)
    if rows.empty:
        return go.Figure()
    names = list(dict.fromkeys([*rows["lane"], *rows["outcome"]]))
    faint = ["rgba({},{},{},0.4)".format(*bytes.fromhex(LANE_COLOURS[lane][1:])) for lane in rows["lane"]]
    sankey = go.Sankey(
        node={
            "label": [wording.REASONS.get(name, name.capitalize()) for name in names],
            "color": [LANE_COLOURS.get(name, charts.GREY) for name in names],
            "pad": 14,
            "line": {"width": 0},
        },
        link={
            "source": list(map(names.index, rows["lane"])),
            "target": list(map(names.index, rows["outcome"])),
            "value": list(rows["tokens"]),
            "color": faint,
        },
        valueformat=",.0f",
        valuesuffix=" tokens",
        textfont={
            "shadow": "none",
            "size": 13,
            "color": "#FAFAFA" if st.context.theme.type == "dark" else "#31333F",
        },
    )
    return go.Figure(sankey)
