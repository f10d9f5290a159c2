"""Conversations, dearest first."""

import pandas as pd
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.spending import conversations
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import data, links, state, tables, text, widgets


def show(traffic: Traffic) -> None:
    widgets.heading("Conversations", traffic)
    opening = st.container()
    search = state.search("Search", "q", "Part of an id or a task")
    page = state.whole_number("page", 1, 99_999)
    rows = data.conversation_list(traffic, search, page)
    if rows.empty and page > 1:
        page = 1
        rows = data.conversation_list(traffic, search)
        state.unusable("page", "is past the last, so the first is shown")
    if rows.empty:
        st.info(
            "No conversation matches."
            if search.strip()
            else "No call in this range has a conversation id, or messages from which one could be told."
        )
        return
    found = int(rows["found"].iloc[0])
    top = rows.iloc[0]
    with opening:
        sentence = f"{wording.count(found, 'conversation')} had calls {widgets.when(traffic)}"
        if pd.notna(top["cost_usd"]):
            sentence += f", and cost {wording.usd(top['found_usd'])} in all"
            sentence += (
                f". The dearest cost {wording.usd(top['cost_usd'])} over {wording.count(top['calls'], 'call')}"
                * (page == 1)
            )
        text.lead(sentence + ".")
        widgets.caveats(traffic)
    st.caption("Figures are of whole conversations. Click one to open it.")
    table(rows, height=600)
    state.pager(found, conversations.PAGE)


def table(rows: pd.DataFrame, *, key: str = "conversations", height: int = 400) -> None:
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
    tables.table(
        shown.assign(of=rows["service"]),
        key=key,
        opens=lambda row: links.target("conversation", id=row["conversation"], of=row["of"]),
        hide=["of"],
        height=height,
    )
