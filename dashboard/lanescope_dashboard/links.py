"""Links between pages. A link carries the filters and all that its view needs, so it also works in a new tab."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn
from urllib.parse import parse_qs, urlencode

import pandas as pd
import streamlit as st
from streamlit.navigation.page import StreamlitPage

from lanescope_collector.store.table import to_ms
from lanescope_dashboard import state

Page = StreamlitPage
# This script clicks the link that `go` draws. It waits up to five seconds for the link to appear.
_FOLLOW = """<script>(function follow(tries) {
  const link = document.querySelector('.st-key-go a');
  link ? link.click() : tries && setTimeout(follow, 20, tries - 1);
})(250)</script>"""


def target(page: str, /, **values: Any) -> str:
    """Return a page and its URL parameters as one string, which a chart's point or a table's row can carry."""
    return f"{page}?{urlencode(_query(values), doseq=True)}"


def request_target(request_id: Any, time: Any) -> str | None:
    """Return the target for one request's page, or None if the id is missing."""
    if pd.isna(request_id):
        return None
    return target("request", id=request_id, at=time)


def link(page: str, label: str, icon: str, /, **values: Any) -> None:
    """Draw a link to a page, with the current filters and the given URL parameters."""
    query = state.filters() | _query(values)
    st.page_link(state.remembered("pages")[page], label=label, icon=f":material/{icon}:", query_params=query)


def go(destination: str) -> NoReturn:
    """Open a `target`, by drawing a link and clicking it from a script.

    `st.switch_page` would leave an incomplete URL in the browser's history, which breaks the Back button.
    """
    page, _, query = destination.partition("?")
    with st.container(key="go"):
        link(page, "Opening", "arrow_forward", **parse_qs(query, keep_blank_values=True))
        st.html(_FOLLOW, unsafe_allow_javascript=True)
    st.stop()


def _query(values: dict[str, Any]) -> state.Query:
    return {name: _as_strings(value) for name, value in values.items() if value is not None}


def _as_strings(value: object) -> list[str]:
    if isinstance(value, datetime):
        return [str(to_ms(value))]
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [str(element) for element in value]
    return [str(value)]
