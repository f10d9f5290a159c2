"""Links between pages. Each holds the filters and all else that its view needs, so it also works in a new tab."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn
from urllib.parse import parse_qs, urlencode

import streamlit as st
from streamlit.navigation.page import StreamlitPage

from lanescope_collector.store.table import to_ms
from lanescope_dashboard import state

Page = StreamlitPage
_FOLLOW = """<script>(function follow(tries) {
  const link = document.querySelector('.st-key-go a');
  link ? link.click() : tries && setTimeout(follow, 20, tries - 1);
})(250)</script>"""


def target(page: str, /, **values: Any) -> str:
    """A page and its values, as one string for a mark or a row to carry."""
    query = {name: _texts(value) for name, value in values.items() if value is not None}
    return f"{page}?{urlencode(query, doseq=True)}"


def link(page: str, label: str, icon: str, /, **values: Any) -> None:
    query = state.filters() | {name: _texts(value) for name, value in values.items() if value is not None}
    st.page_link(state.remembered("pages")[page], label=label, icon=f":material/{icon}:", query_params=query)


def go(destination: str) -> NoReturn:
    """st.switch_page leaves a half-way URL in the history, which breaks Back. A link that follows itself does not."""
    page, _, query = destination.partition("?")
    with st.container(key="go"):
        link(page, "Opening", "arrow_forward", **parse_qs(query, keep_blank_values=True))
        st.html(_FOLLOW, unsafe_allow_javascript=True)
    st.stop()


def _texts(value: object) -> list[str]:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(str, value))
    return [str(to_ms(value) if isinstance(value, datetime) else value)]
