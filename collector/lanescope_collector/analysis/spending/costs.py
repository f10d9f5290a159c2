"""Splits the tokens and dollars by kind, tool, model and so on, and says what those figures leave out."""

from typing import Any

import pandas as pd

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope, Sql, conditions
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.local_time import zone
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal
from lanescope_collector.wording import count, usd

# For each split that groups whole calls, the SQL expression to group them by.
_BY_CALL = {
    "conversation": "coalesce(session, conversation)",
    "model": "coalesce(response_model, model)",
    "service": "service",
    "tenant": "tenant",
    "task": "task",
    "agent": "agent",
    "version": "service_version",
}
# How many rows `most_expensive_items` returns.
MAX_LISTED_ITEMS = 300
PERIODS = ("day", "week", "month")
SPLITS = ("kind", "tool", *_BY_CALL, *PERIODS)
# Every zone's midnight falls on a quarter hour, so such sums can be added up into local days.
_QUARTER_HOUR = Sql(f"start_ns - start_ns % {900 * 10**9}")
# The tools whose argument is a file, in lower case.
_FILE_TOOLS = (
    "read", "edit", "write", "multiedit", "notebookread", "notebookedit", "view", "view_image",
    "read_file", "edit_file", "write_file", "create_file", "str_replace_editor", "str_replace_based_edit_tool",
)  # fmt: skip


def cost(reader: Reader, scope: Scope | None = None, *, by: str = "kind") -> list[dict[str, Any]]:
    """Return the tokens and dollars of each group, the most expensive first. Periods come in order of time.

    Every split adds up to the same bill. In the split by kind, answers are in the row `output`.
    """
    return as_records(split(Traffic(reader, scope), by))


def as_records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows as dicts, with None for each unknown value."""
    known = rows.astype(object).where(rows.notna(), None)
    return [{str(key): value for key, value in row.items()} for row in known.to_dict("records")]


def split(traffic: Traffic, by: str) -> pd.DataFrame:
    """Do the work of `cost` for a caller that already has the traffic."""
    if by not in SPLITS:
        raise LanescopeError(
            "invalid_query", f"cost cannot be split by {by!r}. Use one of {', '.join(SPLITS)}."
        )
    if by in PERIODS:
        return _split_periods(traffic, by)
    if by not in _BY_CALL:
        return split_parts(traffic.parts, by)
    rows = traffic.frame("cost_by_call", key=Sql(_BY_CALL[by]))
    return _ranked(rows.rename(columns={"name": by}), by)


def _split_periods(traffic: Traffic, by: str) -> pd.DataFrame:
    """Split by local day, week or month. A week is named by its Monday."""
    rows = traffic.frame("cost_by_call", key=_QUARTER_HOUR)
    times = pd.to_datetime(rows.pop("name"), utc=True).dt.tz_convert(zone()).dt.tz_localize(None)
    if by == "week":
        times -= pd.to_timedelta(times.dt.day_of_week, unit="D")
    names = times.dt.strftime("%Y-%m" if by == "month" else "%Y-%m-%d").rename(by)
    sums = (
        rows.astype(dict.fromkeys(("input_tokens", "output_tokens"), float)).groupby(names).sum(min_count=1)
    )
    return _ranked(sums.reset_index(), by).sort_values(by, ignore_index=True)


def split_parts(parts: pd.DataFrame, by: str) -> pd.DataFrame:
    """Split rows of `Traffic.parts` by `kind` or by `tool`."""
    is_output = parts["kind"] == "output"
    is_priced = parts["cost_usd"].notna()
    rows = pd.DataFrame(
        {
            by: parts[by],
            "input_tokens": parts["tokens"].where(~is_output, 0),
            "output_tokens": parts["tokens"].where(is_output, 0),
            "input_cost_usd": parts["cost_usd"].mask(is_output & is_priced, 0.0),
            "cost_usd": parts["cost_usd"],
        }
    )
    sums = rows.groupby(by, dropna=False).sum(min_count=1)
    return _ranked(sums.reset_index(), by)


def _ranked(rows: pd.DataFrame, by: str) -> pd.DataFrame:
    """Add each row's share of the cost, and put the most expensive first."""
    rows = rows.astype({"input_tokens": "Int64", "output_tokens": "Int64"})
    total_usd = rows["cost_usd"].sum()
    rows["share"] = rows["cost_usd"] / total_usd if total_usd else float("nan")
    return rows.sort_values(
        ["cost_usd", "input_tokens", by], ascending=[False, False, True], ignore_index=True
    )


