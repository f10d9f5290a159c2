"""The Lanes page shows which lanes starve, and where their tokens go."""

from functools import partial

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope.vocabulary import LANES
from lanescope_collector import wording
from lanescope_collector.analysis.findings.checks import lanes as lane_checks
from lanescope_collector.analysis.findings.finding import faulty_periods
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_collector.analysis.trends.definitions import FIGURES
from lanescope_dashboard import charts, data, links, tables, text, widgets
from lanescope_dashboard.clocks import clock
from lanescope_dashboard.palette import LANE_COLOURS

# An oversized reserve is shown in place of the starvation that it causes.
FINDINGS = (*(kind.name for kind in lane_checks.KINDS), "reserve_oversized")
# Higher values are more opaque, so that they stand out in both the light and the dark theme.
_HEAT_SCALE = [[0, "rgba(138,148,166,0.12)"], [0.25, "rgba(108,99,240,0.5)"], [1, "rgba(108,99,240,1)"]]
_CELL_HEIGHT = 0.9


def show(traffic: Traffic) -> None:
    if not widgets.has_allocations(traffic):
        widgets.explain_no_allocations(
            traffic, missing="what each lane was offered, what it dropped, and why"
        )
        return
    starved = _starved_lanes(traffic)
    dropped = data.cached(("dropped", traffic.scope), partial(figures.most_dropped, traffic))
    if not starved.empty:
        # The candidates of the lane that starved most come first.
        worst = starved.iloc[0]
        is_other = (dropped["service"] != worst["service"]) | (dropped["lane"] != worst["lane"])
        dropped = pd.concat([dropped[~is_other], dropped[is_other]])
    text.lead(_sentence(traffic, starved, dropped))
    with widgets.worst_findings(traffic, FINDINGS):
        _details(traffic, starved, dropped)


def _details(traffic: Traffic, starved: pd.DataFrame, dropped: pd.DataFrame) -> None:
    widgets.metrics(traffic, ["starved", "stranded", "failed"])
    left, right = st.columns([3, 2], gap="medium")
    with left:
        charts.draw("Starvation by lane", _heat_map(traffic), help=FIGURES["starved"].definition)
        charts.draw("Where offered tokens went", _flow(traffic), height=340, clickable=False)
    with right:
        st.markdown(
            "**Starved lanes, by service**",
            help="A share is of the requests that used the lane while it starved.",
        )
        tables.table(
            starved,
            key="starved",
            opens=lambda row: links.target("requests", subset=f"starved:{row['lane']}", of=row["service"]),
            empty="No lane starved.",
            height=280,
        )
        charts.draw("Stranded capacity", _stranded(traffic), help=FIGURES["stranded"].definition)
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
            candidate=row["candidate_id"],
        ),
        hide=["first_reason", "last_reason"],
    )


def _starved_lanes(traffic: Traffic) -> pd.DataFrame:
    """Return the starved lanes. As in a finding, a lane's share is of the time in which it starved."""
    rows = figures.starved_by_service(traffic)
    for period in faulty_periods(traffic, traffic.lanes, hits="starved", total="requests", by=["lane"]):
        is_its_lane = (rows["service"] == period.key["service"]) & (rows["lane"] == period.key["lane"])
        rows.loc[is_its_lane, "share"] = period.share
    return rows


def _sentence(traffic: Traffic, starved: pd.DataFrame, dropped: pd.DataFrame) -> str:
    if starved.empty:
        requests = wording.count(traffic.requests["requests"].sum(), "request")
        sentence = f"No lane starved in {requests} {widgets.date_range(traffic)}."
    else:
        lane = starved.iloc[0]
        requests = wording.count(lane["requests"], "request")
        sentence = f"The {lane['lane']} lane of {lane['service']} starved most often, in {requests}."
    if not dropped.empty:
        candidate = dropped.iloc[0]
        times = wording.count(candidate["drops"], "time")
        sentence += f" The {candidate['lane']} lane of {candidate['service']} dropped {candidate['candidate_id']!r} {times}."
    return sentence


def _stranded(traffic: Traffic) -> go.Figure:
    rows = figures.stranded_by_lane(traffic)
    lanes = list(rows["lane"])
    clicks = [
        charts.click_to_list([f"lane_stranded:{lane}"], count)
        for lane, count in zip(lanes, rows["rows"], strict=True)
    ]
    return charts.bars(
        names=lanes,
        values=list(rows["value"]),
        texts=[wording.number(value) for value in rows["value"]],
        clicks=clicks,
        unit="tokens per request",
        colours=[LANE_COLOURS[lane] for lane in lanes],
    )


def _heat_map(traffic: Traffic) -> go.Figure:
    """Return a heat map of starvation. Its cells are bars, because Plotly's own heat map reports no clicks."""
    rows = figures.breakdown(traffic, "lane_starved", ["time", "lane"])
    figure = go.Figure()
    bucket_ms = traffic.width_ns / charts.NS_PER_MS
    for lane, cells in rows.groupby("lane"):
        clicks = charts.clicks_to_buckets(
            traffic, subsets=[f"starved:{lane}"], starts=cells["time"], counts=cells["rows"]
        )
        figure.add_bar(
            x=clock(cells["time"]),
            y=[_CELL_HEIGHT] * len(cells),
            base=LANES.index(lane) - _CELL_HEIGHT / 2,
            width=0.94 * bucket_ms,
            offset=0,
            marker={"color": cells["value"], "coloraxis": "coloraxis"},
            customdata=clicks,
            hovertemplate=f"{lane}: starved in %{{marker.color:.2~%}}, {charts.HOVER_REQUESTS}<br>%{{x}}<extra></extra>",
        )
    figure.update_layout(
        barmode="overlay",
        showlegend=False,
        coloraxis={
            "colorscale": _HEAT_SCALE,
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
    """Return a Sankey diagram of the tokens that flow from each lane to each outcome."""
    rows = figures.token_flow(traffic)
    if rows.empty:
        return go.Figure()
    nodes = list(dict.fromkeys([*rows["lane"], *rows["outcome"]]))
    text_colour = "#FAFAFA" if st.context.theme.type == "dark" else "#31333F"
    sankey = go.Sankey(
        node={
            "label": [wording.REASONS.get(name, name.capitalize()) for name in nodes],
            "color": [LANE_COLOURS.get(name, charts.GREY) for name in nodes],
            "pad": 14,
            "line": {"width": 0},
        },
        link={
            "source": [nodes.index(lane) for lane in rows["lane"]],
            "target": [nodes.index(outcome) for outcome in rows["outcome"]],
            "value": list(rows["tokens"]),
            "color": [_translucent(LANE_COLOURS[lane]) for lane in rows["lane"]],
        },
        valueformat=",.0f",
        valuesuffix=" tokens",
        textfont={"shadow": "none", "size": 13, "color": text_colour},
    )
    return go.Figure(sankey)


def _translucent(hex_colour: str) -> str:
    red, green, blue = bytes.fromhex(hex_colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},0.4)"
