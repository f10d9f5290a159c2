"""One request: the window to scale, each decision, and the provider's usage."""

import io
import zipfile
from typing import Any

import msgspec
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.inspection.explanation import Explanation, explain, previous_in_conversation
from lanescope_collector.analysis.inspection.item_history import grouped
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, links, state, tables, text
from lanescope_dashboard.palette import LANE_COLOURS

_CALL_COLUMNS = (
    "model", "predicted_tokens", "input_tokens", "token_error", "cache_read_tokens", "reusable_tokens",
    "output_tokens", "cost_usd", "miss_cause", "miss_candidate", "provider_miss_reason", "error",
)  # fmt: skip


def show(traffic: Traffic) -> None:
    st.header("Request", anchor=False)
    if not (identifier := state.get("id")):
        links.link("requests", "Choose a request", "list")
        return
    found = explain(traffic.reader, identifier, near=state.instant("at"))
    facts = found.request or (found.calls[0] if found.calls else {})
    if not facts:
        st.info("This span repeats a call that another span describes.")
        return
    parts = [
        facts["service"],
        facts["policy_release"],
        f"{facts['time']:%d %b %Y %H:%M:%S} UTC",
        f"trace {facts['trace_id']}",
    ]
    text.text(" · ".join(part for part in [*parts, facts["simulated"] and "simulated"] if part), "quiet")
    text.lead(_sentence(found))
    if item := found.tool_result(identifier):
        text.lead(item.sentence(applied=not found.unapplied))
    if found.other_matches:
        _others(traffic, identifier)
    _status(found)
    if found.manifest:
        charts.draw(
            "The window, to scale",
            _window(found.window()),
            height=170,
            help="The stable prefix is hatched.",
            clickable=False,
        )
    if found.calls:
        st.markdown("**The provider's usage, in tokens**")
        usage = [{name.removesuffix("_tokens"): call[name] for name in _CALL_COLUMNS} for call in found.calls]
        tables.table(usage)
    if found.steps:
        st.markdown(
            "**Each candidate, in the order considered**",
            help="The room left is as it was when the candidate was tried.",
        )
        items = {item.id: item for item in found.items}
        rows = [
            step
            | {
                "tool": items[step["id"]].tool,
                "lost_since_call": items[step["id"]].since_call,
                "shortfall": step["shortfall"] or None,
            }
            for step in msgspec.to_builtins(found.steps)
        ]
        tables.table(rows, height=700)
    elif found.items:
        st.markdown("**What the model had, and what the conversation had lost**")
        tables.table(grouped(found.items))
        rows = [
            msgspec.structs.asdict(item) | {"tool_call_ids": ", ".join(item.tool_call_ids) or None}
            for item in found.items
        ]
        tables.table([row | {"kind": wording.KINDS[row["kind"]]} for row in rows], hide=["id"])
    elif found.candidates:
        tables.table(
            [
                {"id": c.id, "lane": c.lane, "required": c.required, "tokens": c.token_count.tokens}
                for c in found.candidates
            ]
        )
    elif found.lanes:
        tables.table(found.lanes)
    if found.policy:
        _explore(traffic, found)
    elif facts["conversation"]:
        links.link(
            "conversation", "The whole conversation", "forum", id=facts["conversation"], of=facts["service"]
        )


def _sentence(found: Explanation) -> str:
    request = found.request
    said = [found.unapplied] if found.unapplied else []
    if request.get("error"):
        return "The allocation failed" + (
            ", and the request went out as it was given." if found.calls else ", and nothing was sent."
        )
    if request:
        verb = "It would have been given" if found.unapplied else "It was given"
        said.append(
            f"{verb} {wording.number(request['selected_tokens'])} of the {wording.number(request['input_capacity'])} tokens "
            f"that it had room for, and lost {wording.count(request['dropped_candidates'] or 0, 'candidate')}."
        )
    for call in found.calls[-1:]:
        cost = f", for {wording.usd(call['cost_usd'])}" * (call["cost_usd"] is not None)
        counted = "no usage" if call["input_tokens"] is None else f"{call['input_tokens']:,} input tokens"
        said.append(f"{call['model'] or 'The model'} reported {counted}{cost}.")
        said += [f"Cache: {wording.CAUSES[call['miss_cause']].lower()}."] if call["miss_cause"] else []
    return " ".join(said)


