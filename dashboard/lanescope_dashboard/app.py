"""The script that Streamlit runs for each view: navigation, the filters, and the chosen page."""

from importlib import import_module

import streamlit as st

from lanescope.errors import LanescopeError
from lanescope_dashboard import data, filters, links, widgets

# Without one of our own, the browser would fetch each page's icon from Google.
ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><path fill="#0072B2" d="M1 2h14v3H1z"/>'
    '<path fill="#009E73" d="M1 6.5h10v3H1z"/><path fill="#E69F00" d="M1 11h5v3H1z"/></svg>'
)
# Module and URL: title, icon, and whether the menu lists it. The others are reached by links.
PAGES = {
    "overview": ("Overview", "monitor_heart", True),
    "cost": ("Cost", "payments", True),
    "conversations": ("Conversations", "forum", True),
    "lanes": ("Lanes", "view_week", True),
    "token_error": ("Token error", "scatter_plot", True),
    "cache": ("Cache", "cached", True),
    "reserves": ("Reserves", "savings", True),
    "budgets": ("Budgets", "account_balance_wallet", True),
    "requests": ("Requests", "list", True),
    "what_if": ("What if", "science", True),
    "releases": ("Releases", "compare_arrows", True),
    "sql": ("SQL", "terminal", True),
    "add_data": ("Add data", "upload", True),
    "finding": ("Finding", "troubleshoot", False),
    "request": ("Request", "receipt_long", False),
    "conversation": ("Conversation", "forum", False),
}


def _page(name: str) -> links.Page:
    def show() -> None:
        shown = "add_data" if data.is_empty() and name != "sql" else name
        import_module(f"lanescope_dashboard.screens.{shown}").show(traffic)

    title, icon, listed = PAGES[name]
    return st.Page(
        show,
        title=title,
        icon=f":material/{icon}:",
        url_path=name,
        default=name == "overview",
        visibility="visible" if listed else "hidden",
    )


st.set_page_config(page_title="lanescope", page_icon=ICON, layout="wide")
widgets.style()
pages = {name: _page(name) for name in PAGES}
links.register(pages)
try:
    chosen = st.navigation(list(pages.values()), expanded=True)
    traffic = filters.sidebar()  # Made here, not in a page, so that the filters outlive a change of page.
    chosen.run()
except LanescopeError as error:
    widgets.problem(error)
