"""The Rollout page shows what a service's policies saved, whether its candidate does harm, and how its releases differ."""

from functools import partial

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import analysis
from lanescope_collector.analysis.rollouts import status
from lanescope_collector.analysis.rollouts.savings import Saving
from lanescope_collector.analysis.rollouts.status import Trial
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.measures import measure_of
from lanescope_collector.wording import moment
from lanescope_dashboard import charts, comparisons, data, inputs, tables, text, widgets

CHARTS_IN_ROW = 3
MAX_SAVINGS = 4
_TICK_FORMATS = {"rate": "+.1~%", "usd": "+$,.4~f", "number": "+,.1~f", "score": "+.2~f"}
_BAND_COLOUR = "rgba(109,99,240,0.22)"
_MARGIN_COLOUR = "#D55E00"


def show(traffic: Traffic) -> None:
    if not widgets.has_allocations(traffic):
        widgets.explain_no_allocations(traffic, missing="what a policy saved, and whether it did harm")
        return
    trials = data.cached(("trials", traffic.scope), partial(status.trials, traffic.reader, traffic.scope))
    releases = comparisons.comparable_releases(traffic)
    service = _choose_service(traffic, [*(trial.service or "" for trial in trials), *releases])
    traffic = traffic.narrowed(services=(service,))
    own_trials = [trial for trial in trials if trial.service == service]
    if own_trials:
        _trial(traffic, _choose_trial(own_trials))
    else:
        text.lead(f"{service} had no rollout {widgets.date_range(traffic)}. To begin one:")
        st.code("lanescope rollout start candidate.toml --share 0.1", language=None)
        _savings(
            data.cached(("savings", traffic.scope), partial(analysis.savings, traffic.reader, traffic.scope))
        )
    if service in releases:
        st.subheader("Two releases side by side", anchor=False)
        comparisons.compare_releases(traffic, releases[service])
    comparisons.scores_by_drops(traffic)


def _choose_service(traffic: Traffic, preferred: list[str]) -> str:
    allocations = traffic.inventory[traffic.inventory["kind"] == "allocation"]
    services = list(dict.fromkeys([*preferred, *allocations["service"]]))
    if len(services) == 1:
        return str(services[0])
    return inputs.choice(
        "Service", name="of", options=services, clears=("first", "second", "trial"), width=360
    )


def _choose_trial(trials: list[Trial]) -> Trial:
    if len(trials) == 1:
        return trials[0]
    # One release name can cover several policies, so each choice also has the start of its id.
    by_name = {f"{trial.candidate_release} ({trial.rollout_id[:6]})": trial for trial in trials}
    return by_name[inputs.choice("Candidate", name="trial", options=list(by_name), width=360)]


def _trial(traffic: Traffic, trial: Trial) -> None:
    key = (trial, traffic.scope)
    found = data.cached(("status", key), partial(status.status, traffic.reader, trial, traffic.scope))
    message = found.message
    for guard in found.guards:
        message = message.replace(guard.figure, measure_of(guard.figure).label.lower())
    text.lead(f"{trial.in_words()} {message}")
    for note in found.notes:
        text.warn(note)
    if found.next_step:
        text.text("The next step:")
        st.code(found.next_step, language=None)
    _savings(found.savings)
    if not found.guards:
        return
    st.markdown(
        "**Guards**",
        help="A margin is the harm that must be ruled out. The intervals hold however often you look.",
    )
    text.text(found.conversations_in_words())
    tables.table(status.guard_rows(found))
    history = data.cached(("history", key), partial(status.history, traffic.reader, trial, traffic.scope))
    figures = list(dict.fromkeys(history["figure"]))
    for start in range(0, len(figures), CHARTS_IN_ROW):
        for column, figure in zip(st.columns(CHARTS_IN_ROW), figures[start:], strict=False):
            with column:
                chart = _narrowing(figure, history[history["figure"] == figure])
                charts.draw(text.plain_markdown(measure_of(figure).label), chart, height=220, clickable=False)
    if figures:
        st.caption(
            "Each chart shows the candidate less the live arm, with its interval. The dashed line is the margin."
        )


def _savings(savings: list[Saving]) -> None:
    if savings:
        st.markdown(
            "**Saving**", help="It holds the agent's behaviour fixed. The guards test whether that changed."
        )
    for saving in savings[:MAX_SAVINGS]:
        text.text(saving.in_words())


def _narrowing(figure: str, rows: pd.DataFrame) -> go.Figure:
    measure = measure_of(figure)
    conversations = rows["conversations"]
    margin = -rows["margin"] if measure.higher_is_better else rows["margin"]
    edge = {"mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
    chart = go.Figure()
    chart.add_scatter(x=conversations, y=rows["high"], **edge)
    chart.add_scatter(x=conversations, y=rows["low"], fill="tonexty", fillcolor=_BAND_COLOUR, **edge)
    chart.add_scatter(
        x=conversations,
        y=margin,
        mode="lines",
        line={"color": _MARGIN_COLOUR, "width": 1, "dash": "dash"},
        hoverinfo="skip",
    )
    chart.add_scatter(
        x=conversations,
        y=rows["candidate"] - rows["live"],
        mode="lines",
        line={"color": charts.SERIES_COLOURS[0], "width": 2},
        text=list(map(moment, rows["time"])),
        hovertemplate="%{y} after %{x:,} conversations, on %{text}<extra></extra>",
    )
    chart.update_layout(showlegend=False)
    chart.update_xaxes(title="conversations so far")
    chart.update_yaxes(tickformat=_TICK_FORMATS[measure.unit], zeroline=True, zerolinecolor=charts.GREY)
    return chart