def _others(traffic: Traffic, identifier: str) -> None:
    listing = requests.search(traffic, identifier)
    text.warn(
        f"{listing.found:,} requests have this id. The latest is shown below; click another to open it."
    )
    tables.requests(listing.rows, height=180)


def _status(found: Explanation) -> None:
    request = found.request
    if not request:
        if not found.items:
            st.info("This call's span carries no messages, so what filled it is not known.")
    elif request["error"]:
        text.text(found.failure or request["error"])
    elif found.verified is None:
        st.warning(
            "The detail of this request was lost to sampling or a size limit. Its totals are exact, but it cannot be replayed."
        )
    elif found.verified:
        text.text(f"Verified: allocating again gives manifest {request['manifest_sha256']}", "quiet")
    else:
        st.error("Allocating again does not give the recorded manifest.")


def _explore(traffic: Traffic, found: Explanation) -> None:
    left, right = st.columns(2, gap="medium")
    with left:
        st.markdown("**Why did the model miss this?**")
        lost = [step.id for step in sorted(found.steps, key=lambda step: step.outcome == "sent")]
        name = state.get("candidate", lost[0] if lost else "")
        st.selectbox(
            "Candidate id",
            list(dict.fromkeys([*lost, name])),
            accept_new_options=True,
            **state.bound("candidate", name, lambda new: state.put(candidate=new)),
        )
        if name:
            text.text(found.why(name)[1])
    with right:
        st.markdown("**Changes since the conversation's previous call**")
        previous = previous_in_conversation(traffic.reader, found)
        changes = found.changes_since(previous) if previous and previous.policy else []
        tables.table(changes, empty="None." if previous else "There is no earlier call.")
    with st.container(horizontal=True, vertical_alignment="center"):
        if conversation := found.request["conversation"]:
            links.link(
                "conversation",
                "The whole conversation",
                "forum",
                id=conversation,
                of=found.request["service"],
            )
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
            for name, content in found.files().items():
                files.writestr(name, content)
        st.download_button(
            "Download as a regression test", archive.getvalue(), f"request-{found.id}.zip", on_click="ignore"
        )


def _window(parts: list[dict[str, Any]]) -> go.Figure:
    figure = go.Figure()
    start = 0
    seen = dict[str, dict[str, list[Any]]]()
    for part in parts:
        series = seen.setdefault(part["lane"] or part["part"], {"base": [], "x": [], "text": [], "shape": []})
        for key, value in zip(
            series,
            (start, part["tokens"], charts.label(part["id"]), "/" * (part["part"] == "prefix")),
            strict=True,
        ):
            series[key].append(value)
        start += part["tokens"]
    colours = LANE_COLOURS | {"free": "rgba(138,148,166,0.15)", "reserve": charts.GREY}
    for name, series in seen.items():
        pattern = {"shape": series.pop("shape"), "fillmode": "overlay", "fgopacity": 0.25}
        figure.add_bar(
            **series, y=[""] * len(series["x"]), name=name, orientation="h", textposition="inside", insidetextanchor="middle",
            marker={"color": colours[name], "pattern": pattern, "line": {"width": 1, "color": "rgba(128,128,128,0.6)"}},
            hovertext=[f"{size:,}" for size in series["x"]], hovertemplate="%{text}: %{hovertext} tokens<extra></extra>",
        )  # fmt: skip
    figure.update_traces(textfont_color=charts.GREY, selector={"name": "free"})
    figure.update_layout(
        barmode="overlay", uniformtext={"minsize": 11, "mode": "hide"}, legend_traceorder="normal"
    )
    return figure.update_xaxes(title="tokens", range=[0, start]).update_yaxes(visible=False)
