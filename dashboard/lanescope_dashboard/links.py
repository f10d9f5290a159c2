"""Links between pages, and downloads. A link carries the filters and all that its view needs, so it also works in a new tab."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn
from urllib.parse import parse_qs, urlencode

import pandas as pd
import streamlit as st
from streamlit.navigation.page import StreamlitPage

from lanescope_collector.store.table import to_ms
from lanescope_dashboard import inputs, state

Page = StreamlitPage
# This script clicks the link or button in a container. It waits up to five seconds for that to appear.
_CLICK = """<script>(function click(tries) {
  const element = document.querySelector('.st-key-%s :is(a, button)');
  element ? element.click() : tries && setTimeout(click, 20, tries - 1);
})(250)</script>"""
_SCROLL_TO_TOP = """<div id="ls-top"><script>/* %s */
  document.querySelector('[data-testid=stMain]').scrollTo(0, 0)
</script></div>"""


def target(page: str, /, **values: Any) -> str:
    """Return a page and its URL parameters as one string, which a chart's point or a table's row can carry."""
    return f"{page}?{urlencode(_query(values), doseq=True)}"


def request_target(request_id: Any, time: Any, candidate: Any = None) -> str | None:
    """Return the target for one request's page, or None if the id is missing."""
    if pd.isna(request_id):
        return None
    return target("request", id=request_id, at=time, candidate=candidate if pd.notna(candidate) else None)


def link(page: str, label: str, icon: str, /, **values: Any) -> None:
    """Draw a link to a page, with the current filters and the given URL parameters."""
    query = state.filters() | _query(values)
    st.page_link(state.remembered("pages")[page], label=label, icon=f":material/{icon}:", query_params=query)


def go(destination: str) -> NoReturn:
    """Open a `target`, by drawing a link and clicking it from a script.

    `st.switch_page` would leave an incomplete URL in the browser's history, which breaks the Back button.
    """
    page, _, query = destination.partition("?")
    with _clicked_at_once():
        link(page, "Opening", "arrow_forward", **parse_qs(query, keep_blank_values=True))
    st.stop()


def open_at_top() -> None:
    """Scroll to the top once for each visit. Streamlit would keep the position of the page before."""
    # The browser runs a script again only when its text changes.
    st.html(_SCROLL_TO_TOP % state.visit_key("top"), unsafe_allow_javascript=True)


def download(label: str, file_name: str, make_content: Callable[[], str | bytes]) -> None:
    """Draw a button whose file is made in the run that its click starts, and so follows an edit made just before.

    Streamlit's own button, even a deferred one, gives what was on the page when it was drawn.
    """
    if inputs.button(label):
        with _clicked_at_once():
            st.download_button("Saving", make_content(), file_name=file_name, on_click="ignore")


@contextmanager
def _clicked_at_once() -> Iterator[None]:
    # A new key makes the browser run the script again, and keeps it from clicking an earlier run's element.
    key = f"click-{secrets.token_hex(4)}"
    with st.container(key=key):
        yield
        st.html(_CLICK % key, unsafe_allow_javascript=True)


def _query(values: dict[str, Any]) -> state.Query:
    return {name: _as_strings(value) for name, value in values.items() if value is not None}


def _as_strings(value: object) -> list[str]:
    if isinstance(value, datetime):
        return [str(to_ms(value))]
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [str(element) for element in value]
    return [str(value)]
