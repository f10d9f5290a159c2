"""The Conversations page lists conversations, most expensive first."""

import pandas as pd
import streamlit as st

from lanescope_collector import naming, wording
from lanescope_collector.analysis.spending import conversations
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import data, inputs, links, state, tables, text, widgets

MAX_PAGE = 99_999


def show(traffic: Traffic) -> None:
    summary_slot = st.container()
    search = inputs.search_box("Part of an id or a task")
    page = state.get_int("page", default=1, maximum=MAX_PAGE)
    rows = data.conversation_list(traffic, search, page)
    if rows.empty and page > 1:
        page = 1
        rows = data.conversation_list(traffic, search)
        state.warn_unusable("page", "is past the last page, so the first is shown")
    if rows.empty:
        if search:
            st.info("No conversation matches.")
        else:
            st.info("No call in this range has a conversation id, or messages from which to infer one.")
        return
    total = int(rows["found"].iloc[0])
    first_row = rows.iloc[0]
    sentence = f"{wording.count(total, 'conversation')} had calls {widgets.date_range(traffic)}"
    if pd.notna(first_row["cost_usd"]):
        sentence += f", and cost {wording.usd(first_row['found_usd'])} in total"
        if page == 1:
            calls = wording.count(first_row["calls"], "call")
            sentence += f". The most expensive cost {wording.usd(first_row['cost_usd'])} over {calls}"
    with summary_slot:
        text.lead(sentence + ".")
        widgets.caveats(traffic)
    st.caption("Each row's figures cover the whole conversation, with its subagents. Click a row to open it.")
    table(rows, height=600)
    inputs.pager(page, total_rows=total, page_size=conversations.PAGE_SIZE)


def table(rows: pd.DataFrame, *, key: str = "conversations", height: int = 400) -> None:
    """Draw a list of conversations, in which a click opens one."""
    rows = naming.with_titles(rows, data.names())
    subagents = rows.get("subagents", pd.Series(dtype=float))
    shown = pd.DataFrame(
        {
            "cost_usd": rows["cost_usd"],
            "title": rows["title"],
            "service": rows["service"] + rows["simulated"].map({True: " (simulated)", False: ""}),
            "task": rows["task"],
            "branch": rows["branch"],
            "time": rows["time"],
            "calls": rows["calls"],
            "subagents": subagents.where(subagents > 0),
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
