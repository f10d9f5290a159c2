"""The SQL page runs a saved or typed query, and offers its result as a table, a chart and a download."""

from datetime import timedelta
from itertools import takewhile

import pandas as pd
import plotly.graph_objects as go
import pyarrow as pa
import streamlit as st

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.export import csv_lines
from lanescope_collector.store import sandbox
from lanescope_collector.store.saved import saved_queries
from lanescope_collector.store.views import PUBLIC, source
from lanescope_collector.wording import UNKNOWN, count
from lanescope_dashboard import charts, data, inputs, links, state, tables, text
from lanescope_dashboard.palette import LANE_COLOURS

MAX_BARS = 200
# The names that the page shows for Arrow's types.
_TYPE_NAMES = {
    "string": "text",
    "int64": "integer",
    "int32": "integer",
    "double": "number",
    "bool": "boolean",
}


def show(traffic: Traffic) -> None:
    st.header("SQL", anchor=False)
    summary_slot = st.container()
    left, right = st.columns([2, 1], gap="medium")
    with left:
        query = _editor(traffic)
    with right:
        _views(traffic)
    try:
        result, truncated = sandbox.run_untrusted(traffic.reader, query)
    except LanescopeError as error:
        # Under the editor, an error is in view of whoever has just run the query.
        with left:
            text.problem(error)
        return
    with summary_slot:
        _summary(result.num_rows, truncated=truncated)
    with left:
        _result(result.rename_columns(_unique_names(result.schema.names)))


def _editor(traffic: Traffic) -> str:
    """Draw the choice of a saved query and the editor, and return the query to run."""
    saved = saved_queries()
    name = inputs.choice(
        "Saved query",
        name="saved",
        options=list(saved),
        default="drops_by_reason" if traffic.holds("allocation") else "cost_by_model",
        clears=("query", "x", "y"),
    )
    query = state.get_packed("query")
    if query is None:
        query = saved[name]
    binding = inputs.bind(
        "query", query, lambda typed: state.update(query=state.packed(typed), x=None, y=None)
    )
    st.text_area("Query", height=180, **binding)
    inputs.button("Run", type="primary")
    return query


def _summary(row_count: int, *, truncated: bool) -> None:
    rows = count(row_count, "row")
    if truncated:
        rows = f"more than {rows}"
    text.lead(f"The query returned {rows}.")
    text.quiet(
        f"A query is one SELECT, limited to {sandbox.MAX_SECONDS} s and {sandbox.MAX_ROWS:,} rows. "
        "The sidebar's filters do not apply here. Simulated rows have true in the column named simulated."
    )
    if truncated:
        text.warn(f"Only the first {row_count:,} rows are shown. The command lanescope sql has no limit.")


def _unique_names(names: list[str]) -> list[str]:
    """Return column names in which each repeat has its position as a suffix."""
    unique = []
    for index, name in enumerate(names):
        is_repeat = name in names[:index]
        unique.append(f"{name}_{index + 1}" if is_repeat else name)
    return unique


def _result(result: pa.Table) -> None:
    rows = result.to_pandas()
    for column in result.schema:
        if pa.types.is_interval(column.type):
            rows[column.name] = list(map(_interval_in_words, result[column.name].to_pylist()))
    float_formats = dict.fromkeys(rows.select_dtypes("float"), st.column_config.NumberColumn(format="plain"))
    st.dataframe(rows, hide_index=True, placeholder=UNKNOWN, column_config=float_formats)
    links.download("Download CSV", "lanescope.csv", lambda: _csv(result))
    _chart(rows)


def _csv(result: pa.Table) -> bytes:
    lines = csv_lines(result.schema.names, (list(row.values()) for row in result.to_pylist()))
    return "".join(lines).encode("utf-8-sig")


def _interval_in_words(interval: pa.MonthDayNano | None) -> str | None:
    if interval is None:
        return None
    rest = timedelta(days=interval.days, microseconds=interval.nanoseconds // 1000)
    return f"{count(interval.months, 'month')}, {rest}" if interval.months else str(rest)


def _views(traffic: Traffic) -> None:
    """Draw the choice of a view, with its description and its columns."""
    view = inputs.choice("Views", name="view", options=PUBLIC, default="calls", style="pills", wrap=True)
    schema = data.cached(
        ("columns", view), lambda: traffic.reader.table(f"SELECT * FROM {view} LIMIT 0").schema
    )
    opening_comment = takewhile(lambda line: line.startswith("--"), source(view).splitlines())
    st.caption(" ".join(line.removeprefix("--").strip() for line in opening_comment))
    rows = []
    for column in schema:
        # This drops a type's parameters, as in timestamp[us].
        arrow_type = str(column.type).partition("[")[0]
        rows.append({"column": column.name, "type": _TYPE_NAMES.get(arrow_type, arrow_type)})
    tables.table(rows, height=420)


def _chart(rows: pd.DataFrame) -> None:
    numeric_columns = [str(name) for name in rows.select_dtypes("number")]
    if rows.empty or not numeric_columns or len(rows.columns) < 2:
        return
    left, right = st.columns(2)
    with left:
        x = inputs.choice("X axis", name="x", options=list(rows.columns))
    with right:
        y = inputs.choice("Y axis", name="y", options=numeric_columns)
    shown = rows.head(MAX_BARS)
    x_values = shown[x]
    if x not in numeric_columns and not pd.api.types.is_datetime64_any_dtype(x_values):
        x_values = x_values.map(charts.escape_label)
    if x_values.duplicated().any():
        # Bars with one label would be stacked, as if their values added up.
        text.quiet("Rows that share a label each have a bar of their own, with the row's number.")
        x_values = pd.Series([f"{label} ({number})" for number, label in enumerate(x_values, start=1)])
    colours: str | list[str] = charts.SERIES_COLOURS[0]
    if "lane" in shown:
        colours = [LANE_COLOURS.get(str(lane), charts.GREY) for lane in shown["lane"]]
    figure = go.Figure(go.Bar(x=x_values, y=shown[y], marker_color=colours))
    figure.update_yaxes(title=charts.escape_label(y))
    title = f"Chart of the first {MAX_BARS} rows" if len(rows) > MAX_BARS else "Chart"
    charts.draw(title, figure, clickable=False)
