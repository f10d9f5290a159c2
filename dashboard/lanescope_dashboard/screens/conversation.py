"""The Conversation page shows one conversation: its window call by call, its cost, and its lanes."""

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import naming, wording
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.spending import conversations
from lanescope_collector.analysis.spending.conversations import Conversation
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, data, inputs, links, state, tables, text
from lanescope_dashboard.palette import KIND_COLOURS, LANE_COLOURS
from lanescope_dashboard.screens import conversations as conversations_page
from lanescope_dashboard.screens.cost import UNINFORMATIVE_KINDS

ERROR_COLOUR = "#E5484D"
# Up to this many calls, the axis has a tick for each.
MAX_TICKS = 12
# These place the markers, as multiples of the height of the tallest column.
_COMPACTION_HEIGHT = 1.16
_SUBAGENT_HEIGHT = 1.1
_MARKER_GAP = 0.035
_CALL_COLUMNS = [
    "id",
    "number",
    "time",
    "input_tokens",
    "cache_read_tokens",
    "output_tokens",
    "cost_usd",
    "cache_miss",
    "blamed",
    "lost_usd",
    "error",
]


def show(traffic: Traffic) -> None:
    st.header("Conversation", anchor=False)
    name = state.get("id")
    service = state.get("of")
    conversation = None
    lanes = pd.DataFrame()
    if scope := conversations.extent(traffic.reader, service, name):
        conversation = conversations.conversation(traffic.reader, scope, name)
        if "allocation" in set(traffic.within(scope).inventory["kind"]):
            lanes = requests.conversation_lanes(traffic.reader, scope, name)
    if conversation is None and lanes.empty:
        st.info("The store has no such conversation.")
        links.link("conversations", "All conversations", "forum")
        return
    session = data.names().session(name)
    if session.title:
        text.text(session.title, "title")
    facts = [service, name, session.branch]
    if conversation:
        facts += [conversation.totals["task"], conversation.totals["model"]]
        if conversation.totals["simulated"]:
            facts.append("simulated")
    text.quiet(" · ".join(fact for fact in facts if isinstance(fact, str)))
    if conversation:
        _summary(conversation, service)
        _window(conversation)
    else:
        dates = wording.dates(lanes["time"].min(), lanes["time"].max())
        text.lead(f"{wording.count(lanes['id'].nunique(), 'request')} {dates}, and no model call.")
    if not lanes.empty:
        _lanes(lanes)
    if conversation:
        _tables(conversation)


def _summary(conversation: Conversation, service: str) -> None:
    totals = conversation.totals
    text.lead(_sentence(conversation))
    caveat_counts = {
        "no price or no usage": totals["calls"] - totals["priced_calls"],
        "a guessed price": conversation.calls["price_guessed"].sum(),
        "an estimated output": conversation.calls["output_estimated"].sum(),
    }
    caveats = [f"{count:,} had {caveat}" for caveat, count in caveat_counts.items() if count]
    if caveats:
        text.quiet(f"Of these calls, {'; '.join(caveats)}.")
    links.link(
        "what_if",
        "Try a policy on this conversation",
        "science",
        target=service,
        conversation=totals["conversation"],
        **state.drafts("what_if", exclude="target"),
    )
    parent = totals["parent_conversation"]
    if pd.notna(parent):
        links.link(
            "conversation",
            "The conversation that started this subagent",
            "arrow_upward",
            id=parent,
            of=service,
        )


def _sentence(conversation: Conversation) -> str:
    totals = conversation.totals
    subagents = conversation.subagents
    calls = wording.count(totals["calls"] + subagents["calls"].sum(), "call")
    sentence = f"{calls} {wording.dates(totals['time'], totals['last_time'])}"
    subagents_usd = subagents["cost_usd"].sum()
    if pd.isna(totals["cost_usd"]):
        sentence += ", with no known price."
    else:
        sentence += f" cost {wording.usd(totals['cost_usd'] + subagents_usd)}."
    if len(subagents):
        helpers = f"{wording.count(len(subagents), 'subagent')} at {wording.usd(subagents_usd)}"
        sentence += f" That includes {helpers}, which the figures below leave out."
    if pd.notna(totals["peak_input_tokens"]):
        sentence += f" The window peaked at {totals['peak_input_tokens']:,.0f} tokens"
        if totals["compactions"]:
            sentence += f", and was compacted {wording.count(totals['compactions'], 'time')}"
        sentence += "."
    kinds = conversation.by_kind()
    known_kinds = kinds[~kinds["kind"].isin(UNINFORMATIVE_KINDS)]
    if len(known_kinds) and totals["cost_usd"] > 0:
        largest = known_kinds.iloc[0]
        sentence += f" {wording.KINDS[largest['kind']]} cost {wording.usd(largest['cost_usd'])}."
    if totals["lost_usd"] > 0:
        sentence += f" Cache misses cost {wording.usd(totals['lost_usd'])}."
    return sentence


