"""Links between pages. Each puts all that its view needs in the URL, and Streamlit carries the filters along."""

from datetime import datetime
from typing import Any, NoReturn

import streamlit as st
from streamlit.navigation.page import StreamlitPage

from lanescope_collector.store.table import from_ms, to_ms

Page = StreamlitPage
_FOLLOW = """<script>(function follow(tries) {
  const link = document.querySelector('.st-key-go a');
  link ? link.click() : tries && setTimeout(follow, 20, tries - 1);
})(250)</script>"""


def register(pages: dict[str, Page]) -> None:
    st.session_state["pages"] = pages


def link(page: str, label: str, icon: str, /, **values: Any) -> None:
    given = {name: to_ms(value) if isinstance(value, datetime) else value for name, value in values.items()}
    query = {name: str(value) for name, value in given.items() if value is not None}
    st.page_link(st.session_state["pages"][page], label=label, icon=f":material/{icon}:", query_params=query)


def go(page: str, /, **values: Any) -> NoReturn:
    """st.switch_page leaves a half-way URL in the history, which breaks Back. A link that follows itself does not."""
    with st.container(key="go"):
        link(page, "Opening", "arrow_forward", **values)
        st.html(_FOLLOW, unsafe_allow_javascript=True)
    st.stop()


def moment(name: str) -> datetime | None:
    text = st.query_params.get(name, "")
    return from_ms(int(text)) if text.isdecimal() and len(text) < 15 else None
