"""The script that Streamlit runs for each view: navigation, the filters, and the chosen page."""

from importlib import import_module

import streamlit as st

from lanescope.errors import LanescopeError
from lanescope_dashboard import data, filters, links, widgets

# Module and URL: title, icon and section. Those with no section are reached by links.
PAGES = {
    "overview": ("Overview", "monitor_heart", ""),
    "lanes": ("Lanes", "view_week", ""),
    "token_error": ("Token error", "scatter_plot", ""),
    "cache": ("Cache", "cached", ""),
    "reserves": ("Reserves", "savings", ""),
    "budgets": ("Budgets", "account_balance_wallet", ""),
    "requests": ("Requests", "list", ""),
    "what_if": ("What if", "science", ""),
    "releases": ("Releases", "compare_arrows", ""),
    "sql": ("SQL", "terminal", ""),
    "add_data": ("Add data", "upload", ""),
    "finding": ("Finding", "troubleshoot", None),
    "request": ("Request", "receipt_long", None),
    "conversation": ("Conversation", "forum", None),
}


def _page(name: str) -> links.Page:
    def show() -> None:
        traffic = filters.sidebar()
        shown = "add_data" if data.is_empty() and name != "sql" else name
        import_module(f"lanescope_dashboard.screens.{shown}").show(traffic)

    title, icon, section = PAGES[name]
    visibility = "hidden" if section is None else "visible"
    return st.Page(
        show,
        title=title,
        icon=f":material/{icon}:",
        url_path=name,
        default=name == "overview",
        visibility=visibility,
    )  # type: ignore[arg-type]


st.set_page_config(page_title="lanescope", layout="wide")
widgets.style()
pages = {name: _page(name) for name in PAGES}
links.register(pages)
try:
    st.navigation(list(pages.values()), expanded=True).run()
except LanescopeError as error:
    widgets.problem(error)
