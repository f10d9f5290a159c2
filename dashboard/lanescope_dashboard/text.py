"""Text on a page. It is drawn as escaped HTML, so that stored text is never read as Markdown."""

import re
from html import escape

import streamlit as st

from lanescope.errors import LanescopeError


def text(content: str, style: str = "") -> None:
    """Draw a paragraph. `style` names a CSS class in page.html, without its `ls-` prefix."""
    style_class = f"ls-{style}" if style else ""
    st.html(f'<p class="ls-text {style_class}">{escape(content)}</p>')


def with_code(content: str) -> None:
    """Draw a paragraph in which text between backticks is shown as code."""
    marked = re.sub("`([^`]+)`", r"<code>\1</code>", escape(content))
    st.html(f'<p class="ls-text">{marked}</p>')


def plain_markdown(content: str) -> str:
    """Return stored text with its punctuation escaped, for the few places that take only Markdown."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(content.split()))


def lead(sentence: str) -> None:
    """Draw the prominent sentence that sums up a page."""
    text(sentence, "lead")


def quiet(content: str) -> None:
    """Draw a side note in muted text."""
    text(content, "quiet")


def warn(content: str) -> None:
    st.html(f'<p class="ls-text ls-alert" role="alert">{escape(content)}</p>')


def problem(error: LanescopeError) -> None:
    """Draw an error: its code as a title, and then its message."""
    st.error(error.code.replace("_", " ").capitalize())
    with_code(str(error))
