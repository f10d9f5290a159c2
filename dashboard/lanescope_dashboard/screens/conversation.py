"""One conversation: its window call by call, what it cost, and what the allocator made of it."""

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.spending import conversations
from lanescope_collector.analysis.spending.conversations import Conversation
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, links, state, tables, text
from lanescope_dashboard.palette import KIND_COLOURS, LANE_COLOURS
from lanescope_dashboard.screens import conversations as listing

MISS_COLOUR = "#E5484D"


def show(traffic: Traffic) -> None:
    st.header("Conversation", anchor=False)
    name = state.get("id")
    service = state.get("of")
    during = conversations.extent(traffic.reader, service, name)
    found = during and conversations.conversation(traffic.reader, during, name)
    lanes = (
        requests.conversation_lanes(traffic.reader, during, name)
        if during and "allocation" in set(traffic.within(during).inventory["kind"])
        else pd.DataFrame()
    )
    if found is None and lanes.empty:
        st.info("The store has no such conversation.")
        links.link("conversations", "All conversations", "forum")
        return
    facts = [service, name]
    if found:
        facts += [found.totals["task"], found.totals["model"], found.totals["simulated"] and "simulated"]
    text.text(" · ".join(fact for fact in facts if isinstance(fact, str)), "quiet")
    if found:
        _summary(found, service)
        _window(found)
    else:
        when = wording.dates(lanes["time"].min(), lanes["time"].max())
        text.lead(f"{wording.count(lanes['id'].nunique(), 'request')} {when}, and no model call.")
    if len(lanes):
        _lanes(lanes)
    if found:
        _tables(found)


def _summary(found: Conversation, service: str) -> None:
    totals = found.totals
    kinds = found.by_kind()
    sentence = (
        f"{wording.count(totals['calls'], 'call')} {wording.dates(totals['time'], totals['last_time'])}"
    )
    sentence += (
        f" cost {wording.usd(totals['cost_usd'])}."
        if pd.notna(totals["cost_usd"])
        else ", with no known price."
    )
    if pd.notna(totals["peak_input_tokens"]):
        sentence += f" The window peaked at {totals['peak_input_tokens']:,.0f} tokens"
        sentence += (
            f", and was compacted {wording.count(totals['compactions'], 'time')}."
            if totals["compactions"]
            else "."
        )
    seen = kinds[~kinds["kind"].isin(["unseen", "output", "other"])]
    if len(seen) and totals["cost_usd"] > 0:
        sentence += f" {wording.KINDS[seen['kind'].iloc[0]]} cost {wording.usd(seen['cost_usd'].iloc[0])}."
    if totals["lost_usd"] > 0:
        sentence += f" Cache misses cost {wording.usd(totals['lost_usd'])}."
    if len(found.subagents):
        more = wording.usd(found.subagents["cost_usd"].sum(min_count=1))
        sentence += f" {wording.count(len(found.subagents), 'subagent')} cost {more} more."
    text.lead(sentence)
    notes = {
        "no price or no usage": totals["calls"] - totals["priced_calls"],
        "a guessed price": found.calls["price_guessed"].sum(),
        "an estimated output": found.calls["output_estimated"].sum(),
    }
    if said := [f"{count:,} with {what}" for what, count in notes.items() if count]:
        text.text(f"Of these calls: {'; '.join(said)}.", "quiet")
    links.link(
        "what_if",
        "Try a policy on this conversation",
        "science",
        target=service,
        conversation=totals["conversation"],
        **state.drafts("what_if", but="target"),
    )
    if pd.notna(parent := totals["parent_conversation"]):
        links.link(
            "conversation",
            "The conversation that started this subagent",
            "arrow_upward",
            id=parent,
            of=service,
        )


def _window(found: Conversation) -> None:
    first = 1
    last = len(found.calls)
    if last > conversations.MAX_COLUMNS:
        ends = sorted((state.whole_number("first", 1, last), state.whole_number("last", last, last)))
        st.slider(
            "Calls",
            1,
            last,
            **state.bound("calls", tuple(ends), lambda new: state.put(first=str(new[0]), last=str(new[1]))),
        )
        first, last = ends
    columns, step = found.columns(first, last)
    parts = found.parts.merge(columns[["number", "at", "id", "time"]], on="number")
    figure = go.Figure()
    for kind, colour in KIND_COLOURS.items():
        if kind != "output" and len(own := parts[parts["kind"] == kind]):
            figure.add_bar(
                x=own["at"], y=own["tokens"], width=step, name=wording.KINDS[kind], customdata=_targets(own),
                marker={"color": colour, "line": {"width": 0}}, hovertext=own["number"],
                hovertemplate="Call %{hovertext}: %{y:,} tokens",
            )  # fmt: skip
    _marks(figure, found, first, last)
    figure.update_layout(barmode="stack", legend_traceorder="normal", showlegend=True)
    figure.update_xaxes(title="call", range=[first - 0.5, last + 0.5]).update_yaxes(title="input tokens")
    if last - first < 12:
        figure.update_xaxes(dtick=1)
    title = "The window, call by call" + f" (each column is the fullest of {step} calls)" * (step > 1)
    charts.draw(title, figure, height=400, help=f"Click a column to open its call. {wording.UNSEEN}")


