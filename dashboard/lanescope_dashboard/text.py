"""Text on a page. Stored text never passes through Markdown."""

import re
from html import escape

import streamlit as st

from lanescope.errors import LanescopeError


def text(content: str, kind: str = "") -> None:
    st.html(f'<p class="ls-text {kind and "ls-" + kind}">{escape(content)}</p>')


def with_code(content: str) -> None:
    """What stands between backticks is shown as code."""
    marked = re.sub("`([^`]+)`", r"<code>\1</code>", escape(content))
    st.html(f'<p class="ls-text">{marked}</p>')


def lead(sentence: str) -> None:
    """What the page found."""
    text(sentence, "lead")


def quiet(content: str) -> None:
    text(content, "quiet")


def warn(content: str) -> None:
    st.html(f'<p class="ls-text ls-alert" role="alert">{escape(content)}</p>')


def problem(error: LanescopeError) -> None:
    st.error(error.code.replace("_", " ").capitalize())
    text(str(error))
