"""Two releases side by side, and scores beside drops."""

from typing import Any

import streamlit as st

from lanescope_collector import analysis
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import UNKNOWN
from lanescope_dashboard import widgets

_FIGURES = {
    "failure_rate": ("Failed allocations", ".1%"),
    "starved_rate": ("Requests with a starved lane", ".1%"),
    "dropped_candidates": ("Candidates dropped a request", ",.1f"),
    "selected_tokens": ("Selected tokens a request", ",.0f"),
    "stranded_tokens": ("Stranded tokens a request", ",.0f"),
    "token_error": ("Mean token error (tokens)", ",.0f"),
    "token_hit_rate": ("Token hit rate", ".1%"),
    "prefix_hit_rate": ("Prefix hit rate", ".1%"),
    "output_use": ("Output reserve use", ".1%"),
    "truncated_rate": ("Answers cut off", ".1%"),
    "cost_usd": ("Cost a call (USD)", ".5f"),
}


def show(traffic: Traffic) -> None:
    widgets.heading("Releases", traffic)
    if widgets.needs_allocator(traffic, "two policy releases side by side"):
        return
    held = traffic.inventory.dropna(subset="policy_release").sort_values("first_ns")
    names = list(dict.fromkeys(held["policy_release"]))
    if len(names) < 2:
        st.info("This range has only one release. A policy's `release` key names it.")
    else:
        siblings = list(
            dict.fromkeys(held.loc[held["service"] == held["service"].iloc[-1], "policy_release"])
        )
        defaults = (siblings if len(siblings) > 1 else names)[-2:]
        first, second = (
            column.selectbox(key.capitalize(), names, names.index(default), key=key, bind="query-params")
            for column, key, default in zip(st.columns(2), ("first", "second"), defaults, strict=True)
        )
        rows = []
        for row in analysis.compare(traffic.reader, first, second, traffic.scope):
            label, form = _FIGURES.get(row["figure"], (row["figure"].replace("score:", "Score: ", 1), ".3f"))
            rows.append({"figure": label, **_formatted(row, form, "first", "second")})
        widgets.table(rows, height=38 + 35 * len(rows))
        st.caption("The releases served different traffic, so a difference may have other causes.")
    st.markdown("**Scores without and with drops in a lane**")
    scores = analysis.scores_by_drops(traffic.reader, traffic.scope)
    rows = [
        {"score": row["score"], "lane": row["lane"], **_formatted(row, ".3f", "without", "with")}
        for row in scores
    ]
    widgets.table(rows, empty="No scored call had a drop. Attach a score with `call.score(value)`.")
    st.caption("This is association, not cause: requests with drops differ in other ways too.")


def _formatted(row: dict[str, Any], form: str, first: str, second: str) -> dict[str, Any]:
    def number(key: str, sign: str = "") -> str:
        return UNKNOWN if row[key] is None else format(row[key], sign + form)

    return {
        first: number("first"),
        second: number("second"),
        "difference": number("difference", "+"),
        "95% interval": "too little data"
        if row["low"] is None
        else f"{number('low', '+')} to {number('high', '+')}",
        "beyond noise": bool(row["clear"]),
        "samples": f"{row['first_n']:,} and {row['second_n']:,}",
    }
