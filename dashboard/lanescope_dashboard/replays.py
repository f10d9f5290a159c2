"""Draws the result of a replay: as sentences, as figures and as charts."""

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.whatif.results import Replay
from lanescope_dashboard import charts, links, tables, text
from lanescope_dashboard.clocks import clock

# Each figure's label, and the function that formats its value.
_FIGURES = {
    "input_cost_usd": ("Input cost", wording.usd),
    "selected_tokens": ("Tokens per request", wording.number),
    "token_hit_rate": ("Read from the cache", wording.share),
    "reusable_rate": ("Reusable share of input", wording.share),
    "added_compactions": ("Compactions added", wording.number),
    "capped_results": ("Results shortened", wording.number),
    "cleared": ("Results and arguments cleared", wording.number),
    "revisits": ("Revisits of cleared content", wording.number),
    "failures": ("Failed requests", wording.number),
    "truncated_answers": ("Answers cut short", wording.number),
    "over_window": ("Calls whose model has a smaller window", wording.number),
    "drop_rate": ("Candidates dropped", wording.share),
    "history_drop_rate": ("History dropped, by tokens", wording.share),
    "starved_rate": ("Requests with a starved lane", wording.share),
    "utility": ("Utility per request", wording.number),
    "stranded_tokens": ("Stranded tokens per request", wording.number),
}


def summary(result: Replay) -> None:
    if warnings := result.warnings():
        text.warn(" ".join(warnings))
    text.lead(" ".join(result.findings()))


def figures(result: Replay) -> None:
    """Draw a table of the figures before and after, without those that are zero or unknown in both."""
    rows = []
    for name, (label, format_value) in _FIGURES.items():
        before = result.before[name]
        after = result.after[name]
        if before or after:
            rows.append({"figure": label, "before": format_value(before), "after": format_value(after)})
    tables.table(rows, height=500)
    text.quiet(result.unknowns)


def timeline(result: Replay, *, by_call: bool) -> None:
    """Draw the input tokens and the cumulative cost before and after, by call or over time."""
    rows = pd.DataFrame(result.timeline)
    if rows.empty:
        return
    tokens_title = "Input tokens per call" if by_call else "Mean input tokens per call"
    _before_and_after(tokens_title, rows, measure="tokens", unit="tokens", by_call=by_call)
    _before_and_after("Cumulative input cost", rows, measure="usd", unit="dollars", by_call=by_call)


def _before_and_after(title: str, rows: pd.DataFrame, *, measure: str, unit: str, by_call: bool) -> None:
    x = rows["calls"].cumsum() if by_call else clock(rows["time"])
    mode = "lines" if by_call or measure == "usd" else "markers"
    figure = go.Figure()
    if rows[f"{measure}_before"].any():
        for side, colour in (("before", charts.GREY), ("after", charts.SERIES_COLOURS[0])):
            figure.add_scatter(x=x, y=rows[f"{measure}_{side}"], name=side, mode=mode, line={"color": colour})
    figure.update_xaxes(title="call" if by_call else None)
    figure.update_yaxes(title=unit, rangemode="tozero")
    charts.draw(title, figure, height=220, clickable=False)


def details(result: Replay, opens_conversation: tables.Opener) -> None:
    """Draw the conversations, lanes and requests that the policy would change."""
    if result.dearer:
        title = "**Conversations that would cost more**"
        if result.dearer_conversations > len(result.dearer):
            title += f" (the first {len(result.dearer)} of {result.dearer_conversations:,})"
        st.markdown(title)
        tables.table(result.dearer, key="more_expensive", opens=opens_conversation, hide=["service"])
    if result.lanes:
        st.markdown("**Drops and starvation**")
        rows = [
            row | {"event": wording.REASONS.get(row["event"], "The lane starved")} for row in result.lanes
        ]
        tables.table(rows)
    if result.most_changed:
        st.markdown("**Requests that would change most**")
        rows = []
        for row in result.most_changed:
            gained = ", ".join(row["gained"]) or None
            lost = ", ".join(row["lost"]) or None
            rows.append(row | {"gained": gained, "lost": lost})
        tables.table(
            rows,
            key="changed",
            opens=lambda row: links.target("request", id=row["allocation_id"]),
            hide=["allocation_id", "trace_id"],
        )
    if solved := result.regret["solved"]:
        share = result.regret["share_with_regret"]
        text.quiet(
            f"An exact solver found a better selection for {wording.share(share)} of {solved} sampled requests."
        )
