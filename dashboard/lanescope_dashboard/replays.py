"""A replay's result: in words, as figures, and as charts."""

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.whatif.results import Replay
from lanescope_dashboard import charts, links, tables, text

_FIGURES = {
    "input_cost_usd": ("Input cost", wording.usd),
    "selected_tokens": ("Tokens a request", wording.number),
    "token_hit_rate": ("Read from the cache", wording.share),
    "reusable_rate": ("Reusable share of input", wording.share),
    "cleared": ("Results and arguments cleared", wording.number),
    "revisits": ("Revisits of something cleared", wording.number),
    "failures": ("Failed requests", wording.number),
    "truncated_answers": ("Answers cut short", wording.number),
    "over_window": ("Calls whose model has a smaller window", wording.number),
    "drop_rate": ("Candidates dropped", wording.share),
    "history_drop_rate": ("History dropped, by tokens", wording.share),
    "starved_rate": ("Requests with a starved lane", wording.share),
    "utility": ("Utility a request", wording.number),
    "stranded_tokens": ("Stranded tokens a request", wording.number),
}


def summary(result: Replay) -> None:
    if warnings := result.warnings():
        text.warn(" ".join(warnings))
    text.lead(" ".join(result.findings()))


def figures(result: Replay) -> None:
    tables.table(
        [
            {"figure": label, "before": written(result.before[name]), "after": written(result.after[name])}
            for name, (label, written) in _FIGURES.items()
            if result.before[name] or result.after[name]
        ],
        height=500,
    )
    text.quiet(result.unknowns)


def timeline(result: Replay, *, by_call: bool) -> None:
    if (rows := pd.DataFrame(result.timeline)).empty:
        return
    across = rows["calls"].cumsum() if by_call else rows["time"]
    window = "The window" + ("" if by_call else " (mean input of a call)")
    for title, measure, unit in ((window, "tokens", "tokens"), ("The running input cost", "usd", "dollars")):
        figure = go.Figure()
        for side, colour in (
            (("before", charts.GREY), ("after", charts.SERIES_COLOURS[0]))
            if rows[f"{measure}_before"].any()
            else ()
        ):
            mode = "lines" if by_call or measure == "usd" else "markers"
            figure.add_scatter(
                x=across, y=rows[f"{measure}_{side}"], name=side, mode=mode, line={"color": colour}
            )
        figure.update_xaxes(title="call" if by_call else None).update_yaxes(title=unit, rangemode="tozero")
        charts.draw(title, figure, height=220, clickable=False)


def details(result: Replay, opens_conversation: tables.Opener) -> None:
    if result.dearer:
        more = f" (the first {len(result.dearer)} of {result.dearer_conversations:,})" * (
            result.dearer_conversations > len(result.dearer)
        )
        st.markdown(f"**Conversations that would get dearer**{more}")
        tables.table(result.dearer, key="dearer", opens=opens_conversation, hide=["service"])
    if result.lanes:
        st.markdown("**Drops and starvation**")
        tables.table(
            [row | {"event": wording.REASONS.get(row["event"], "The lane starved")} for row in result.lanes]
        )
    if result.most_changed:
        st.markdown("**The requests that change most**")
        tables.table(
            [
                row | {key: ", ".join(row[key]) or None for key in ("gained", "lost")}
                for row in result.most_changed
            ],
            key="changed",
            opens=lambda row: links.target("request", id=row["allocation_id"]),
            hide=["allocation_id", "trace_id"],
        )
    if solved := result.regret["solved"]:
        text.quiet(
            f"The exact solver did better on {result.regret['share_with_regret']:.0%} of {solved} sampled requests."
        )
