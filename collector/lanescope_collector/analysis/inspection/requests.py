"""This module lists requests: those behind a chart or a finding, in a search, or in a conversation."""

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

PAGE_SIZE = 100
_REQUEST_KINDS: tuple[str, ...] = ("allocation", "model_call")
_ALL_KINDS: tuple[str, ...] = (*_REQUEST_KINDS, "call")
CALL_DELAY = timedelta(hours=1)  # How long after its allocation a call is looked for.
_SPAN_ID_LENGTH = 16
_TRACE_ID_LENGTH = 32


class _Lookup(Struct, frozen=True):
    """A lookup is one way to read an identifier: a condition on spans of some kinds."""

    kinds: tuple[str, ...]
    condition: str


def find(reader: Reader, identifier: str, near: datetime | None = None) -> list[dict[str, Any]]:
    """Return the requests that an id, or the start of a hexadecimal id, names.

    If the request's start time is known, pass it as `near` to narrow the search.
    """
    identifier = identifier.strip()
    scope = Scope(since=near - CALL_DELAY, until=near + CALL_DELAY) if near else None
    for lookup in _lookups(identifier):
        spans = reader.rows(
            render("find_request", scope, kinds=lookup.kinds, condition=Sql(lookup.condition))
        )
        if spans:
            unique = {row["id"]: row for row in _resolve_sightings(reader, spans)}
            return list(unique.values())
    return reader.rows(render("find_tool_call", id=identifier))


def _lookups(identifier: str) -> list[_Lookup]:
    """Return the ways to read the identifier, in the order in which to try them."""
    lookups = []
    digits = identifier.lower().removeprefix("0x")
    if re.fullmatch("[0-9a-f]{6,64}", digits):
        quoted = literal(digits)
        if len(digits) == _SPAN_ID_LENGTH:
            lookups.append(_Lookup(_ALL_KINDS, f"span_id = {quoted}"))
        elif len(digits) == _TRACE_ID_LENGTH:
            lookups.append(_Lookup(_REQUEST_KINDS, f"trace_id = {quoted}"))
        by_prefix = f"(starts_with(manifest_sha256, {quoted}) OR starts_with(trace_id, {quoted}))"
        lookups.append(_Lookup(_REQUEST_KINDS, by_prefix))
        if len(digits) < _SPAN_ID_LENGTH:
            lookups.append(_Lookup(_ALL_KINDS, f"starts_with(span_id, {quoted})"))
    lookups.append(_Lookup(_ALL_KINDS, f"response_id = {literal(identifier)}"))
    return lookups


