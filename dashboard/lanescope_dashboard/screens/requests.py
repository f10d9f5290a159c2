"""The Requests page lists the latest requests: all, those behind a chart or finding, or a search's matches."""

import streamlit as st

from lanescope_collector.analysis.findings.kinds import subset_named
from lanescope_collector.analysis.inspection import requests
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count
from lanescope_dashboard import filters, inputs, links, state, tables, text, widgets

MAX_PAGE = 1000


def show(traffic: Traffic) -> None:
    subsets = [name for name in state.get_all("subset") if name]
    narrowed = filters.narrow_to_link(traffic)
    widgets.heading("Requests", narrowed or traffic)
    summary_slot = st.container()
    search = inputs.search_box("Any id or digest, or part of a candidate's or a conversation's id")
    narrowed_by_link = any(state.get(name) for name in ("start", "end", "of", "on"))
    if subsets or narrowed_by_link:
        links.link("requests", "Show all", "filter_alt_off", q=search or None)
    if narrowed is None:
        with summary_slot:
            text.lead("0 requests: the filters in the sidebar exclude everything that this link selects.")
        return
    page = state.get_int("page", default=1, maximum=MAX_PAGE)
    listing = _find(narrowed, search, subsets, page)
    with summary_slot:
        text.lead(_sentence(narrowed, listing, subsets, search))
    if listing.found and listing.rows.empty:
        state.warn_unusable("page", "is past the last page")
    # An id that was searched for may be a tool call's.
    tables.requests(
        listing.rows, height=600, candidate=search if listing.by_id else state.get("candidate") or None
    )
    max_rows = MAX_PAGE * requests.PAGE_SIZE
    inputs.pager(page, total_rows=min(listing.found, max_rows), page_size=requests.PAGE_SIZE)
    if listing.found > max_rows:
        text.quiet(
            f"Only the latest {max_rows:,} requests are listed. Narrow the range, or use SQL, to see earlier ones."
        )


def _find(traffic: Traffic, search: str, subsets: list[str], page: int) -> requests.RequestPage:
    if search:
        return requests.search(traffic, search, subsets, page)
    return requests.list_requests(traffic, subsets, page)


def _sentence(traffic: Traffic, listing: requests.RequestPage, subsets: list[str], search: str) -> str:
    sentence = count(listing.found, "request")
    if listing.by_id:
        return f"{sentence} in the whole store with that id."
    if services := state.get_all("of"):
        sentence += f" of {', '.join(services)}"
    if models := state.get_all("on"):
        names = [model or "an unnamed model" for model in models]
        sentence += f" to {', '.join(names)}"
    if traffic.dates:
        sentence += f" {widgets.date_range(traffic)}"
    conditions = [subset_named(name).description for name in subsets]
    if search:
        conditions.append(
            f"a candidate id or the conversation id matches {search!r}{widgets.recent_note(traffic)}"
        )
    if conditions:
        sentence += f", where {', and '.join(conditions)}"
    return sentence + "."