def _choose_calls(total: int) -> tuple[int, int]:
    """Return the numbers of the first and last calls to chart. A long conversation gets a slider to choose them."""
    if total <= conversations.MAX_COLUMNS:
        return 1, total

    def on_change(ends: tuple[int, int]) -> None:
        state.update(first=str(ends[0]), last=str(ends[1]))

    first = state.get_int("first", default=1, maximum=total)
    last = state.get_int("last", default=total, maximum=total)
    if first > last:
        first, last = last, first
    st.slider("Calls", min_value=1, max_value=total, **inputs.bind("calls", (first, last), on_change))
    return first, last


def _window(conversation: Conversation) -> None:
    """Draw each call's input as a column, stacked by kind."""
    first, last = _choose_calls(len(conversation.calls))
    columns, calls_per_column = conversation.columns(first, last)
    by_kind = conversation.parts.groupby(["number", "kind"], as_index=False)[["tokens"]].sum()
    parts = by_kind.merge(columns[["number", "at", "id", "time"]], on="number")
    figure = go.Figure()
    for kind, colour in KIND_COLOURS.items():
        rows = parts[parts["kind"] == kind]
        if kind == "output" or rows.empty:
            continue
        figure.add_bar(
            x=rows["at"],
            y=rows["tokens"],
            width=calls_per_column,
            name=wording.KINDS[kind],
            customdata=_clicks(rows),
            marker={"color": colour, "line": {"width": 0}},
            hovertext=rows["number"],
            hovertemplate="Call %{hovertext}: %{y:,} tokens",
        )
    calls = conversation.calls[conversation.calls["number"].between(first, last)]
    subagents = conversation.subagents[conversation.subagents["number"].between(first, last)]
    tallest = calls["input_tokens"].max() if calls["input_tokens"].notna().any() else 1
    _mark_compactions(figure, calls, tallest)
    _mark_subagents(figure, subagents, tallest)
    _mark_misses(figure, calls, tallest)
    _mark_failures(figure, calls, tallest)
    figure.update_layout(barmode="stack", legend_traceorder="normal", showlegend=True)
    figure.update_xaxes(title="call", range=[first - 0.5, last + 0.5])
    figure.update_yaxes(title="input tokens")
    if last - first < MAX_TICKS:
        figure.update_xaxes(dtick=1)
    title = "The window, call by call"
    if calls_per_column > 1:
        title += f" (each column shows the largest of {calls_per_column} calls)"
    charts.draw(title, figure, height=400, help=f"Click a column to open its call. {wording.UNSEEN}")


def _mark_compactions(figure: go.Figure, calls: pd.DataFrame, tallest: float) -> None:
    compacted = calls[calls["compacted"]]
    for number in compacted["number"]:
        figure.add_vline(number - 0.5, line={"color": charts.GREY, "width": 1, "dash": "dash"})
    _add_markers(
        figure,
        compacted,
        name="Compaction",
        symbol="triangle-down",
        colour=charts.SERIES_COLOURS[0],
        heights=[_COMPACTION_HEIGHT * tallest] * len(compacted),
        notes=[f"Call {number}: the history was compacted" for number in compacted["number"]],
    )


def _mark_subagents(figure: go.Figure, subagents: pd.DataFrame, tallest: float) -> None:
    notes = [
        f"A subagent: {wording.count(calls, 'call')}, {wording.usd(cost)}"
        for calls, cost in zip(subagents["calls"], subagents["cost_usd"], strict=True)
    ]
    _add_markers(
        figure,
        subagents,
        name="Subagent",
        symbol="diamond",
        colour=charts.SERIES_COLOURS[4],
        heights=[_SUBAGENT_HEIGHT * tallest] * len(subagents),
        notes=notes,
    )


def _mark_misses(figure: go.Figure, calls: pd.DataFrame, tallest: float) -> None:
    missed = calls[calls["cause"].notna()]
    notes = [
        f"Call {row['number']}: {wording.CAUSES[row['cause']]}. "
        f"{row['lost_tokens']:,.0f} tokens lost, {wording.usd(row['lost_usd'])}"
        for row in missed.to_dict("records")
    ]
    heights = missed["input_tokens"] + _MARKER_GAP * tallest
    _add_markers(
        figure, missed, name="Cache miss", symbol="x", colour=ERROR_COLOUR, heights=heights, notes=notes
    )


