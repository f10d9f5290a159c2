"""Draws tables with readable labels and units. A click on a row can open another page."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.local_time import zone_name
from lanescope_dashboard import links, state
from lanescope_dashboard.clocks import clock
from lanescope_dashboard.text import quiet

Row = dict[Any, Any]
# An opener returns the `links.target` that a click on a row opens, or None if the row opens nothing.
Opener = Callable[[Row], str | None]
_HEADER_PIXELS = 38
_ROW_PIXELS = 35
_MAX_DECIMALS = 9
_SHARES = ("hit_rate", "coverage", "use", "share", "saving", "saving_with_rereads")
_LABELS = {
    "policy_release": "Release",
    "number": "Call",
    "candidate_id": "Candidate",
    "turn": "Order",
}
_HELP = {
    "selected": "The tokens that the allocator selected, by its own count, before any calibration.",
    "token_error": "The provider's input count, minus the prediction for the whole request.",
}
# These columns hold codes, which are shown in words.
_WORDS = {
    "cause": wording.CAUSES,
    "miss_cause": wording.CAUSES,
    "reason": wording.REASONS,
    "outcome": wording.REASONS,
}


def table(
    rows: pd.DataFrame | list[dict[str, Any]],
    *,
    key: str | None = None,
    opens: Opener | None = None,
    hide: Sequence[str] = (),
    empty: str = "None.",
    height: int = 400,
) -> None:
    """Draw a table without its empty columns, or the message `empty` if it has no rows.

    A column named `found` is not drawn. It holds the number of rows that the query had before its limit.
    """
    frame = pd.DataFrame(rows).reset_index(drop=True)
    if frame.empty:
        st.caption(empty)
        return
    columns = {}
    for name in frame:
        if name in hide or name == "found":
            continue
        values = _readable(str(name), frame[name])
        if values.notna().any():
            columns[str(name)] = values
    shown = pd.DataFrame(columns)
    options: dict[str, Any] = {
        "column_config": {name: _column_config(name, shown[name]) for name in columns},
        "column_order": list(shown),
        "hide_index": True,
        "placeholder": wording.UNKNOWN,
        "height": min(height, _HEADER_PIXELS + _ROW_PIXELS * len(frame)),
    }
    if opens is None:
        st.dataframe(shown, **options)
    else:
        shown["opens"] = [opens(row) for row in frame.to_dict("records")]
        _draw_clickable(shown, key or "table", options)
    total = frame["found"][0] if "found" in frame else len(frame)
    if total > len(frame):
        quiet(
            f"The first {len(frame):,} of {total:,} rows are shown. Narrow the filters, or use SQL, to see the rest."
        )


def _draw_clickable(shown: pd.DataFrame, key: str, options: dict[str, Any]) -> None:
    """Draw a table whose hidden column `opens` holds each row's destination, and follow any click."""
    options["column_config"]["opens"] = None
    event = st.dataframe(
        shown, key=state.visit_key(key), on_select=state.update, selection_mode="single-cell", **options
    )
    for row, _column in event["selection"]["cells"]:
        if row >= len(shown):
            continue
        destination = shown["opens"][row]
        if isinstance(destination, str):
            links.go(destination)


def requests(rows: pd.DataFrame, height: int = 400, candidate: str | None = None) -> None:
    """Draw a list of requests, in which a click opens one. That page answers for the row's own candidate, or else this one."""
    table(
        rows.rename(columns=lambda name: name.removesuffix("_tokens").removesuffix("_candidates")),
        key="requests",
        opens=lambda row: links.request_target(row["id"], row["time"], row.get("candidate") or candidate),
        hide=["id", "candidate"],
        height=height,
        empty="No requests match.",
    )


def _readable(name: str, values: "pd.Series[Any]") -> "pd.Series[Any]":
    """Return a column's values as they are shown: codes as words, and shares as percentages."""
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        return clock(values)
    if pd.api.types.infer_dtype(values) == "boolean":
        if not values.any():
            # Emptying a column that is false throughout hides it.
            return values.map({})
        return values.map({True: "yes", False: "no"})
    if name == "error":
        return values.map(lambda code: code.replace("_", " "), na_action="ignore")
    if name in _WORDS:
        return values.map(lambda code: _WORDS[name].get(code, code.capitalize()), na_action="ignore")
    if name.endswith("_usd") and pd.api.types.is_numeric_dtype(values) and (values < 0).any():
        # A column's format would put the minus sign after the dollar sign.
        return values.map(wording.usd, na_action="ignore")
    if name in _SHARES and pd.api.types.is_numeric_dtype(values):
        return 100 * values
    return values


def _column_config(name: str, values: "pd.Series[Any]") -> Any:
    """Return Streamlit's label and format for a column."""
    label = _LABELS.get(name, name.removesuffix("_usd").replace("_", " ").capitalize())
    if pd.api.types.is_datetime64_any_dtype(values):
        return st.column_config.DatetimeColumn(f"{label} ({zone_name()})", format="YYYY-MM-DD HH:mm:ss")
    if not pd.api.types.is_numeric_dtype(values):
        # The grid would size a mostly empty column to its empty cells.
        return st.column_config.Column(label, width="medium" if name in ("error", "cache_miss") else None)
    return st.column_config.NumberColumn(label, format=_number_format(name, values), help=_HELP.get(name))


def _number_format(name: str, values: "pd.Series[Any]") -> str:
    decimals = _decimals_needed(values)
    if name.endswith("_usd"):
        # In a column of small amounts, those under ten cents get a second significant digit.
        return "$%,.2f" if values.max() >= 1 else f"$%,.{max(2, decimals + 1)}f"
    if name in _SHARES:
        return f"%.{max(1, decimals)}f%%"
    all_whole = (values.dropna() % 1 == 0).all()
    if all_whole:
        return "%,.0f"
    return f"%,.{max(2, decimals)}f"


def _decimals_needed(values: "pd.Series[Any]") -> int:
    """Return the number of decimal places at which no value other than zero is shown as zero."""
    smallest = values[values != 0].abs().min()
    if pd.isna(smallest) or not 0 < smallest < 1:
        return 0
    return min(_MAX_DECIMALS, -math.floor(math.log10(smallest)))