def most_expensive_items(traffic: Traffic) -> pd.DataFrame:
    """Return the most expensive of the items that were sent only within the scope."""
    return traffic.frame("most_expensive_items", condition=_items_in(traffic.scope), limit=MAX_LISTED_ITEMS)


def most_expensive_files(traffic: Traffic) -> pd.DataFrame:
    """Return the same by file, each with the id of one tool call that used it, and its share of the bill."""
    rows = traffic.frame(
        "cost_by_file", condition=_items_in(traffic.scope), tools=_FILE_TOOLS, limit=MAX_LISTED_ITEMS
    )
    total_usd = traffic.calls["cost_usd"].sum()
    return rows.assign(share=rows["cost_usd"] / total_usd if total_usd else float("nan"))


def _items_in(scope: Scope) -> Sql:
    terms = ["conversation IS NOT NULL"]
    if scope.models or scope.releases:
        # Items are not stored by model or release, so none can match those filters.
        terms.append("FALSE")
    if scope.tenants or scope.tasks:
        terms.append(f"conversation IN (SELECT conversation FROM calls WHERE {conditions(scope)['calls']})")
    if scope.services:
        terms.append(f"service IN ({literal(scope.services)})")
    if scope.since:
        terms.append(f"time >= {literal(scope.since)}")
    if scope.until:
        terms.append(f"last_time < {literal(scope.until)}")
    return Sql(" AND ".join(terms))


def caveats(traffic: Traffic) -> list[str]:
    """Return notes for the user on what the cost figures leave out or only estimate."""
    calls = traffic.calls
    notes = []
    weighted_calls = round(calls["weighted_calls"].sum())
    if weighted_calls > calls["calls"].sum():
        notes.append(
            f"These calls are a sample. They stand for about {count(weighted_calls, 'call')}, "
            f"which cost about {usd(calls['weighted_cost_usd'].sum())}."
        )
    unpriced = calls["counted_calls"] - calls["input_priced_calls"]
    unpriced_by_model = unpriced.groupby(calls["model"].fillna("no model")).sum()
    if without_price := unpriced_by_model.sum():
        top_models = unpriced_by_model[unpriced_by_model > 0].nlargest(3).index
        names = ", ".join(map(str, top_models))
        notes.append(
            f"{_calls_have(without_price)} no price ({names}), so the cost is incomplete. "
            "Add prices in the store's models.toml."
        )
    if without_usage := calls["unknown_calls"].sum():
        notes.append(f"{_calls_have(without_usage)} no usage, so the cost is incomplete.")
    if estimated := calls["estimated_usages"].sum():
        notes.append(
            f"{_calls_have(estimated)} an estimated cost, from what was sent and streamed, since the provider "
            "did not report the usage."
        )
    if guessed := calls["guessed_calls"].sum():
        notes.append(
            f"{_calls_have(guessed)} a guessed price: the model maker's list price, although another provider served it."
        )
    if estimated := calls["estimated_outputs"].sum():
        notes.append(f"{_calls_have(estimated)} an estimated output, since the log holds only a placeholder.")
    if lag := traffic.reader.lag:
        notes.append(f"{lag} Run `lanescope store rebuild` with write access to the store.")
    return notes


def _calls_have(calls: int) -> str:
    verb = "has" if calls == 1 else "have"
    return f"{count(calls, 'call')} {verb}"
