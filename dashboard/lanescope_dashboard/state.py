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
    widget-...      the values of the widgets made with `bind`
"""

import base64
import math
import zlib
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import streamlit as st

from lanescope_collector.store.table import from_ms
from lanescope_dashboard.text import warn

Query = dict[str, list[str]]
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
_MAX_PAGE_DIGITS = 5


def begin(page: str) -> None:
    """Bring the session and the browser's URL into agreement. Call this first in each run of the script."""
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


def bind(name: str, value: Any, on_change: Callable[[Any], None]) -> dict[str, Any]:
    """Return the arguments that make a widget show `value`, and pass each new value to `on_change`."""
    key = f"widget-{name}"
    if key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value
    return {"key": key, "on_change": lambda: on_change(st.session_state[key])}


def widget_value(name: str) -> Any:
    """Return the value of the widget whose key is `widget-NAME`, for use in a callback."""
    return st.session_state.get(f"widget-{name}")


def choice(
    label: str,
    name: str,
    options: Sequence[str],
    default: str | None = None,
    *,
    style: Literal["selectbox", "segmented_control", "pills"] = "selectbox",
    clears: Sequence[str] = (),
    **widget_options: Any,
) -> str:
    """Draw a choice for the URL parameter `name`, and return its value. A change removes those in `clears`."""
    if default is None:
        default = options[0]
    value = get(name, default)
    if value not in options:
        warn_unusable(name, f"is not among the choices here, so {default} is shown")
        value = default
    if style != "selectbox":
        widget_options["required"] = True

    def on_change(chosen: str) -> None:
        update(**dict.fromkeys(clears), **{name: chosen})

    widget = getattr(st, style)
    widget(label, options, **widget_options, **bind(name, value, on_change))
    return value


def search_box(placeholder: str) -> str:
    """Draw a search box for the URL parameter `q`, and return its text. A new search returns to page 1."""
    binding = bind("q", get("q"), lambda typed: update(q=typed or None, page=None))
    st.text_input("Search", placeholder=placeholder, **binding)
    return get("q").strip()


def pager(total_rows: int, page_size: int) -> None:
    """Draw the buttons that page through a list, if it has more than one page."""
    pages = math.ceil(total_rows / page_size)
    if pages > 1:
        current = min(_page_number(), pages)
        st.pagination(pages, **bind("page", current, lambda chosen: update(page=str(chosen))))


def _page_number() -> int:
    given = get("page", "1")
    if given.isdecimal() and len(given) <= _MAX_PAGE_DIGITS:
        return max(1, int(given))
    return 1


def button(label: str, on_click: Callable[[], None] = update, **widget_options: Any) -> bool:
    """Draw a button. By default, a click only runs the page again with what has been typed."""
    return st.button(label, on_click=on_click, **widget_options)
