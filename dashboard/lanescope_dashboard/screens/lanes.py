"""Which lanes starve, and where their tokens go."""

import plotly.graph_objects as go
import streamlit as st

from lanescope.vocabulary import LANES
from lanescope_collector.analysis import figures
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, links, widgets
from lanescope_dashboard.palette import LANE_COLOURS


def show(traffic: Traffic) -> None:
    widgets.heading("Lanes", traffic)
    if widgets.needs_allocator(traffic, "what each lane was offered, what it dropped, and why"):
        return
    widgets.readings(traffic, ["starved", "stranded", "failed"])
    charts.draw("Starvation by lane", _heat_map(traffic), help=figures.FIGURES["starved"].definition)
    left, right = st.columns([3, 2], gap="medium")
    with left:
        charts.draw("Where offered tokens went", _flow(traffic), height=340)
    with right:
        rows = figures.stranded_by_lane(traffic)
        names = list(rows["lane"])
        chart = charts.bars(
            names,
            list(rows["value"]),
            [f"lane_stranded:{lane}" for lane in names],
            "tokens a request",
            [LANE_COLOURS[lane] for lane in names],
        )
        charts.draw("Stranded capacity", chart, help=figures.FIGURES["stranded"].definition, height=340)
    left, right = st.columns([2, 3], gap="medium")
    with left:
        st.markdown("**Drops by lane and reason**")
        if (row := widgets.table(figures.drops_by_reason(traffic), key="reasons")) is not None:
            links.go("requests", subset=f"dropped:{row['lane']}:{row['reason']}")
    with right:
        st.markdown("**Most-dropped candidates**" + widgets.recent_note(traffic))
        if (
            row := widgets.table(figures.most_dropped(traffic), key="dropped", hide=["priority"])
        ) is not None:
            links.go(
                "requests", subset=f"candidate_dropped:{row['candidate_id']}", start=traffic.recent.since
            )


def _heat_map(traffic: Traffic) -> go.Figure:
    rows, figure = figures.breakdown(traffic, "lane_starved", ["time", "lane"]), go.Figure()
    # Bars, because Plotly's own heat map reports no clicks.
    width = traffic.width_ns / 1e6
    for lane, cells in rows.groupby("lane"):
        figure.add_bar(
            x=cells["time"], y=[0.9] * len(cells), base=LANES.index(lane) - 0.45, width=0.94 * width, offset=0,
            marker={"color": cells["value"], "coloraxis": "coloraxis"},
            customdata=[charts.target(f"starved:{lane}", time, traffic) for time in cells["time"]],
            hovertemplate=f"{lane}: starved in %{{marker.color:.0%}} of requests<br>%{{x}}<extra></extra>",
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
            "label": names,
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
