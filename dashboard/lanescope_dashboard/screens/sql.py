"""The saved queries, an editor, a chart and a download."""

from itertools import takewhile

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.export import csv_lines
from lanescope_collector.store import sandbox
from lanescope_collector.store.saved import saved_queries
from lanescope_collector.store.views import PUBLIC, source
from lanescope_collector.wording import UNKNOWN, count
from lanescope_dashboard import charts, data, state, tables, text
from lanescope_dashboard.palette import LANE_COLOURS

MAX_BARS = 200


def show(traffic: Traffic) -> None:
    st.header("SQL", anchor=False)
    opening = st.container()
    saved = saved_queries()
    left, right = st.columns([2, 1], gap="medium")
    with left:
        name = state.choice(
            "Saved query",
            "saved",
            list(saved),
            "drops_by_reason" if traffic.holds("allocation") else "cost_by_model",
            clears=("query", "x", "y"),
        )
        query = state.long_text("query")
        query = saved[name] if query is None else query
        st.text_area(
            "Query",
            height=180,
            **state.bound("query", query, lambda new: state.put(query=state.packed(new), x=None, y=None)),
        )
        state.button("Run", type="primary")
    with right:
        _views(traffic)
    with opening:
        try:
            result, more = sandbox.run_untrusted(traffic.reader, query)
        except LanescopeError as error:
            text.problem(error)
            return
        text.lead(f"The query gives {'over ' * more}{count(result.num_rows, 'row')}.")
        text.quiet(
            f"One SELECT, within {sandbox.MAX_SECONDS} s and {sandbox.MAX_ROWS:,} rows. The filters do not apply here, "
            "and simulated rows have simulated set."
        )
        if more:
            text.warn(f"Only the first {result.num_rows:,} rows are shown. lanescope sql has no limit.")
    names = result.schema.names
    result = result.rename_columns([n if n not in names[:i] else f"{n}_{i + 1}" for i, n in enumerate(names)])
    rows = result.to_pandas()
    with left:
        st.dataframe(
            rows,
            hide_index=True,
            placeholder=UNKNOWN,
            column_config=dict.fromkeys(
                rows.select_dtypes("float"), st.column_config.NumberColumn(format="plain")
            ),
        )
        lines = csv_lines(result.schema.names, (list(row.values()) for row in result.to_pylist()))
        st.download_button(
            "Download CSV", "".join(lines).encode("utf-8-sig"), "lanescope.csv", "text/csv", on_click="ignore"
        )
        _chart(rows)


def _views(traffic: Traffic) -> None:
    view = state.choice("Views", "view", PUBLIC, "calls", style="pills", wrap=True)
    columns = data.kept(
        ("columns", view), lambda: traffic.reader.table(f"SELECT * FROM {view} LIMIT 0").schema
    )
    about = takewhile(lambda line: line.startswith("--"), source(view).splitlines())
    st.caption(" ".join(line.removeprefix("--").strip() for line in about))
    kinds = {"string": "text", "int64": "integer", "int32": "integer", "double": "number", "bool": "boolean"}
    tables.table(
        [
            {"column": each.name, "type": kinds.get(str(each.type), str(each.type).partition("[")[0])}
            for each in columns
        ],
        height=420,
    )


def _chart(rows: pd.DataFrame) -> None:
    numbers = list(rows.select_dtypes("number"))
    if rows.empty or not numbers or len(rows.columns) < 2:
        return
    first, second = st.columns(2)
    with first:
        x = state.choice("Across", "x", list(rows.columns))
    with second:
        y = state.choice("Up", "y", list(map(str, numbers)))
    shown = rows.head(MAX_BARS)
    textual = not (x in numbers or pd.api.types.is_datetime64_any_dtype(shown[x]))
    colours = (
        [LANE_COLOURS.get(str(lane), charts.GREY) for lane in shown["lane"]]
        if "lane" in shown
        else charts.SERIES_COLOURS[0]
    )
    figure = go.Figure(
        go.Bar(x=shown[x].map(charts.label) if textual else shown[x], y=shown[y], marker_color=colours)
    )
    charts.draw(
        "Chart" + f" of the first {MAX_BARS} rows" * (len(rows) > MAX_BARS),
        figure.update_yaxes(title=charts.label(y)),
        clickable=False,
    )
