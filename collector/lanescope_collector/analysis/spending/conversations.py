"""Conversations: the list of them, and one call by call."""

import math
from datetime import timedelta

import pandas as pd
from msgspec import Struct

from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

PAGE = 100
MAX_COLUMNS = 400  # Of a chart. A longer stretch is drawn with several calls to a column.
DEAREST_ITEMS = 200


def listed(traffic: Traffic, search: str = "", page: int = 1) -> pd.DataFrame:
    """Dearest first. Every row has `found` and `found_usd`, which are of all pages."""
    query = render(
        "conversation_list", traffic.scope, search=search.strip(), limit=PAGE, offset=PAGE * (page - 1)
    )
    frame: pd.DataFrame = traffic.reader.table(query).to_pandas()
    return frame


class Conversation(Struct, frozen=True):
    totals: "pd.Series"  # Its row of `conversations`.
    calls: pd.DataFrame  # In order, with a `number` from 1.
    parts: pd.DataFrame  # Each call's tokens and cost by kind, with its `number`.
    subagents: pd.DataFrame  # With the `number` of the call that each began after.
    items: pd.DataFrame  # The dearest, with the `number` of the call that first sent each.

    def by_kind(self) -> pd.DataFrame:
        sums = self.parts.groupby("kind")[["tokens", "cost_usd"]].sum(min_count=1)
        return sums.sort_values(["cost_usd", "tokens"], ascending=False).reset_index()

    def columns(self, first: int, last: int) -> tuple[pd.DataFrame, int]:
        """The calls to draw from `first` to `last`, and how many each stands for: it is the fullest of those."""
        calls = self.calls[self.calls["number"].between(first, last)]
        step = max(1, math.ceil(len(calls) / MAX_COLUMNS))
        group = (calls["number"] - first) // step
        fullest = calls.assign(at=first + group * step + (step - 1) / 2).sort_values(
            "input_tokens", na_position="first"
        )
        return fullest.drop_duplicates("at", keep="last").sort_values("number"), step


def extent(reader: Reader, service: str, name: str) -> Scope | None:
    """When a conversation and its subagents ran. The queries about it then read only those files."""
    (row,) = reader.rows(render("conversation_extent", service=service, conversation=name))
    if row["first"] is None:
        return None
    return Scope(since=row["first"], until=row["last"] + timedelta(milliseconds=1), services=(service,))


def conversation(reader: Reader, during: Scope, name: str) -> Conversation | None:
    (service,) = during.services

    def frame(query: str, **values: object) -> pd.DataFrame:
        rows: pd.DataFrame = reader.table(
            render(query, during, service=service, conversation=name, **values)
        ).to_pandas()
        return rows

    family = frame("conversation_family")
    if not (own := family["conversation"] == name).any():
        return None
    calls = frame("conversation_calls")
    calls.insert(0, "number", range(1, len(calls) + 1))
    parts = frame("conversation_parts").merge(calls[["call_id", "number"]], on="call_id")
    subagents = family[~own]
    own_items = (
        f"service = {literal(service)} AND conversation = {literal(name)} AND time >= {literal(during.since)}"
    )
    items = frame("dearest_items", condition=Sql(own_items), limit=DEAREST_ITEMS)
    return Conversation(
        family[own].iloc[0],
        calls,
        parts,
        subagents.assign(number=calls["time"].searchsorted(subagents["time"], side="right").clip(min=1)),
        items.assign(number=calls["time"].searchsorted(items["time"]) + 1),
    )
