"""Two releases side by side, and scores beside drops."""

from typing import Any

import streamlit as st

from lanescope_collector import analysis
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import UNKNOWN
from lanescope_dashboard import state, tables, text, widgets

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
    by_service = {
        str(name): list(dict.fromkeys(rows["policy_release"]))
        for name, rows in held.groupby("service", sort=False)
    }
    if services := [name for name, releases in by_service.items() if len(releases) > 1]:
        _compare(traffic, services, by_service)
    else:
        text.lead(f"No service changed its release {widgets.when(traffic)}. A policy's release key names it.")
    st.markdown("**Scores without and with drops in a lane**")
    scores = analysis.scores_by_drops(traffic.reader, traffic.scope)
    rows = [
        {"score": row["score"], "lane": row["lane"], **_formatted(row, ".3f", "without", "with")}
        for row in scores
    ]
    tables.table(rows, empty="No scored call had a drop. Attach a score with `call.score(value)`.")
    st.caption("This is association, not cause: requests with drops differ in other ways too.")


def _compare(traffic: Traffic, services: list[str], releases: dict[str, list[str]]) -> None:
    opening = st.container()
    columns = st.columns(3)
    with columns[0]:
        service = state.choice("Service", "of", services, services[-1], clears=("first", "second"))
    with columns[1]:
        first = state.choice("First", "first", releases[service], releases[service][-2])
    with columns[2]:
        second = state.choice("Second", "second", releases[service], releases[service][-1])
    rows = []
    clear = []
    for row in analysis.compare(traffic.reader, first, second, traffic.narrowed(services=(service,)).scope):
        label, form = _FIGURES.get(row["figure"], (row["figure"].replace("score:", "Score: ", 1), ".3f"))
        rows.append({"figure": label, **_formatted(row, form, "first", "second")})
        clear += [f"{label.lower()} from {rows[-1]['first']} to {rows[-1]['second']}"] * bool(row["clear"])
    with opening:
        changes = "; ".join(clear[:3]) + f"; and {len(clear) - 3} more" * (len(clear) > 3)
        found = f"these changed beyond noise: {changes}" if clear else "nothing changed beyond noise"
        text.lead(f"In {service} {widgets.when(traffic)}, from {first} to {second}, {found}.")
    tables.table(rows, height=600)
    st.caption("The releases served different traffic, so a difference may have other causes.")


def _formatted(row: dict[str, Any], form: str, first: str, second: str) -> dict[str, Any]:
    def number(key: str, sign: str = "") -> str:
        if row[key] is None:
            return UNKNOWN
        written = format(row[key], sign + form)
        return (
            written
            if written.strip("+-0.%") or not row[key]
            else format(row[key], sign + (".4%" if "%" in form else ".2g"))
        )

    return {
        first: number("first"),
        second: number("second"),
        "difference": number("difference", "+"),
        "95% interval": "too little data"
        if row["low"] is None
        else f"{number('low', '+')} to {number('high', '+')}",
        "verdict": {True: "Beyond noise", False: "Within noise", None: None}[row["clear"]],
        "samples": f"{row['first_n']:,} and {row['second_n']:,}",
    }
