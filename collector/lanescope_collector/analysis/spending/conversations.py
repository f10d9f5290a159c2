"""Lists conversations, and reads one conversation call by call."""

import math
from datetime import timedelta

import pandas as pd
from msgspec import Struct

from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

PAGE_SIZE = 100
# A chart has at most this many columns. Beyond that, one column stands for several calls.
MAX_COLUMNS = 400
# How many of a conversation's most expensive items are listed.
MAX_LISTED_ITEMS = 200


def list_conversations(traffic: Traffic, search: str = "", page: int = 1) -> pd.DataFrame:
    """Return one page of conversations, the most expensive first.

    In every row, `found` and `found_usd` are the number and the cost of the conversations on all pages.
    """
    query = render(
        "conversation_list",
        traffic.scope,
        # Naming the services spares adding up every other service's conversations. SQL's list cannot be empty.
        services=tuple(traffic.calls["service"].unique()) or (None,),
        search=search.strip(),
        limit=PAGE_SIZE,
        offset=PAGE_SIZE * (page - 1),
    )
    frame: pd.DataFrame = traffic.reader.table(query).to_pandas()
    return frame


class Conversation(Struct, frozen=True):
    """The tables that describe one conversation. In each, `number` is the position of a call, counted from 1."""

    # The conversation's row in the view `conversations`.
    totals: "pd.Series"
    # The calls, in time order.
    calls: pd.DataFrame
    # Each call's tokens and cost by kind and tool.
    parts: pd.DataFrame
    # The subagents. `number` is the last call before each one began.
    subagents: pd.DataFrame
    # The most expensive items. `number` is the call that first sent each one.
    items: pd.DataFrame

    def by_kind(self) -> pd.DataFrame:
        """Return the tokens and cost of each kind of content, the most expensive first."""
        sums = self.parts.groupby("kind")[["tokens", "cost_usd"]].sum(min_count=1)
        return sums.sort_values(["cost_usd", "tokens"], ascending=False).reset_index()

    def by_tool(self) -> pd.DataFrame:
        """Return the same for each tool."""
        parts = self.parts[self.parts["kind"].isin(["tool_schema", "tool_call", "tool_result", "media"])]
        sums = parts.groupby("tool")[["cost_usd", "tokens"]].sum(min_count=1)
        return sums.sort_values(["cost_usd", "tokens"], ascending=False).reset_index()

    def columns(self, first: int, last: int) -> tuple[pd.DataFrame, int]:
        """Return the calls to draw for the numbers `first` to `last`, and how many calls each column stands for.

        A column shows the call with the most input among those that it stands for. `at` is the column's centre.
        """
        calls = self.calls[self.calls["number"].between(first, last)]
        calls_per_column = max(1, math.ceil(len(calls) / MAX_COLUMNS))
        column = (calls["number"] - first) // calls_per_column
        centre = first + column * calls_per_column + (calls_per_column - 1) / 2
        by_input = calls.assign(at=centre).sort_values("input_tokens", na_position="first")
        largest = by_input.drop_duplicates("at", keep="last")
        return largest.sort_values("number"), calls_per_column


def extent(reader: Reader, service: str, name: str) -> Scope | None:
    """Return the time in which a conversation and its subagents ran, so that queries can skip all other files."""
    (row,) = reader.rows(render("conversation_extent", service=service, conversation=name))
    if row["first"] is None:
        return None
    return Scope(since=row["first"], until=row["last"] + timedelta(milliseconds=1), services=(service,))


def conversation(reader: Reader, during: Scope, name: str) -> Conversation | None:
    """Read one conversation, or return None if it does not exist. `during` is the scope that `extent` returned."""
    (service,) = during.services

    def frame(query_name: str, **values: object) -> pd.DataFrame:
        query = render(query_name, during, service=service, conversation=name, **values)
        rows: pd.DataFrame = reader.table(query).to_pandas()
        return rows

    with_subagents = frame("conversation_family")
    is_main = with_subagents["conversation"] == name
    if not is_main.any():
        return None
    calls = frame("conversation_calls")
    calls.insert(0, "number", range(1, len(calls) + 1))
    parts = frame("conversation_parts").merge(calls[["call_id", "number"]], on="call_id")

    subagents = with_subagents[~is_main]
    preceding_call = calls["time"].searchsorted(subagents["time"], side="right").clip(min=1)

    in_conversation = Sql(
        f"service = {literal(service)} AND conversation = {literal(name)} AND time >= {literal(during.since)}"
    )
    items = frame("most_expensive_items", condition=in_conversation, limit=MAX_LISTED_ITEMS)
    first_sending_call = calls["time"].searchsorted(items["time"]) + 1
    return Conversation(
        totals=with_subagents[is_main].iloc[0],
        calls=calls,
        parts=parts,
        subagents=subagents.assign(number=preceding_call),
        items=items.assign(number=first_sending_call),
    )
