"""The script that Streamlit runs for each view: navigation, the filters, and the chosen page."""

from importlib import import_module
from pathlib import Path

import streamlit as st
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope
from lanescope_dashboard import data, filters, freshness, inputs, links, state, text, widgets


class PageLabel(Struct, frozen=True):
    title: str
    icon: str  # The name of a Material icon.


# Without an icon of our own, the browser would fetch each page's icon from Google.
ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><path fill="#0072B2" d="M1 2h14v3H1z"/>'
    '<path fill="#009E73" d="M1 6.5h10v3H1z"/><path fill="#E69F00" d="M1 11h5v3H1z"/></svg>'
)
# The menu's groups of pages. A page's key is both its module in screens/ and its URL path.
MENU = {
    "Spending": {
        "overview": PageLabel("Overview", "monitor_heart"),
        "cost": PageLabel("Cost", "payments"),
        "conversations": PageLabel("Conversations", "forum"),
    },
    "Problems": {
        "cache": PageLabel("Cache", "cached"),
        "lanes": PageLabel("Lanes", "view_week"),
        "token_error": PageLabel("Token error", "scatter_plot"),
        "reserves": PageLabel("Reserves", "savings"),
        "budgets": PageLabel("Budgets", "account_balance_wallet"),
    },
    "Changes": {
        "what_if": PageLabel("What if", "science"),
        "rollout": PageLabel("Rollout", "compare_arrows"),
    },
    "Data": {
        "requests": PageLabel("Requests", "list"),
        "sql": PageLabel("SQL", "terminal"),
        "add_data": PageLabel("Add data", "upload"),
    },
}
# These pages are not in the menu, and are reached only by links.
LINKED = {
    "finding": PageLabel("Finding", "troubleshoot"),
    "request": PageLabel("Request", "receipt_long"),
    "conversation": PageLabel("Conversation", "forum"),
}
# These pages do not depend on what the filters match.
UNFILTERED = ("sql", "add_data", "request", "conversation")
# These narrow the traffic further, and draw their own headings.
OWN_HEADING = ("requests", "what_if", "finding")


def _labels() -> dict[str, PageLabel]:
    return {name: label for group in (*MENU.values(), LINKED) for name, label in group.items()}


def _all_pages() -> dict[str, links.Page]:
    # Streamlit only routes. It drops the pending edits of widgets that a page of its own has drawn, so `_show` draws them.
    return {
        name: st.Page(lambda: None, title=label.title, url_path=name, default=name == "overview")
        for name, label in _labels().items()
    }


def _show(name: str, scope: Scope) -> None:
    """Draw a page or, if there is no traffic for it, one sentence that says so."""
    # The report of an upload stays on its page, although the store is then no longer empty.
    has_uploaded = state.remembered(state.visit_key("imports"))
    if has_uploaded or (data.is_empty() and name != "sql"):
        name = "add_data"
    traffic = filters.checked_traffic(scope)
    if name not in UNFILTERED and traffic.dates is None:
        st.header(_labels()[name].title, anchor=False)
        text.lead(widgets.EMPTY)
        return
    if name not in (*UNFILTERED, *OWN_HEADING):
        widgets.heading(_labels()[name].title, traffic)
    import_module(f"lanescope_dashboard.screens.{name}").show(traffic)


def _menu() -> None:
    """Draw the menu. Streamlit's own would leave the filters out of a link that is opened in a new tab."""
    with st.sidebar, st.container(key="menu", gap=None):
        for heading, group in MENU.items():
            text.text(heading, style="group")
            with st.container(horizontal=True, gap=None):
                for name, label in group.items():
                    links.link(name, label.title, label.icon, **state.drafts(name))


st.set_page_config(page_title="lanescope", page_icon=ICON, layout="wide")
pages = _all_pages()
chosen = st.navigation(list(pages.values()), position="hidden")
page_name = chosen.url_path or "overview"
inputs.apply_edits(page_name)
state.begin(page_name)
state.remember("pages", pages)
st.html(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
links.open_at_top()
_menu()
try:
    data.refresh()
    for warning in data.warnings():
        text.warn(warning)
    scope = filters.sidebar()
    chosen.run()
    _show(page_name, scope)
    freshness.show()
except LanescopeError as error:
    text.problem(error)
state.end()
