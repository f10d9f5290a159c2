"""Where the tokens and dollars went, and how far those figures can be trusted."""

from typing import Any

import pandas as pd

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

_BY_CALL = {
    "conversation": "conversation",
    "model": "coalesce(response_model, model)",
    "service": "service",
    "tenant": "tenant",
    "task": "task",
    "day": "CAST(CAST(time AS DATE) AS VARCHAR)",
    "agent": "agent",
    "version": "service_version",
}
DEAREST_ITEMS = 300
SPLITS = ("kind", "tool", *_BY_CALL)


def cost(reader: Reader, scope: Scope | None = None, *, by: str = "kind") -> list[dict[str, Any]]:
    """Tokens and dollars, largest first. Every split adds up to the same bill: by kind, answers are the row `output`."""
    return as_records(split(Traffic(reader, scope), by))


def as_records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """With None for what is not known."""
    known = rows.astype(object).where(rows.notna(), None)
    return [{str(key): value for key, value in row.items()} for row in known.to_dict("records")]


def split(traffic: Traffic, by: str) -> pd.DataFrame:
    if by not in SPLITS:
        raise LanescopeError(
            "invalid_query", f"cost cannot be split by {by!r}. Use one of {', '.join(SPLITS)}."
        )
    if by not in _BY_CALL:
        return split_parts(traffic.parts, by)
    return _ranked(traffic.frame("cost_by_call", key=Sql(_BY_CALL[by])).rename(columns={"name": by}), by)


def split_parts(parts: pd.DataFrame, by: str) -> pd.DataFrame:
    """`by` is `kind` or `tool`."""
    output = parts["kind"] == "output"
    rows = pd.DataFrame(
        {
            by: parts[by],
            "input_tokens": parts["tokens"].where(~output, 0),
            "output_tokens": parts["tokens"].where(output, 0),
            "input_cost_usd": parts["cost_usd"].where(~output | parts["cost_usd"].isna(), 0.0),
            "cost_usd": parts["cost_usd"],
        }
    )
    return _ranked(rows.groupby(by, dropna=False).sum(min_count=1).reset_index(), by)


def _ranked(rows: pd.DataFrame, by: str) -> pd.DataFrame:
    rows = rows.astype({"input_tokens": "Int64", "output_tokens": "Int64"})
    rows["share"] = rows["cost_usd"] / (rows["cost_usd"].sum() or float("nan"))
    return rows.sort_values(
        ["cost_usd", "input_tokens", by], ascending=[False, False, True], ignore_index=True
    )


def most_expensive_items(traffic: Traffic) -> pd.DataFrame:
    """Those sent only within the scope. Items are not kept by model or release, so under those filters there are none."""
    scope = traffic.scope
    terms = ["conversation IS NOT NULL", "FALSE" if scope.models or scope.releases else "TRUE"]
    terms += [f"service IN ({literal(scope.services)})"] if scope.services else []
    terms += [f"time >= {literal(scope.since)}"] if scope.since else []
    terms += [f"last_time < {literal(scope.until)}"] if scope.until else []
    query = render("most_expensive_items", condition=Sql(" AND ".join(terms)), limit=DEAREST_ITEMS)
    frame: pd.DataFrame = traffic.reader.table(query).to_pandas()
    return frame


def caveats(traffic: Traffic) -> list[str]:
    """What the dollars leave out, or only guess."""
    calls = traffic.calls
    notes = []
    unpriced = (
        (calls["counted_calls"] - calls["input_priced_calls"])
        .groupby(calls["model"].fillna("no model"))
        .sum()
    )
    if count := unpriced.sum():
        names = ", ".join(map(str, unpriced[unpriced > 0].nlargest(3).index))
        notes.append(
            f"{_calls(count)} no price, and no part in the dollars ({names}). Add prices in the store's models.toml."
        )
    if count := calls["calls"].sum() - calls["counted_calls"].sum():
        notes.append(f"{_calls(count)} no usage, and no part in the dollars.")
    if count := calls["guessed_calls"].sum():
        notes.append(f"{_calls(count)} a guessed price: that of the model's maker, though another served it.")
    if count := calls["estimated_outputs"].sum():
        notes.append(f"{_calls(count)} an estimated output, since the log holds only a placeholder.")
    if lag := traffic.reader.lag:
        notes.append(f"{lag} Run `lanescope store rebuild` where the store can be written.")
    return notes


def _calls(count: int) -> str:
    return "1 call has" if count == 1 else f"{count:,} calls have"
