"""What the prompt cache served, what it could have, and what broke it."""

from typing import Any

import pandas as pd
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis import figures
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_dashboard import charts, links, widgets


def show(traffic: Traffic) -> None:
    widgets.heading("Cache", traffic)
    if traffic.calls.empty:
        return
    lost = figures.lost_by_cause(traffic)
    widgets.lead(_sentence(traffic, lost))
    if traffic.cache.empty:
        widgets.readings(traffic, ["token_hit_rate", "savings", "cost"])
        charts.over_time(traffic, "Token hit rate", [("token_hit_rate", "calls")], by="model")
        return
    widgets.readings(traffic, ["lost_usd", "token_hit_rate", "reusable", "agreement"])
    left, right = st.columns(2, gap="medium")
    with left:
        _causes(lost)
    with right:
        charts.over_time(
            traffic, "Actual against reusable", [("actual", "missed"), ("reusable", "missed")], height=300
        )
    st.markdown(
        "**Items that break the prefix**" + widgets.recent_note(traffic),
        help="A variable item that changes is ordinary. A stable or history item that does is worth mending.",
    )
    if (row := widgets.table(figures.prefix_breakers(traffic), key="breakers", drop_empty=True)) is not None:
        links.go("requests", subset=f"blamed:{row['candidate_id']}", of=row["service"])
    if not traffic.calls["prefix_calls"].any():
        return
    st.markdown(
        "**Stable prefixes**" + widgets.recent_note(traffic),
        help="An equal digest is intent, never proof of a hit.",
    )
    if (row := widgets.table(figures.prefixes(traffic), key="prefixes")) is not None:
        links.go("requests", subset=f"prefix:{row['prefix']}", of=row["service"])


def _sentence(traffic: Traffic, lost: pd.DataFrame) -> str:
    when, rate = (
        wording.dates(*map(from_ns, traffic.extent)),
        figures.reading(traffic, "token_hit_rate").value,
    )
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
    names, subsets = list(lost["cause"].map(wording.CAUSES)), [f"miss:{cause}" for cause in lost["cause"]]
    chart = charts.bars(
        names, list(lost["lost_usd" if priced else "lost_tokens"]), subsets, "dollars" if priced else "tokens"
    )
    texts = [
        f"{_dollars(row) if pd.notna(row['lost_usd']) else 'no price'} · {wording.count(row['calls'], 'call')}"
        for _, row in lost.iterrows()
    ]
    chart.update_traces(text=texts, texttemplate="%{text}", hovertemplate="%{y}: %{text}<extra></extra>")
    charts.draw(
        "Lost by cause", chart, height=300, help="Tokens that an earlier call also had, less the cache read."
    )
