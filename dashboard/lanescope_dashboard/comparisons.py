"""Tables that compare two policy releases, and the scores of calls with and without drops."""

from functools import partial
from typing import Any

import streamlit as st
from msgspec.structs import replace

from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import releases
from lanescope_collector.analysis.trends.measures import SCORE_PREFIX, Measure, measure_of
from lanescope_dashboard import data, inputs, tables, text, widgets

MAX_NAMED_CHANGES = 3


def comparable_releases(traffic: Traffic) -> dict[str, list[str]]:
    """Return the releases, oldest first, of each service that has more than one."""
    inventory = traffic.inventory
    is_shown = (inventory["kind"] == "allocation") & (inventory["shadow"] == traffic.scope.shadow)
    allocations = inventory[is_shown].dropna(subset="policy_release").sort_values("first_ns")
    by_service = {}
    for service, rows in allocations.groupby("service", sort=False):
        names = list(dict.fromkeys(rows["policy_release"]))
        if len(names) > 1:
            by_service[str(service)] = names
    return by_service


def compare_releases(traffic: Traffic, names: list[str]) -> None:
    """Compare two of one service's releases."""
    summary_slot = st.container()
    left, right = st.columns(2)
    with left:
        first = inputs.choice("First release", name="first", options=names, default=names[-2])
    with right:
        second = inputs.choice("Second release", name="second", options=names, default=names[-1])
    scope = replace(traffic.scope, releases=(first, second))
    comparisons = data.cached(
        ("compare", scope), partial(releases.compare, traffic.reader, first, second, scope)
    )
    rows = []
    changes = []
    for row in comparisons:
        measure = measure_of(row["figure"])
        cells = _cells(row, measure, first_column="first", second_column="second")
        rows.append({"figure": measure.label, **cells})
        if row["clear"]:
            changes.append(f"{measure.label.lower()} from {cells['first']} to {cells['second']}")
    outcome = _describe_changes(changes)
    if all(row["clear"] is None for row in comparisons):
        outcome = "there is too little data to tell what changed"
    with summary_slot:
        (service,) = scope.services
        text.lead(f"In {service} {widgets.date_range(traffic)}, from {first} to {second}, {outcome}.")
        for sentence in releases.reused_names(traffic.reader, scope):
            text.warn(sentence)
    tables.table(rows, height=650)
    st.caption("Outside a rollout, releases serve different traffic, so a difference may have other causes.")


def scores_by_drops(traffic: Traffic) -> None:
    st.markdown("**Scores without and with drops in a lane**")
    rows = []
    for row in releases.scores_by_drops(traffic.reader, traffic.scope):
        measure = measure_of(SCORE_PREFIX + row["score"])
        cells = _cells(row, measure, first_column="without", second_column="with")
        rows.append({"score": row["score"], "lane": row["lane"], **cells})
    tables.table(rows, empty="No scored call had a drop. Attach a score with `call.score(value)`.")
    if rows:
        st.caption("This shows correlation, not cause: requests with drops differ in other ways too.")


def _describe_changes(changes: list[str]) -> str:
    if not changes:
        return "no figure changed clearly"
    named = "; ".join(changes[:MAX_NAMED_CHANGES])
    if len(changes) > MAX_NAMED_CHANGES:
        named += f"; and {len(changes) - MAX_NAMED_CHANGES} more"
    return f"these figures changed clearly: {named}"


def _cells(row: dict[str, Any], measure: Measure, *, first_column: str, second_column: str) -> dict[str, Any]:
    """Return the table cells that compare one figure between two groups."""
    interval = None
    if row["low"] is not None:
        interval = f"{measure.format_change(row['low'])} to {measure.format_change(row['high'])}"
    return {
        first_column: measure.format(row["first"]),
        second_column: measure.format(row["second"]),
        "difference": measure.format_change(row["difference"]),
        "95% interval": interval,
        "verdict": row["verdict"].capitalize(),
        "conversations": f"{row['first_n']:,} and {row['second_n']:,}",
    }
