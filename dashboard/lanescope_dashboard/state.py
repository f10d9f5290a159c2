"""The one owner of the URL and the session.

The URL holds the whole view. A widget takes its value from there, and a change goes back there. The browser's URL can
trail a quick second change, so after any interaction the session's copy is trusted, and the browser's is set from it.
"""

import base64
import zlib
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import streamlit as st

from lanescope_collector.store.table import from_ms
from lanescope_dashboard.text import warn

Query = dict[str, list[str]]
FILTERS = ("range", "since", "until", "from", "to", "service", "release", "model", "shadow", "live")
MAX_TEXT = 200_000
EARLIEST = datetime(1970, 1, 1, tzinfo=UTC)
LATEST = datetime(2250, 1, 1, tzinfo=UTC)
_PACKED = "~"
_PACK_FROM = 400


def begin(page: str) -> None:
    """Call it first in each run."""
    session = st.session_state
    shown = {name: st.query_params.get_all(name) for name in st.query_params}
    if not session.pop("interacted", False) or session.get("page") != page:
        session["visit"] = session.get("visit", 0) + (
            shown != session.get("url") or session.get("page") != page
        )
        session["url"] = shown
    elif shown != session["url"]:
        st.query_params.from_dict(session["url"])
    session["page"] = page
    session.setdefault("left", {})[page] = session["url"]


def get(name: str, default: str = "") -> str:
    return (every(name) or [default])[-1]


def every(name: str) -> list[str]:
    return list(st.session_state["url"].get(name, ()))


def put(**values: str | Sequence[str] | None) -> None:
    """For a callback. None takes a name out."""
    url = dict(st.session_state["url"])
    for name, value in values.items():
        url[name] = [] if value is None else [value] if isinstance(value, str) else list(value)
    st.session_state.update(url={name: value for name, value in url.items() if value}, interacted=True)


def filters() -> Query:
    return {name: every(name) for name in FILTERS if every(name)}


def drafts(page: str, but: str = "") -> Query:
    """What was typed on a page, as it was left."""
    left: Query = st.session_state["left"].get(page, {})
    return {
        name: value
        for name, value in left.items()
        if name.startswith(("policy:", "query", "target")) and name != but
    }


def fresh(key: str) -> str:
    """A key whose selection does not outlive this visit."""
    return f"{key}/{st.session_state['visit']}"


def remembered(name: str) -> Any:
    return st.session_state.get(f"kept/{name}")


def remember(name: str, value: object) -> None:
    st.session_state[f"kept/{name}"] = value


def unusable(name: str, problem: str) -> None:
    warn(f"The link's {name}, {get(name)[:80]!r}, {problem}.")


def instant(name: str) -> datetime | None:
    """Milliseconds since 1970, or a time in ISO 8601."""
    if not (given := get(name)):
        return None
    try:
        time = from_ms(int(given)) if given.isdecimal() else datetime.fromisoformat(given)
        if EARLIEST <= (time := time.replace(tzinfo=time.tzinfo or UTC)) <= LATEST:
            return time.astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    unusable(name, "is not a time, so it is left out")
    return None


def whole_number(name: str, default: int, most: int) -> int:
    given = get(name, str(default))
    if given.isdecimal() and len(given) < 12 and 1 <= int(given) <= most:
        return int(given)
    unusable(name, f"is not a number from 1 to {most:,}, so {default:,} is used")
    return default


def long_text(name: str) -> str | None:
    if not (given := get(name)).startswith(_PACKED):
        return given if every(name) else None
    try:
        unpacker = zlib.decompressobj()
        text = unpacker.decompress(base64.urlsafe_b64decode(given[1:] + "=="), MAX_TEXT).decode()
        if unpacker.eof:
            return text
    except (ValueError, zlib.error):
        pass
    unusable(name, "was cut short or changed, so it is left out")
    return None


def packed(text: str) -> str:
    if 0 < len(text) < _PACK_FROM and not text.startswith(_PACKED):
        return text
    return _PACKED + base64.urlsafe_b64encode(
        zlib.compress(text.encode(errors="replace"), 9)
    ).decode().rstrip("=")


def bound(name: str, value: Any, changed: Callable[[Any], None]) -> dict[str, Any]:
    """Arguments for a widget that shows `value`, and hands a new one to `changed`."""
    key = f"widget-{name}"
    if key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value
    return {"key": key, "on_change": lambda: changed(st.session_state[key])}


def choice(
    label: str,
    name: str,
    options: Sequence[str],
    default: str | None = None,
    *,
    style: Literal["selectbox", "segmented_control", "pills"] = "selectbox",
    clears: Sequence[str] = (),
    **more: Any,
) -> str:
    default = options[0] if default is None else default
    if (value := get(name, default)) not in options:
        unusable(name, f"is not among the choices here, so {default} is shown")
        value = default
    more |= {} if style == "selectbox" else {"required": True}
    getattr(st, style)(
        label, options, **more, **bound(name, value, lambda new: put(**dict.fromkeys(clears), **{name: new}))
    )
    return value


def search(label: str, name: str, placeholder: str, clears: Sequence[str] = ("page",)) -> str:
    st.text_input(
        label,
        placeholder=placeholder,
        **bound(name, get(name), lambda new: put(**dict.fromkeys(clears), **{name: new or None})),
    )
    return get(name).strip()


def pager(found: int, size: int) -> None:
    if (pages := -(-found // size)) > 1:
        st.pagination(pages, **bound("page", min(page_number(), pages), lambda new: put(page=str(new))))


def page_number() -> int:
    given = get("page", "1")
    return int(given) if given.isdecimal() and len(given) < 6 and int(given) else 1


def button(label: str, pressed: Callable[[], None] = put, **more: Any) -> bool:
    return st.button(label, on_click=pressed, **more)
