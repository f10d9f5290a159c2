"""The script that Streamlit runs for each view: navigation, the filters, and the chosen page."""

from importlib import import_module
from pathlib import Path

import streamlit as st

from lanescope.errors import LanescopeError
from lanescope_dashboard import data, filters, links, state, text

# Without one of our own, the browser would fetch each page's icon from Google.
ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><path fill="#0072B2" d="M1 2h14v3H1z"/>'
    '<path fill="#009E73" d="M1 6.5h10v3H1z"/><path fill="#E69F00" d="M1 11h5v3H1z"/></svg>'
)
# Each page's module and URL, with its title and icon.
MENU = {
    "Where it goes": {
        "overview": ("Overview", "monitor_heart"),
        "cost": ("Cost", "payments"),
        "conversations": ("Conversations", "forum"),
    },
    "What is wrong": {
        "cache": ("Cache", "cached"),
        "lanes": ("Lanes", "view_week"),
        "token_error": ("Token error", "scatter_plot"),
        "reserves": ("Reserves", "savings"),
        "budgets": ("Budgets", "account_balance_wallet"),
    },
    "What to change": {"what_if": ("What if", "science"), "releases": ("Releases", "compare_arrows")},
    "The data": {
        "requests": ("Requests", "list"),
        "sql": ("SQL", "terminal"),
        "add_data": ("Add data", "upload"),
    },
}
LINKED = {
    "finding": ("Finding", "troubleshoot"),
    "request": ("Request", "receipt_long"),
    "conversation": ("Conversation", "forum"),
}


def _page(name: str, title: str) -> links.Page:
    def show() -> None:
        shown = "add_data" if data.is_empty() and name != "sql" else name
        import_module(f"lanescope_dashboard.screens.{shown}").show(filters.checked(scope))

    return st.Page(show, title=title, url_path=name, default=name == "overview")


def _menu() -> None:
    """Streamlit's own menu would leave the filters out of a link that is opened in a new tab."""
    with st.sidebar, st.container(key="menu", gap=None):
        for question, group in MENU.items():
            text.text(question, "group")
            with st.container(horizontal=True, gap=None):
                for name, (title, icon) in group.items():
                    links.link(name, title, icon, **state.drafts(name))


st.set_page_config(page_title="lanescope", page_icon=ICON, layout="wide")
pages = {name: _page(name, title) for group in (*MENU.values(), LINKED) for name, (title, _) in group.items()}
chosen = st.navigation(list(pages.values()), position="hidden")
state.begin(chosen.url_path or "overview")
state.remember("pages", pages)
st.html(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), unsafe_allow_javascript=True)
_menu()
try:
    data.refresh()
    for warning in data.warnings():
        text.warn(warning)
    age = st.empty()
    scope = filters.sidebar()
    chosen.run()
    if oldest := data.oldest_answer():
        with age:
            text.quiet(
                f"Some figures are as of {oldest:%d %b %H:%M:%S} UTC. Newer ones are being worked out."
            )
except LanescopeError as error:
    text.problem(error)
