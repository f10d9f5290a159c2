"""Lists of requests: those behind a chart or a finding, a search, or a conversation."""

import re
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import pandas as pd

from lanescope_collector.analysis.findings.kinds import subset_named
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

LIMIT = 200
_REQUESTS: tuple[str, ...] = ("allocation", "model_call")
_ANY: tuple[str, ...] = (*_REQUESTS, "call")
CALL_DELAY = timedelta(hours=1)  # How long after its allocation a call is looked for.


def find(reader: Reader, identifier: str, near: datetime | None = None) -> list[dict[str, Any]]:
    """By any id that names a request, or by the start of a hexadecimal one. `near` is a start time, if it is known."""
    given = identifier.strip()
    text = given.lower().removeprefix("0x")
    attempts: list[tuple[tuple[str, ...], str]] = []
    if re.fullmatch("[0-9a-f]{6,64}", text):
        attempts = {16: [(_ANY, "span_id = {0}")], 32: [(_REQUESTS, "trace_id = {0}")]}.get(len(text), [])
        attempts += [(_REQUESTS, "(starts_with(manifest_sha256, {0}) OR starts_with(trace_id, {0}))")]
        attempts += [(_ANY, "starts_with(span_id, {0})")] * (len(text) < 16)
    scope = Scope(since=near - CALL_DELAY, until=near + CALL_DELAY) if near else None
    for kinds, condition in (*attempts, (_ANY, "response_id = {1}")):
        wanted = Sql(condition.format(literal(text), literal(given)))
        if found := reader.rows(render("find_request", scope, kinds=kinds, condition=wanted)):
            return list({row["id"]: row for row in found}.values())
    return reader.rows(render("find_tool_call", id=given))


def search(traffic: Traffic, text: str) -> pd.DataFrame:
    if found := find(traffic.reader, text):
        return _rows(traffic, [row for row in found if row["kind"] == found[0]["kind"]])
    return listed(traffic.narrowed(since=traffic.recent.since), f"candidate:{text.strip()}")


def listed(traffic: Traffic, subset: str) -> pd.DataFrame:
    """The latest LIMIT requests in a named subset."""
    found = []
    for name in ("all", "foreign") if subset == "all" and traffic.holds("model_call") else (subset,):
        found += traffic.latest(partial(subset_named(name).query, "subset_latest", limit=LIMIT), LIMIT)
    return _rows(traffic, sorted(found, key=lambda row: -row["start_ns"])[:LIMIT])


def conversation_lanes(reader: Reader, service: str, name: str) -> pd.DataFrame:
    """The lanes of each of its requests, with that request's `number`."""
    lanes: pd.DataFrame = reader.table(
        render("conversation_lanes", service=service, conversation=name)
    ).to_pandas()
    return lanes.assign(number=pd.factorize(lanes["id"])[0] + 1)


def _bounds(found: list[dict[str, Any]]) -> dict[str, object]:
    times = [from_ns(row["start_ns"]) for row in found] or [from_ns(0)]
    return {
        "ids": [row["id"] for row in found] or [""],
        "first": min(times) - CALL_DELAY,
        "last": max(times) + CALL_DELAY,
    }


def _rows(traffic: Traffic, found: list[dict[str, Any]]) -> pd.DataFrame:
    return traffic.frame("request_rows", **_bounds(found))
