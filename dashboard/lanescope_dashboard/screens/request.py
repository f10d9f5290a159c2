"""The Request page shows one request: its window to scale, each decision, and the provider's usage."""

import io
import zipfile
from typing import Any

import msgspec
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.inspection.explanation import Explanation, explain, previous_in_conversation
from lanescope_collector.analysis.inspection.item_history import summarise_by_call
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, data, inputs, links, state, tables, text
from lanescope_dashboard.palette import LANE_COLOURS

_CALL_COLUMNS = (
    "model",
    "predicted_tokens",
    "input_tokens",
    "token_error",
    "cache_read_tokens",
    "reusable_tokens",
    "output_tokens",
    "cost_usd",
    "miss_cause",
    "miss_candidate",
    "provider_miss_reason",
    "error",
)
_PART_COLOURS = LANE_COLOURS | {"free": "rgba(138,148,166,0.15)", "reserve": charts.GREY}


def show(traffic: Traffic) -> None:
    st.header("Request", anchor=False)
    identifier = state.get("id").strip()
    if not identifier:
        links.link("requests", "Choose a request", "list")
        return
    explanation = explain(traffic.reader, identifier, near=state.get_time("at"))
    facts = explanation.request
    if not facts and explanation.calls:
        facts = explanation.calls[0]
    if not facts:
        st.info("This span repeats a call that another span describes.")
        return
    text.quiet(_subtitle(facts))
    text.lead(_sentence(explanation))
    _answer_question(explanation, state.get("candidate").strip() or identifier, facts["conversation"])
    if explanation.other_matches:
        _other_matches(traffic, identifier)
    _status(explanation)
    if explanation.manifest:
        chart = _window(explanation.window())
        charts.draw(
            "The window, to scale", chart, height=170, help="The stable prefix is hatched.", clickable=False
        )
    _contents(explanation)
    if explanation.calls:
        _usage(explanation)
    if explanation.policy:
        _explore(traffic, explanation)
    else:
        _conversation_link(facts)


def _answer_question(explanation: Explanation, asked: str, conversation: str | None) -> None:
    """Say what became of the candidate or tool call that the user came here for, if this request had it."""
    is_candidate = any(candidate.id == asked for candidate in explanation.candidates)
    if is_candidate or explanation.tool_result(asked):
        _fate, sentence = explanation.why(asked)
        text.lead(sentence)
        if conversation and (name := data.names().tool_call(conversation, asked)):
            text.quiet(f"{asked}: {name}")


def _subtitle(facts: dict[str, Any]) -> str:
    parts = [
        facts["service"],
        facts["policy_release"],
        wording.timestamp(facts["time"]),
        f"trace {facts['trace_id']}",
    ]
    if facts["simulated"]:
        parts.append("simulated")
    return " · ".join(part for part in parts if part)


def _sentence(explanation: Explanation) -> str:
    request = explanation.request
    if request.get("error"):
        if explanation.calls:
            return "The allocation failed, and the request was sent unchanged."
        return "The allocation failed, and nothing was sent."
    sentences = []
    if explanation.unapplied:
        sentences.append(explanation.unapplied)
    if request:
        verb = "would have selected" if explanation.unapplied else "selected"
        selected = wording.number(request["selected_tokens"])
        capacity = wording.number(request["input_capacity"])
        dropped = wording.count(request["dropped_candidates"] or 0, "candidate")
        sentences.append(
            f"The allocator {verb} {selected} tokens of a possible {capacity}, and dropped {dropped}."
        )
    if explanation.calls:
        call = explanation.calls[-1]
        usage = (
            "no usage" if call["input_tokens"] is None else wording.count(call["input_tokens"], "input token")
        )
        sentence = f"{call['model'] or 'The model'} reported {usage}"
        if call["cost_usd"] is not None:
            sentence += f", and the call cost {wording.usd(call['cost_usd'])}"
        sentences.append(sentence + ".")
        if call["miss_cause"]:
            sentences.append(f"Cache: {wording.CAUSES[call['miss_cause']].lower()}.")
    return " ".join(sentences)


def _other_matches(traffic: Traffic, identifier: str) -> None:
    listing = requests.search(traffic, identifier)
    text.warn(
        f"{listing.found:,} requests have this id. The latest is shown below; click another to open it."
    )
    tables.requests(listing.rows, height=180)


def _status(explanation: Explanation) -> None:
    """Say whether the request failed, lacks detail, or can be reproduced."""
    request = explanation.request
    if not request:
        if not explanation.items:
            st.info("This call's span carries no messages, so the content of its prompt is not known.")
    elif request["error"]:
        text.text(explanation.failure or request["error"])
    elif explanation.verified is None:
        st.warning(
            "The detail of this request was lost to sampling or a size limit. Its totals are exact, but it cannot be replayed."
        )
    elif explanation.verified:
        text.quiet(f"Verified: allocating again gives the same manifest, {request['manifest_sha256']}")
    else:
        st.error("Allocating again does not give the recorded manifest.")


