"""Tables, in words and units that a reader can take in. A click on a row opens what is behind it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import streamlit as st

from lanescope_collector import wording
from lanescope_dashboard import links, state
from lanescope_dashboard.text import quiet

Row = dict[Any, Any]
Opener = Callable[[Row], str | None]
_SHARES = ("hit_rate", "coverage", "use", "share", "saving", "saving_with_rereads")
_LABELS = {
    "policy_release": "Release",
    "number": "Call",
    "candidate_id": "Candidate",
    "time": "Time (UTC)",
    "turn": "Order",
}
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
    """Columns that hold nothing are hidden. A `found` column counts the rows before the query's limit."""
    frame = pd.DataFrame(rows).reset_index(drop=True)
    if frame.empty:
        st.caption(empty)
        return
    readable = {
        str(name): _readable(str(name), frame[name]) for name in frame if name not in (*hide, "found")
    }
    shown = pd.DataFrame({name: values for name, values in readable.items() if values.notna().any()})
    options: dict[str, Any] = {
        "column_config": {name: _column(str(name), shown[name]) for name in shown},
        "column_order": list(shown),
        "hide_index": True,
        "placeholder": wording.UNKNOWN,
        "height": min(height, 38 + 35 * len(frame)),
    }
    if opens is None:
        st.dataframe(shown, **options)
    else:
        shown["opens"] = [opens(row) for row in frame.to_dict("records")]
        options["column_config"]["opens"] = None
        event = st.dataframe(
            shown,
            key=state.fresh(key or "table"),
            on_select=state.put,
            selection_mode="single-cell",
            **options,
        )
        for row, _ in event["selection"]["cells"]:
            if row < len(shown) and isinstance(destination := shown["opens"][row], str):
                links.go(destination)
    if "found" in frame and (found := frame["found"][0]) > len(frame):
        quiet(f"The first {len(frame):,} of {found:,}. Narrow the filters, or use SQL, for the rest.")


def requests(rows: pd.DataFrame, height: int = 400) -> None:
    table(
        rows.rename(columns=lambda name: name.removesuffix("_tokens").removesuffix("_candidates")),
        key="requests",
        opens=lambda row: (
            links.target("request", id=row["id"], at=row["time"]) if pd.notna(row["id"]) else None
        ),
        hide=["id"],
        height=height,
        empty="No requests match.",
    )


def _readable(name: str, values: "pd.Series[Any]") -> "pd.Series[Any]":
    if pd.api.types.infer_dtype(values) == "boolean":
        return values.map({True: "yes", False: "no"}) if values.any() else values.map({})
    if name == "error":
        return values.map(lambda code: code.replace("_", " "), na_action="ignore")
    if name in _WORDS:
        return values.map(lambda code: _WORDS[name].get(code, code.capitalize()), na_action="ignore")
    return 100 * values if name in _SHARES and pd.api.types.is_numeric_dtype(values) else values


def _column(name: str, values: "pd.Series[Any]") -> Any:
    label = _LABELS.get(name, name.removesuffix("_usd").replace("_", " ").capitalize())
    if pd.api.types.is_datetime64_any_dtype(values):
        return st.column_config.DatetimeColumn(label, format="YYYY-MM-DD HH:mm:ss", timezone="UTC")
    if not pd.api.types.is_numeric_dtype(values):
        # The grid would size a mostly empty column to its empty cells.
        return st.column_config.Column(label, width="medium" if name in ("error", "cache_miss") else None)
    least = values[values != 0].abs().min()
    digits = (
        0 if pd.isna(least) or not 0 < least < 1 else min(9, -math.floor(math.log10(least)))
    )  # None may round to 0.
    if name.endswith("_usd"):
        return st.column_config.NumberColumn(label, format=f"$%,.{max(2, digits + (digits > 1))}f")
    if name in _SHARES:
        return st.column_config.NumberColumn(label, format=f"%.{max(1, digits)}f%%")
    whole = (values.dropna() % 1 == 0).all()
    return st.column_config.NumberColumn(label, format=f"%,.{0 if whole else max(2, digits)}f")