def _marks(figure: go.Figure, found: Conversation, first: int, last: int) -> None:
    calls = found.calls[found.calls["number"].between(first, last)]
    top = calls["input_tokens"].max() if calls["input_tokens"].notna().any() else 1

    def mark(rows: pd.DataFrame, name: str, symbol: str, colour: str, height: object, notes: object) -> None:
        if len(rows):
            figure.add_scatter(
                x=rows["number"], y=height, name=name, mode="markers", hovertext=notes, hoverinfo="text",
                marker={"symbol": symbol, "size": 10, "color": colour}, customdata=_targets(rows) if "id" in rows else None,
            )  # fmt: skip

    compacted = calls[calls["compacted"]]
    failed = calls[calls["error"].notna()]
    for number in compacted["number"]:
        figure.add_vline(number - 0.5, line={"color": charts.GREY, "width": 1, "dash": "dash"})
    notes = [f"Call {number}: the history was compacted" for number in compacted["number"]]
    mark(
        compacted,
        "Compaction",
        "triangle-down",
        charts.SERIES_COLOURS[0],
        [1.16 * top] * len(compacted),
        notes,
    )
    children = found.subagents[found.subagents["number"].between(first, last)]
    notes = [
        f"A subagent: {wording.count(n, 'call')}, {wording.usd(usd)}"
        for n, usd in zip(children["calls"], children["cost_usd"], strict=True)
    ]
    mark(children, "Subagent", "diamond", charts.SERIES_COLOURS[4], [1.1 * top] * len(children), notes)
    missed = calls[calls["cause"].notna()]
    notes = [
        f"Call {row['number']}: {wording.CAUSES[row['cause']]}. "
        f"{row['lost_tokens']:,.0f} tokens lost, {wording.usd(row['lost_usd'])}"
        for row in missed.to_dict("records")
    ]
    mark(missed, "Cache miss", "x", MISS_COLOUR, missed["input_tokens"] + 0.035 * top, notes)
    notes = [
        charts.label(f"Call {number}: {error}")
        for number, error in zip(failed["number"], failed["error"], strict=True)
    ]
    mark(
        failed,
        "Failed or cancelled",
        "circle-open",
        MISS_COLOUR,
        failed["input_tokens"].fillna(0) + 0.035 * top,
        notes,
    )


def _targets(rows: pd.DataFrame) -> list[list[object]]:
    return list(map(charts.one_request, rows["id"], rows["time"]))


def _lanes(lanes: pd.DataFrame) -> None:
    figure = go.Figure()
    for lane, colour in LANE_COLOURS.items():
        if len(own := lanes[lanes["lane"] == lane]):
            figure.add_bar(
                x=own["number"],
                y=own["selected_tokens"],
                name=lane,
                marker_color=colour,
                customdata=_targets(own),
            )
    offered = lanes.dropna(subset="lane").groupby("number")["offered_tokens"].sum()
    figure.add_scatter(
        x=offered.index, y=offered, name="offered", mode="lines", line={"color": charts.GREY, "dash": "dot"}
    )
    if len(failed := lanes[lanes["error"].notna()]):
        figure.add_scatter(
            x=failed["number"], y=[0] * len(failed), name="failed", mode="markers", customdata=_targets(failed),
            marker={"symbol": "x", "size": 10, "color": MISS_COLOUR}, hovertext=failed["error"].map(charts.label),
        )  # fmt: skip
    history = lanes[lanes["lane"] == "conversation"]
    if len(cut := history[history["selected_tokens"] < history["offered_tokens"]]):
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
    charts.draw(
        "Selected tokens by lane",
        figure.update_xaxes(title="request").update_yaxes(title="tokens"),
        height=320,
    )


def _tables(found: Conversation) -> None:
    if len(items := found.items):
        limit = f" (the first {conversations.DEAREST_ITEMS})" * (len(items) == conversations.DEAREST_ITEMS)
        st.markdown(
            f"**Dearest items**{limit}",
            help="Each item's tokens on every call that carried it, at the price paid there.",
        )
        shown = items[["cost_usd", "kind", "tool", "tool_call_id", "tokens", "calls", "number"]]
        tables.table(
            shown.assign(kind=items["kind"].map(wording.KINDS)).rename(
                columns={"number": "first_sent_in_call"}
            ),
        )
    if len(found.subagents):
        st.markdown("**Subagents**")
        listing.table(found.subagents, key="subagents")
    st.markdown("**Calls**")
    calls = found.calls.assign(
        cache_miss=found.calls["cause"].map(wording.CAUSES), blamed=found.calls["candidate_id"]
    )
    names = [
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
    tables.table(
        calls[names],
        key="calls_table",
        hide=["id"],
        opens=lambda row: links.target("request", id=row["id"], at=row["time"]),
    )
