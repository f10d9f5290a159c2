"""The latest requests: all of them, those behind a chart or a finding, or those that a search finds."""

import streamlit as st

from lanescope_collector.analysis.findings.kinds import subset_named
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count
from lanescope_dashboard import filters, links, state, tables, text, widgets

MAX_PAGE = 1000


def show(traffic: Traffic) -> None:
    names = [name for name in state.every("subset") if name]
    narrowed = filters.drilled(traffic)
    widgets.heading("Requests", narrowed or traffic)
    opening = st.container()
    search = state.search("Search", "q", "Any id or digest, or part of a candidate's or a conversation's id")
    if names or any(map(state.get, ("start", "end", "of", "on"))):
        links.link("requests", "Show all", "filter_alt_off", q=search or None)
    if narrowed is None:
        with opening:
            text.lead("0 requests: the sidebar's filters leave out all that this link names.")
        return
    page = state.whole_number("page", 1, MAX_PAGE)
    listing = (
        requests.search(narrowed, search, names, page) if search else requests.listed(narrowed, names, page)
    )
    with opening:
        text.lead(_sentence(narrowed, listing, names, search))
    if listing.found and listing.rows.empty:
        state.unusable("page", "is past the last")
    tables.requests(listing.rows, height=600)
    state.pager(min(listing.found, MAX_PAGE * requests.PAGE), requests.PAGE)
    if listing.found > MAX_PAGE * requests.PAGE:
        text.quiet(
            f"Pages reach the latest {MAX_PAGE * requests.PAGE:,}. Narrow the range, or use SQL, for earlier ones."
        )


def _sentence(traffic: Traffic, listing: requests.RequestPage, names: list[str], search: str) -> str:
    found = count(listing.found, "request")
    if listing.by_id:
        return f"{found} in the whole store with that id."
    parts = [found, *[f"of {', '.join(state.every('of'))}"] * bool(state.every("of"))]
    parts += [f"to {', '.join(name or 'no named model' for name in state.every('on'))}"] * bool(
        state.every("on")
    )
    parts += [widgets.when(traffic)] * (not traffic.inventory.empty)
    conditions = [subset_named(name).description for name in names]
    conditions += [
        f"a candidate's or the conversation's id holds {search!r}{widgets.recent_note(traffic)}"
    ] * bool(search)
    return " ".join(parts) + f", where {', and '.join(conditions)}" * bool(conditions) + "."