def _usage(explanation: Explanation) -> None:
    st.markdown("**The provider's usage, in tokens**")
    rows = []
    for call in explanation.calls:
        rows.append({name.removesuffix("_tokens"): call[name] for name in _CALL_COLUMNS})
    tables.table(rows)


def _contents(explanation: Explanation) -> None:
    """Draw the most detailed account of the prompt that was recorded."""
    if explanation.steps:
        _decisions(explanation)
    elif explanation.items:
        _items(explanation)
    elif explanation.candidates:
        rows = [
            {
                "id": candidate.id,
                "lane": candidate.lane,
                "required": candidate.required,
                "tokens": candidate.token_count.tokens,
            }
            for candidate in explanation.candidates
        ]
        tables.table(rows)
    elif explanation.lanes:
        tables.table(explanation.lanes)


def _decisions(explanation: Explanation) -> None:
    st.markdown(
        "**Each candidate, with the drops first**",
        help="The room left is what remained when the allocator tried that candidate.",
    )
    items = {item.id: item for item in explanation.items}
    rows = msgspec.to_builtins(explanation.steps)
    for row in rows:
        item = items[row["id"]]
        row["tool"] = item.tool
        row["lost_since_call"] = item.since_call
        row["shortfall"] = row["shortfall"] or None
    rows.sort(key=lambda row: row["outcome"] == "sent")
    tables.table([{"id": row["id"], "outcome": row["outcome"], **row} for row in rows], height=700)


def _items(explanation: Explanation) -> None:
    st.markdown("**Items that were sent, and earlier items that were left out**")
    tables.table(summarise_by_call(explanation.items))
    rows = []
    for item in explanation.items:
        row = msgspec.structs.asdict(item)
        row["tool_call_ids"] = ", ".join(item.tool_call_ids) or None
        row["kind"] = wording.KINDS[row["kind"]]
        rows.append(row)
    tables.table(rows, hide=["id"])


def _conversation_link(facts: dict[str, Any]) -> None:
    if facts["conversation"]:
        links.link(
            "conversation", "The whole conversation", "forum", id=facts["conversation"], of=facts["service"]
        )


def _explore(traffic: Traffic, explanation: Explanation) -> None:
    """Draw the tools for investigating an allocation whose policy was recorded."""
    left, right = st.columns(2, gap="medium")
    with left:
        _explain_candidate(explanation)
    with right:
        st.markdown("**Changes since the conversation's previous call**")
        previous = previous_in_conversation(traffic.reader, explanation)
        changes = explanation.changes_since(previous) if previous and previous.policy else []
        tables.table(changes, empty="None." if previous else "There is no earlier call.")
    with st.container(horizontal=True, vertical_alignment="center"):
        _conversation_link(explanation.request)
        links.download(
            "Download as a regression test",
            f"request-{explanation.id}.zip",
            lambda: _regression_test_zip(explanation),
        )


def _explain_candidate(explanation: Explanation) -> None:
    st.markdown("**Why was a candidate kept or dropped?**")
    unsent_first = sorted(explanation.steps, key=lambda step: step.outcome == "sent")
    ids = [step.id for step in unsent_first]
    chosen = state.get("candidate", ids[0] if ids else "").strip()
    st.selectbox(
        "Candidate id",
        accept_new_options=True,
        **inputs.bind_selectbox("candidate", ids, chosen, lambda new: state.update(candidate=new)),
    )
    if chosen:
        _outcome, sentence = explanation.why(chosen)
        text.text(sentence)


def _regression_test_zip(explanation: Explanation) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in explanation.files().items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _window(parts: list[dict[str, Any]]) -> go.Figure:
    """Return the window as one horizontal bar, with its parts end to end and coloured by lane."""
    parts_by_series: dict[str, list[dict[str, Any]]] = {}
    offset = 0
    for part in parts:
        name = part["lane"] or part["part"]
        parts_by_series.setdefault(name, []).append(part | {"offset": offset})
        offset += part["tokens"]
    figure = go.Figure()
    for name, series in parts_by_series.items():
        hatching = ["/" if part["part"] == "prefix" else "" for part in series]
        figure.add_bar(
            base=[part["offset"] for part in series],
            x=[part["tokens"] for part in series],
            y=[""] * len(series),
            text=[charts.escape_label(part["id"]) for part in series],
            name=name,
            orientation="h",
            textposition="inside",
            insidetextanchor="middle",
            marker={
                "color": _PART_COLOURS[name],
                "pattern": {"shape": hatching, "fillmode": "overlay", "fgopacity": 0.25},
                "line": {"width": 1, "color": "rgba(128,128,128,0.6)"},
            },
            hovertext=[f"{part['tokens']:,}" for part in series],
            hovertemplate="%{text}: %{hovertext} tokens<extra></extra>",
        )
    figure.update_traces(textfont_color=charts.GREY, selector={"name": "free"})
    figure.update_layout(
        barmode="overlay", uniformtext={"minsize": 11, "mode": "hide"}, legend_traceorder="normal"
    )
    figure.update_xaxes(title="tokens", range=[0, offset])
    figure.update_yaxes(visible=False)
    return figure
