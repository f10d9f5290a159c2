"""Links between pages. Each keeps the filters, and puts all that its view needs in the URL."""

from datetime import datetime
from typing import Any, NoReturn

import streamlit as st
from streamlit.navigation.page import StreamlitPage

from lanescope_collector.store.table import from_ms, to_ms

Page = StreamlitPage
_FILTERS = ("range", "since", "until", "service", "release", "model", "live")


def register(pages: dict[str, Page]) -> None:
    st.session_state["pages"] = pages


def _query(values: dict[str, Any]) -> dict[str, Any]:
    given = {name: to_ms(value) if isinstance(value, datetime) else value for name, value in values.items()}
    return {name: str(value) for name, value in given.items() if value is not None}


def link(page: str, label: str, icon: str, /, **values: Any) -> None:
    # The filters are spelt out for a link that is copied or opened in a new tab.
    query = {name: st.query_params.get_all(name) for name in _FILTERS if name in st.query_params} | _query(
        values
    )
    st.page_link(st.session_state["pages"][page], label=label, icon=f":material/{icon}:", query_params=query)


def go(page: str, /, **values: Any) -> NoReturn:
    st.switch_page(st.session_state["pages"][page], query_params=_query(values))


def moment(name: str) -> datetime | None:
    text = st.query_params.get(name, "")
    return from_ms(int(text)) if text.isdecimal() and len(text) < 15 else None
