"""The latest requests: all of them, those behind a chart or a finding, or those that a search finds."""

import streamlit as st

from lanescope_collector.analysis import requests
from lanescope_collector.analysis.findings.kinds import subset_named
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import links, widgets


def narrowed_by_link(traffic: Traffic) -> Traffic:
    scope, service = traffic.scope, st.query_params.get("of")
    since, until = links.moment("start") or scope.since, links.moment("end") or scope.until
    return traffic.narrowed(since=since, until=until, services=(service,) if service else scope.services)


def show(traffic: Traffic) -> None:
    traffic, subset = narrowed_by_link(traffic), st.query_params.get("subset", "all")
    widgets.heading("Requests", traffic)
    search = st.text_input(
        "Search", key="q", bind="query-params", placeholder="A trace id, a manifest digest or a candidate id"
    )
    if st.query_params.keys() & {"subset", "start", "of"}:
        with st.container(horizontal=True, vertical_alignment="center"):
            widgets.text(
                f"Showing where {subset_named(subset).description}."
                if subset != "all"
                else "Showing part of the range."
            )
            links.link("requests", "Show all", "filter_alt_off")
    rows = requests.search(traffic, search) if search.strip() else requests.listed(traffic, subset)
    if len(rows):
        st.caption(f"The latest {len(rows):,}; sizes are in tokens. Click one to open it.")
    elif search.strip():
        st.caption(
            "Ids and digests are looked for in the whole store, and candidates in the range"
            + widgets.recent_note(traffic)
            + "."
        )
    widgets.request_table(rows, height=600)