def _resolve_sightings(reader: Reader, spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replace each span that is only a sighting of a call with the call itself."""
    sightings = [span for span in spans if span["kind"] == "model_call" and span["response_id"]]
    if not sightings:
        return spans
    times = [span["time"] for span in sightings]
    query = render(
        "find_responses",
        responses=sorted({span["response_id"] for span in sightings}),
        first=min(times) - CALL_DELAY,
        last=max(times) + CALL_DELAY,
    )
    calls = reader.rows(query)
    call_ids = {call["id"] for call in calls}
    found = []
    for span in spans:
        same_response = [call for call in calls if call["response_id"] == span["response_id"]]
        if span["id"] in call_ids or not same_response:
            found.append(span)
        else:
            found.append(min(same_response, key=lambda call: abs(call["start_ns"] - span["start_ns"])))
    return found


class RequestPage(Struct, frozen=True):
    """This holds one page of a list of requests, and the length of the whole list."""

    rows: pd.DataFrame  # One page, the latest first.
    found: int
    by_id: bool = False  # Found in the whole store, whatever the filters.


def list_requests(traffic: Traffic, names: Sequence[str] = (), page: int = 1) -> RequestPage:
    """Return a page of the requests that are in all the named subsets. With no names, list every request."""
    if names:
        subset = _intersection(names)
        subsets = [subset]
        count = traffic.reader.rows(subset.query("subset_count", traffic.scope))[0]["found"]
    else:
        subsets = [subset_named("all"), subset_named("foreign")]
        allocations = traffic.requests["requests"].sum()
        unallocated_calls = (traffic.calls["calls"] - traffic.calls["allocated"]).sum()
        count = int(allocations + unallocated_calls)
    rows = latest(traffic, subsets, size=PAGE_SIZE, skipped=(page - 1) * PAGE_SIZE)
    return RequestPage(rows=rows, found=count)


def latest(traffic: Traffic, subsets: Sequence[Subset], size: int, skipped: int = 0) -> pd.DataFrame:
    """Return the newest requests that are in any of these subsets."""
    found = []
    end = skipped + size
    for subset in subsets:
        query = partial(subset.query, "subset_latest", limit=end)
        found += traffic.latest(query, enough=end)
    found.sort(key=lambda row: row["start_ns"], reverse=True)
    return _request_table(traffic, found[skipped:end])


def search(traffic: Traffic, text: str, names: Sequence[str] = (), page: int = 1) -> RequestPage:
    """Return a page of the requests that match `text`.

    An id is looked up in the whole store. Other text is matched against the ids of candidates and
    conversations, within the named subsets.
    """
    start = (page - 1) * PAGE_SIZE
    end = page * PAGE_SIZE
    matches = find(traffic.reader, text)
    if matches:
        kind = matches[0]["kind"]
        matches = [row | {"call_id": None} for row in matches if row["kind"] == kind]
        return RequestPage(rows=_request_table(traffic, matches[start:end]), found=len(matches), by_id=True)

    among = Sql("TRUE")
    if names:
        subset_ids = _intersection(names).query("subset_ids", traffic.recent)
        among = Sql(f"id IN ({subset_ids})")
    query = render("search", traffic.recent, text=text.strip().lower(), among=among, limit=end)
    matches = traffic.reader.rows(query)
    shown = matches[start:]
    rows = _request_table(traffic, shown)
    rows.insert(2, "item", [_describe_match(row) for row in shown])
    rows.insert(3, "its_fate", [_describe_fate(row["reason"], row["form"]) for row in shown])
    rows["candidate"] = pd.Series([row["name"] for row in shown], dtype=object)
    return RequestPage(rows=rows, found=matches[0]["found"] if matches else 0)


def _describe_match(row: dict[str, Any]) -> str | None:
    name: str | None = row["name"]
    if name and row["matches"] > 1:
        return f"{name} (of {row['matches']} that match)"
    return name


def _intersection(names: Sequence[str]) -> Subset:
    return Subset.all_of([subset_named(name) for name in names])


def _describe_fate(reason: int | None, form: int | None) -> str | None:
    if reason is None:
        return None
    if reason == SELECTED:
        return "Sent in a smaller form" if form else "Sent"
    if reason == UNDECIDED:
        return "The request failed"
    cause = wording.REASONS[REASONS[reason]]
    return f"Dropped: {cause.lower()}"


def conversation_lanes(reader: Reader, during: Scope, name: str) -> pd.DataFrame:
    """Return the lanes of each request in a conversation, with that request's `number`."""
    lanes: pd.DataFrame = reader.table(render("conversation_lanes", during, conversation=name)).to_pandas()
    return lanes.assign(number=pd.factorize(lanes["id"])[0] + 1)


def _request_table(traffic: Traffic, found: list[dict[str, Any]]) -> pd.DataFrame:
    """Return a row for each request, with the call that it names or else its allocation's last call."""
    # With nothing found, the query still runs on placeholders, because it supplies the column names.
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
    details = {}
    for row in table.to_pylist():
        details[row["id"], row["call_id"]] = row
        # Later calls overwrite this entry, so it ends up as the allocation's last call.
        details[row["id"], None] = row
    rows = []
    for request in found:
        detail = details.get((request["id"], request["call_id"]), {"id": request["id"]})
        rows.append(detail | {"time": request["time"], "service": request["service"]})
    return pd.DataFrame(rows, columns=["id", "time", "service", *table.schema.names[2:]])
