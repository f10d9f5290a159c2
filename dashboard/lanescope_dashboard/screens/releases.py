"""The Releases page compares two policy releases, and the scores of calls with and without drops."""

from typing import Any

import streamlit as st

from lanescope_collector import analysis
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import UNKNOWN
from lanescope_dashboard import state, tables, text, widgets

MAX_NAMED_CHANGES = 3
_SCORE_FORMAT = ".3f"
_VERDICTS = {True: "Significant", False: "Not significant", None: None}
# Each figure's label and number format.
_FIGURES = {
    "failure_rate": ("Failed allocations", ".1%"),
    "starved_rate": ("Requests with a starved lane", ".1%"),
    "dropped_candidates": ("Candidates dropped per request", ",.1f"),
    "selected_tokens": ("Selected tokens per request", ",.0f"),
    "stranded_tokens": ("Stranded tokens per request", ",.0f"),
    "token_error": ("Mean token error (tokens)", ",.0f"),
    "token_hit_rate": ("Token hit rate", ".1%"),
    "prefix_hit_rate": ("Prefix hit rate", ".1%"),
    "output_use": ("Output reserve use", ".1%"),
    "truncated_rate": ("Answers cut off", ".1%"),
    "cost_usd": ("Cost per call (USD)", ".5f"),
}


def show(traffic: Traffic) -> None:
    widgets.heading("Releases", traffic)
    if not widgets.has_allocations(traffic):
        widgets.explain_no_allocations(traffic, missing="two policy releases side by side")
        return
    if releases := _comparable_releases(traffic):
        _compare(traffic, releases)
    else:
        text.lead(
            f"No service changed its release {widgets.date_range(traffic)}. "
            "To name a release, set the release key in its policy."
        )
    st.markdown("**Scores without and with drops in a lane**")
    rows = []
    for row in analysis.scores_by_drops(traffic.reader, traffic.scope):
        cells = _comparison_cells(row, _SCORE_FORMAT, first_column="without", second_column="with")
        rows.append({"score": row["score"], "lane": row["lane"], **cells})
    tables.table(rows, empty="No scored call had a drop. Attach a score with `call.score(value)`.")
    st.caption("This shows correlation, not cause: requests with drops differ in other ways too.")


def _comparable_releases(traffic: Traffic) -> dict[str, list[str]]:
    """Return the releases, oldest first, of each service that has more than one."""
    allocations = traffic.inventory[traffic.inventory["kind"] == "allocation"]
    inventory = allocations.dropna(subset="policy_release").sort_values("first_ns")
    by_service = {}
    for service, rows in inventory.groupby("service", sort=False):
        releases = list(dict.fromkeys(rows["policy_release"]))
        if len(releases) > 1:
            by_service[str(service)] = releases
    return by_service


def _compare(traffic: Traffic, releases_by_service: dict[str, list[str]]) -> None:
    summary_slot = st.container()
    left, middle, right = st.columns(3)
    services = list(releases_by_service)
    with left:
        service = state.choice(
            "Service", name="of", options=services, default=services[-1], clears=("first", "second")
        )
    releases = releases_by_service[service]
    with middle:
        first = state.choice("First release", name="first", options=releases, default=releases[-2])
    with right:
        second = state.choice("Second release", name="second", options=releases, default=releases[-1])
    scope = traffic.narrowed(services=(service,)).scope
    rows = []
    changes = []
    for row in analysis.compare(traffic.reader, first, second, scope):
        if row["figure"] in _FIGURES:
            label, number_format = _FIGURES[row["figure"]]
        else:
            label = row["figure"].replace("score:", "Score: ", 1)
            number_format = _SCORE_FORMAT
        cells = _comparison_cells(row, number_format, first_column="first", second_column="second")
        rows.append({"figure": label, **cells})
        if row["clear"]:
            changes.append(f"{label.lower()} from {cells['first']} to {cells['second']}")
    with summary_slot:
        text.lead(
            f"In {service} {widgets.date_range(traffic)}, from {first} to {second}, {_describe_changes(changes)}."
        )
    tables.table(rows, height=600)
    st.caption("The releases served different traffic, so a difference may have other causes.")


def _describe_changes(changes: list[str]) -> str:
    if not changes:
        return "no figure changed significantly"
    named = "; ".join(changes[:MAX_NAMED_CHANGES])
    if len(changes) > MAX_NAMED_CHANGES:
        named += f"; and {len(changes) - MAX_NAMED_CHANGES} more"
    return f"these figures changed significantly: {named}"


def _comparison_cells(
    row: dict[str, Any], number_format: str, *, first_column: str, second_column: str
) -> dict[str, Any]:
    """Return the table cells that compare one figure between two groups."""
    signed_format = "+" + number_format
    if row["low"] is None:
        interval = "too little data"
    else:
        interval = f"{_format(row['low'], signed_format)} to {_format(row['high'], signed_format)}"
    return {
        first_column: _format(row["first"], number_format),
        second_column: _format(row["second"], number_format),
        "difference": _format(row["difference"], signed_format),
        "95% interval": interval,
        "verdict": _VERDICTS[row["clear"]],
        "samples": f"{row['first_n']:,} and {row['second_n']:,}",
    }


def _format(value: float | None, number_format: str) -> str:
    """Format a value, with more digits if it would otherwise be rounded to zero."""
    if value is None:
        return UNKNOWN
    formatted = format(value, number_format)
    looks_like_zero = not formatted.strip("+-0.%")
    if value and looks_like_zero:
        sign = "+" if number_format.startswith("+") else ""
        precise_format = ".4%" if "%" in number_format else ".2g"
        return format(value, sign + precise_format)
    return formatted
