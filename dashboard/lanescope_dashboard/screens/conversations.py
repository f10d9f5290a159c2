"""Conversations, dearest first."""

import math

import pandas as pd
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis import conversations
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_dashboard import links, widgets


def show(traffic: Traffic) -> None:
    widgets.heading("Conversations", traffic)
    opening = st.container()
    left, right = st.columns([4, 1])
    search = left.text_input("Search", key="q", bind="query-params", placeholder="Part of an id or a task")
    page = right.number_input("Page", 1, key="page", bind="query-params")
    rows = conversations.listed(traffic, search, page)
    if rows.empty and page > 1:
        page, rows = 1, conversations.listed(traffic, search)
        st.caption("There is no such page, so this is the first.")
    if rows.empty:
        st.info(
            "No conversation matches."
            if search.strip()
            else "No call in this range has a conversation id, or messages from which one could be told."
        )
        return
    found, top = int(rows["found"].iloc[0]), rows.iloc[0]
    with opening:
        sentence = (
            f"{wording.count(found, 'conversation')} had calls {wording.dates(*map(from_ns, traffic.extent))}"
        )
        if pd.notna(top["cost_usd"]):
            sentence += f", and cost {wording.usd(top['found_usd'])} in all"
            sentence += (
                f". The dearest cost {wording.usd(top['cost_usd'])} over {wording.count(top['calls'], 'call')}"
                * (page == 1)
            )
        widgets.lead(sentence + ".")
        widgets.caveats(traffic)
    st.caption(
        f"Page {page} of {math.ceil(found / conversations.PAGE):,}. Figures are of whole conversations. Click one to open it."
    )
    table(rows, height=600)


def table(rows: pd.DataFrame, *, key: str = "conversations", height: int | None = None) -> None:
    shown = pd.DataFrame(
        {
            "cost_usd": rows["cost_usd"],
            "service": rows["service"] + rows["simulated"].map({True: " (simulated)", False: ""}),
            "task": rows["task"],
            "time": rows["time"],
            "calls": rows["calls"],
            "priced_calls": rows["priced_calls"].where(rows["priced_calls"] < rows["calls"]),
            "peak_input": rows["peak_input_tokens"],
            "compactions": rows["compactions"].where(rows["compactions"] > 0),
            "lost_usd": rows["lost_usd"],
            "agent": rows["agent"],
            "model": rows["model"],
            "conversation": rows["conversation"],
        }
    )
    if (row := widgets.table(shown, key=key, height=height, drop_empty=True)) is not None:
        links.go("conversation", id=row["conversation"], of=rows.loc[row.name, "service"])
