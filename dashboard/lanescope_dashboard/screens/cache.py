"""What the prompt cache served, what it could have, and what broke it."""

from typing import Any

import pandas as pd
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_dashboard import charts, links, tables, text, widgets


def show(traffic: Traffic) -> None:
    widgets.heading("Cache", traffic)
    if traffic.calls.empty:
        return
    lost = figures.lost_by_cause(traffic)
    text.lead(_sentence(traffic, lost))
    if traffic.cache.empty:
        widgets.readings(traffic, ["token_hit_rate", "savings", "cost"])
        charts.over_time(traffic, "Token hit rate", ["token_hit_rate"], by="model")
        return
    widgets.readings(traffic, ["lost_usd", "token_hit_rate", "reusable", "agreement"])
    left, right = st.columns(2, gap="medium")
    with left:
        _causes(lost)
    with right:
        charts.over_time(traffic, "Actual against reusable", ["actual", "reusable"], height=300)
    st.markdown(
        "**Items that break the prefix**" + widgets.recent_note(traffic),
        help="A variable item that changes is ordinary. A stable or history item that does is worth mending.",
    )
    since = traffic.recent.since
    tables.table(
        figures.prefix_breakers(traffic),
        key="breakers",
        opens=lambda row: links.target(
            "requests",
            subset=[f"blamed:{row['candidate_id']}", f"miss:{row['cause']}", f"role:{row['role']}"],
            of=row["service"],
            start=since,
        ),
    )
    if not traffic.calls["prefix_calls"].any():
        return
    st.markdown(
        "**Stable prefixes**" + widgets.recent_note(traffic),
        help="An equal digest is intent, never proof of a hit.",
    )
    tables.table(
        figures.prefixes(traffic).fillna({"model": ""}),
        key="prefixes",
        opens=lambda row: links.target(
            "requests", subset=f"prefix:{row['prefix']}", of=row["service"], on=row["model"], start=since
        ),
    )


def _sentence(traffic: Traffic, lost: pd.DataFrame) -> str:
    when = widgets.when(traffic)
    rate = figures.reading(traffic, "token_hit_rate").value
    if rate is None:
        return f"No call reported its cache reads {when}."
    if traffic.cache.empty:
        return f"The cache served {rate:.0%} of the input {when}. The spans carry no messages, so misses have no known cause."
    if lost.empty:
        return f"The cache served {rate:.0%} of the input {when}, and lost nothing that it could have served."
    top = lost.iloc[0]
    sentence = f"The dearest cause of misses {when}: {wording.CAUSES[top['cause']].lower()}, "
    sentence += f"in {wording.count(top['calls'], 'call')}. That lost {top['lost_tokens']:,.0f} tokens"
    if pd.notna(top["lost_usd"]):
        sentence += (
            f", or {_dollars(top)} of the {_dollars(lost.sum(numeric_only=True))} that all misses cost"
        )
    return sentence + "."


def _dollars(row: "pd.Series[Any]") -> str:
    return "at least " * bool(row["unpriced_tokens"] > 0) + wording.usd(row["lost_usd"])


def _causes(lost: pd.DataFrame) -> None:
    # Dollars set the bars' lengths only if every lost token has a price.
    priced = not lost["unpriced_tokens"].sum()
    texts = [_dollars(row) if pd.notna(row["lost_usd"]) else "no price" for _, row in lost.iterrows()]
    marks = [
        charts.behind([f"miss:{cause}"], calls)
        for cause, calls in zip(lost["cause"], lost["calls"], strict=True)
    ]
    values = list(lost["lost_usd" if priced else "lost_tokens"])
    chart = charts.bars(
        list(lost["cause"].map(wording.CAUSES)), values, texts, marks, "dollars" if priced else "tokens"
    )
    charts.draw(
        "Lost by cause", chart, height=300, help="Tokens that an earlier call also had, less the cache read."
    )
