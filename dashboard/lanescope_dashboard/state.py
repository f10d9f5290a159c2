"""Reads and writes the URL's parameters and Streamlit's session state. No other module touches them.

The session holds the one copy of each page's parameters, and the browser's URL shows the current page's. A widget
takes its value from that copy, and writes each change to it. The URL is read only when the user navigates.

A link is drawn before the user's last edit has reached the server, so what it carries may be out of date. On a change of
page, the session's filters and drafts therefore win over the link's, which are there for a new tab.

The session holds these keys:

    urls            the parameters of each page that has been shown
    page            the name of the current page
    link            the parameters of the link that was just followed, until its page is drawn
    interacted      whether a widget started this run of the script
    visit           a counter that rises whenever the user navigates
    remembered/...  the values given to `remember`
    widget-...      the values of the named widgets
"""

import base64
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import streamlit as st

from lanescope_collector.store.table import from_ms
from lanescope_dashboard.text import warn

Query = dict[str, list[str]]
_Collection = TypeVar("_Collection")
FILTERS = (
    "range",
    "since",
    "until",
    "from",
    "to",
    "service",
    "release",
    "model",
    "tenant",
    "task",
    "shadow",
    "live",
)
MAX_UNPACKED_BYTES = 200_000
EARLIEST = datetime(1970, 1, 1, tzinfo=UTC)
LATEST = datetime(2250, 1, 1, tzinfo=UTC)
_PACKED_PREFIX = "~"
_MIN_PACKED_LENGTH = 400
# Parameters that start with one of these hold what the user typed or chose in an editor.
_DRAFT_PREFIXES = ("policy:", "query", "target")
_MAX_QUOTED_LENGTH = 80
_MAX_INT_DIGITS = 11


def begin(page: str) -> None:
    """Bring the session and the browser's URL into agreement. Call this before anything is drawn."""
    session = st.session_state
    urls = session.setdefault("urls", {})
    browser_url = {name: st.query_params.get_all(name) for name in st.query_params}
    interacted = session.pop("interacted", False)
    if "page" not in session:
        _navigate(page, browser_url)
    elif session["page"] != page:
        own_parameters = {name: value for name, value in browser_url.items() if name not in FILTERS}
        _navigate(page, own_parameters | filters() | drafts(page, exclude="target"))
        session["link"] = browser_url
    elif not interacted and browser_url not in (urls[page], session.get("link")):
        _navigate(page, browser_url)
    if urls[page] != browser_url:
        st.query_params.from_dict(urls[page])


def is_run_explained(page: str) -> bool:
    """Return whether a link, a click or an edit is known to have started this run. Call this before `begin`."""
    session = st.session_state
    return session.get("page") != page or "interacted" in session


def end() -> None:
    """Record that the page is drawn. Until now, the browser could repeat the URL of the link that led here."""
    st.session_state.pop("link", None)


def _navigate(page: str, url: Query) -> None:
    session = st.session_state
    session["page"] = page
    session["urls"][page] = url
    session["visit"] = session.get("visit", 0) + 1


def _url() -> Query:
    url: Query = st.session_state["urls"][st.session_state["page"]]
    return url


def get(name: str, default: str = "") -> str:
    """Return the last value of a URL parameter."""
    values = get_all(name)
    return values[-1] if values else default


def get_all(name: str) -> list[str]:
    """Return every value of a URL parameter."""
    return list(_url().get(name, ()))


def update(**values: str | Sequence[str] | None) -> None:
    """Set URL parameters from a widget's callback. A value of None removes its parameter.

    With no arguments, it only records that the user interacted with the page.
    """
    url = _url()
    for name, value in values.items():
        if isinstance(value, str):
            url[name] = [value]
        elif value:
            url[name] = list(value)
        else:
            url.pop(name, None)
    st.session_state["interacted"] = True


def filters() -> Query:
    """Return the parameters that the sidebar sets, which every link carries."""
    return {name: get_all(name) for name in FILTERS if get_all(name)}


