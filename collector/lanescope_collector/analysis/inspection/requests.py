"""Lists of requests: those behind a chart or a finding, a search, or a conversation."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import pandas as pd
from msgspec import Struct

from lanescope.telemetry.detail import SELECTED, UNDECIDED
from lanescope.vocabulary import REASONS
from lanescope_collector import wording
from lanescope_collector.analysis.findings.kinds import subset_named
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.subsets import Subset
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

PAGE = 100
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
            return list({row["id"]: row for row in _as_calls(reader, found)}.values())
    return reader.rows(render("find_tool_call", id=given))


def _as_calls(reader: Reader, spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the call in place of each span that is only another source's account of it."""
    accounts = [span for span in spans if span["kind"] == "model_call" and span["response_id"]]
    if not accounts:
        return spans
    times = [span["time"] for span in accounts]
    query = render(
        "find_responses",
        responses=sorted({span["response_id"] for span in accounts}),
        first=min(times) - CALL_DELAY,
        last=max(times) + CALL_DELAY,
    )
    calls = reader.rows(query)
    call_ids = {call["id"] for call in calls}
    found = []
    for span in spans:
        same = [call for call in calls if call["response_id"] == span["response_id"]]
        if span["id"] in call_ids or not same:
            found.append(span)
        else:
            found.append(min(same, key=lambda call: abs(call["start_ns"] - span["start_ns"])))
    return found


class RequestPage(Struct, frozen=True):
    rows: pd.DataFrame  # One page, the latest first.
    found: int
    by_id: bool = False  # Found in the whole store, whatever the filters.


def listed(traffic: Traffic, names: Sequence[str] = (), page: int = 1) -> RequestPage:
    """The requests in all of these named subsets. With none, every request."""
    subsets = [_combined(names)] if names else [subset_named("all"), subset_named("foreign")]
    if names:
        count = traffic.reader.rows(subsets[0].query("subset_count", traffic.scope))[0]["found"]
    else:
        count = int(
            traffic.requests["requests"].sum() + (traffic.calls["calls"] - traffic.calls["allocated"]).sum()
        )
    return RequestPage(latest(traffic, subsets, PAGE, skipped=(page - 1) * PAGE), count)


def latest(traffic: Traffic, subsets: Sequence[Subset], size: int, skipped: int = 0) -> pd.DataFrame:
    """The newest requests in any of these subsets."""
    found = []
    end = skipped + size
    for subset in subsets:
        found += traffic.latest(partial(subset.query, "subset_latest", limit=end), end)
    return _rows(traffic, sorted(found, key=lambda row: -row["start_ns"])[skipped:end])


def search(traffic: Traffic, text: str, names: Sequence[str] = (), page: int = 1) -> RequestPage:
    """By an id, or within the named subsets by part of a candidate's or a conversation's id."""
    if found := find(traffic.reader, text):
        found = [row | {"call_id": None} for row in found if row["kind"] == found[0]["kind"]]
        return RequestPage(_rows(traffic, found[(page - 1) * PAGE : page * PAGE]), len(found), by_id=True)
    among = Sql(f"id IN ({_combined(names).query('subset_ids', traffic.recent)})" if names else "TRUE")
    found = traffic.reader.rows(
        render("search", traffic.recent, text=text.strip().lower(), among=among, limit=page * PAGE)
    )
    shown = found[(page - 1) * PAGE :]
    rows = _rows(traffic, shown)
    rows.insert(
        2,
        "item",
        [
            row["name"] and row["name"] + f" (of {row['matches']} that match)" * (row["matches"] > 1)
            for row in shown
        ],
    )
    rows.insert(3, "its_fate", [_fate(row["reason"], row["form"]) for row in shown])
    return RequestPage(rows, found[0]["found"] if found else 0)


def _combined(names: Sequence[str]) -> Subset:
    return Subset.all_of([subset_named(name) for name in names])


def _fate(reason: int | None, form: int | None) -> str | None:
    if reason is None:
        return None
    if reason == SELECTED:
        return "Sent in a smaller form" if form else "Sent"
    return (
        "The request failed"
        if reason == UNDECIDED
        else f"Dropped: {wording.REASONS[REASONS[reason]].lower()}"
    )


def conversation_lanes(reader: Reader, during: Scope, name: str) -> pd.DataFrame:
    """The lanes of each of its requests, with that request's `number`."""
    lanes: pd.DataFrame = reader.table(render("conversation_lanes", during, conversation=name)).to_pandas()
    return lanes.assign(number=pd.factorize(lanes["id"])[0] + 1)


def _rows(traffic: Traffic, found: list[dict[str, Any]]) -> pd.DataFrame:
    """A row for each of `found`, with its own call or else its allocation's last."""
    times = [row["time"] for row in found] or [from_ns(0)]
    ids = sorted({row["id"] for row in found if row["id"]}) or [""]
    table = traffic.reader.table(
        render(
            "request_rows",
            traffic.scope,
            ids=ids,
            first=min(times) - CALL_DELAY,
            last=max(times) + CALL_DELAY,
        )
    )
    details = {
        key: row for row in table.to_pylist() for key in ((row["id"], None), (row["id"], row["call_id"]))
    }
    rows = [
        details.get((row["id"], row["call_id"]), {"id": row["id"]})
        | {"time": row["time"], "service": row["service"]}
        for row in found
    ]
    return pd.DataFrame(rows, columns=["id", "time", "service", *table.schema.names[2:]])