def _mark_failures(figure: go.Figure, calls: pd.DataFrame, tallest: float) -> None:
    failed = calls[calls["error"].notna()]
    notes = [
        charts.escape_label(f"Call {number}: {error}")
        for number, error in zip(failed["number"], failed["error"], strict=True)
    ]
    _add_markers(
        figure,
        failed,
        name="Failed or cancelled",
        symbol="circle-open",
        colour=ERROR_COLOUR,
        heights=failed["input_tokens"].fillna(0) + _MARKER_GAP * tallest,
        notes=notes,
    )


def _add_markers(
    figure: go.Figure,
    rows: pd.DataFrame,
    *,
    name: str,
    symbol: str,
    colour: str,
    heights: object,
    notes: list[str],
) -> None:
    if rows.empty:
        return
    figure.add_scatter(
        x=rows["number"],
        y=heights,
        name=name,
        mode="markers",
        hovertext=notes,
        hoverinfo="text",
        marker={"symbol": symbol, "size": 10, "color": colour},
        customdata=_clicks(rows) if "id" in rows else None,
    )


def _clicks(rows: pd.DataFrame) -> list[charts.ClickData]:
    return charts.clicks_to_requests(rows["id"], rows["time"])


def _lanes(lanes: pd.DataFrame) -> None:
    """Draw each request's selected tokens, stacked by lane, under a line for the tokens that were offered."""
    figure = go.Figure()
    for lane, colour in LANE_COLOURS.items():
        rows = lanes[lanes["lane"] == lane]
        if not rows.empty:
            figure.add_bar(
                x=rows["number"],
                y=rows["selected_tokens"],
                name=lane,
                marker_color=colour,
                customdata=_clicks(rows),
            )
    offered = lanes.dropna(subset="lane").groupby("number")["offered_tokens"].sum()
    figure.add_scatter(
        x=offered.index, y=offered, name="offered", mode="lines", line={"color": charts.GREY, "dash": "dot"}
    )
    failed = lanes[lanes["error"].notna()]
    if not failed.empty:
        figure.add_scatter(
            x=failed["number"],
            y=[0] * len(failed),
            name="failed",
            mode="markers",
            customdata=_clicks(failed),
            marker={"symbol": "x", "size": 10, "color": ERROR_COLOUR},
            hovertext=failed["error"].map(charts.escape_label),
        )
    history = lanes[lanes["lane"] == "conversation"]
    cut = history[history["selected_tokens"] < history["offered_tokens"]]
    if not cut.empty:
        number = cut["number"].iloc[0]
        figure.add_vline(number, line={"color": charts.GREY, "dash": "dash"})
        figure.add_annotation(
            x=number,
            y=1,
            yref="paper",
            yanchor="bottom",
            showarrow=False,
            text=f"History first cut at {number}",
        )
    figure.update_layout(barmode="stack", legend_traceorder="normal", showlegend=True)
    figure.update_xaxes(title="request")
    figure.update_yaxes(title="tokens")
    charts.draw("Selected tokens by lane", figure, height=320)


def _tables(conversation: Conversation) -> None:
    items = conversation.items
    if not items.empty:
        by_tool = conversation.by_tool()
        if not by_tool.empty:
            st.markdown(
                "**By tool**",
                help="A tool's schema, its calls and their results, on every call that carried them.",
            )
            tables.table(by_tool, height=250)
        title = "**Most expensive items**"
        if len(items) == conversations.MAX_LISTED_ITEMS:
            title += f" (the top {conversations.MAX_LISTED_ITEMS})"
        st.markdown(
            title, help="An item's cost covers every call that carried it, at the price paid on that call."
        )
        names = pd.Series(naming.tool_call_names(items, data.names()), dtype=object)
        items = items.assign(
            kind=items["kind"].map(wording.KINDS), about=names.where(names != items["tool_call_id"])
        )
        shown = items[["cost_usd", "kind", "tool", "about", "tokens", "calls", "number", "tool_call_id"]]
        tables.table(shown.rename(columns={"number": "first_sent_in_call"}))
    if not conversation.subagents.empty:
        st.markdown("**Subagents**")
        conversations_page.table(conversation.subagents, key="subagents")
    st.markdown("**Calls**")
    calls = conversation.calls
    calls = calls.assign(cache_miss=calls["cause"].map(wording.CAUSES), blamed=calls["candidate_id"])
    tables.table(
        calls[_CALL_COLUMNS],
        key="calls_table",
        hide=["id"],
        opens=lambda row: links.target("request", id=row["id"], at=row["time"]),
    )