def drafts(page: str, exclude: str = "") -> Query:
    """Return what the user last typed on a page, so that a link to the page can restore it."""
    last_url: Query = st.session_state["urls"].get(page, {})
    return {
        name: value
        for name, value in last_url.items()
        if name.startswith(_DRAFT_PREFIXES) and name != exclude
    }


def visit_key(key: str) -> str:
    """Return a widget key that changes when the user navigates, so that an old click is not followed again."""
    return f"{key}/{st.session_state['visit']}"


def remembered(name: str) -> Any:
    """Return the value that `remember` stored, or None."""
    return st.session_state.get(f"remembered/{name}")


def remembered_or_new(name: str, empty: _Collection) -> _Collection:
    """Return a list or dict that this session keeps under a name, which starts as `empty`."""
    kept: _Collection = st.session_state.setdefault(f"remembered/{name}", empty)
    return kept


def remember(name: str, value: object) -> None:
    """Store a value in this session, outside the URL."""
    st.session_state[f"remembered/{name}"] = value


def warn_unusable(name: str, problem: str) -> None:
    """Warn that a URL parameter cannot be used. `problem` completes the sentence, as in "is not a time"."""
    value = get(name)[:_MAX_QUOTED_LENGTH]
    warn(f"The URL parameter {name}={value!r} {problem}.")


def get_time(name: str) -> datetime | None:
    """Return a URL parameter as a time in UTC. It may be in milliseconds since 1970, or in ISO 8601."""
    given = get(name)
    if not given:
        return None
    try:
        time = from_ms(int(given)) if given.isdecimal() else datetime.fromisoformat(given)
        if time.tzinfo is None:
            time = time.replace(tzinfo=UTC)
        if EARLIEST <= time <= LATEST:
            return time.astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    warn_unusable(name, "is not a time, so it is ignored")
    return None


def get_int(name: str, *, default: int, maximum: int) -> int:
    """Return a URL parameter as a number from 1 to `maximum`."""
    given = get(name, str(default))
    if given.isdecimal() and len(given) <= _MAX_INT_DIGITS and 1 <= int(given) <= maximum:
        return int(given)
    warn_unusable(name, f"is not a number from 1 to {maximum:,}, so {default:,} is used")
    return default


def get_packed(name: str) -> str | None:
    """Return the text that `packed` put in a URL parameter, or None if it is absent or damaged."""
    if not get_all(name):
        return None
    given = get(name)
    if not given.startswith(_PACKED_PREFIX):
        return given
    try:
        compressed = base64.urlsafe_b64decode(given.removeprefix(_PACKED_PREFIX) + "==")
        decompressor = zlib.decompressobj()
        text = decompressor.decompress(compressed, MAX_UNPACKED_BYTES).decode()
        if decompressor.eof:
            return text
    except (ValueError, zlib.error):
        pass
    warn_unusable(name, "was cut short or changed, so it is ignored")
    return None


def packed(text: str) -> str:
    """Return text in a form that suits a URL parameter. Short text stays as it is, and the rest is compressed."""
    if 0 < len(text) < _MIN_PACKED_LENGTH and not text.startswith(_PACKED_PREFIX):
        return text
    compressed = zlib.compress(text.encode(errors="replace"), level=9)
    encoded = base64.urlsafe_b64encode(compressed).decode()
    return _PACKED_PREFIX + encoded.rstrip("=")


def has_widget(name: str) -> bool:
    """Return whether the session holds a value for the widget that has this name."""
    return widget_key(name) in st.session_state


def widget_key(name: str) -> str:
    """Return the key to draw a widget with, so that `widget_value` finds it by this name."""
    return f"widget-{name}"


def widget_value(name: str) -> Any:
    """Return what the browser last reported for a widget, or what `set_widget` has given it since."""
    return st.session_state.get(widget_key(name))


def set_widget(name: str, value: object) -> None:
    """Make a widget show a value. Call this before the widget is drawn."""
    if not has_widget(name) or widget_value(name) != value:
        st.session_state[widget_key(name)] = value
