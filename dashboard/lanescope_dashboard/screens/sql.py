"""The saved queries, an editor, a chart and a download."""

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.export import csv_lines
from lanescope_collector.store import sandbox
from lanescope_collector.store.saved import saved_queries
from lanescope_collector.store.views import PUBLIC
from lanescope_collector.wording import UNKNOWN
from lanescope_dashboard import charts
from lanescope_dashboard.palette import LANE_COLOURS

MAX_BARS = 200


def show(traffic: Traffic) -> None:
    st.header("SQL", anchor=False)
    st.caption(
        f"One SELECT on {', '.join(f'`{name}`' for name in PUBLIC)}, within {sandbox.MAX_SECONDS} s and "
        f"{sandbox.MAX_ROWS:,} rows. The filters do not apply here, and simulated rows have `simulated` set."
    )
    saved = saved_queries()
    name = st.selectbox(
        "Saved query",
        list(saved),
        list(saved).index("drops_by_reason"),
        key="saved",
        bind="query-params",
        on_change=_forget,
    )
    with st.form("editor", border=False):
        query = st.text_area("Query", st.query_params.get("query", saved[name]), height=190)
        if st.form_submit_button("Run", type="primary"):
            st.query_params["query"] = query
    result, more = sandbox.run_untrusted(traffic.reader, query)
    if more:
        st.warning(f"Only the first {result.num_rows:,} rows are shown. `lanescope sql` has no limit.")
    names = result.schema.names
    result = result.rename_columns([n if n not in names[:i] else f"{n}_{i + 1}" for i, n in enumerate(names)])
    rows = result.to_pandas()
    left, right = st.columns(2, gap="medium")
    with left:
        st.dataframe(rows, hide_index=True, placeholder=UNKNOWN)
        lines = csv_lines(result.schema.names, (list(row.values()) for row in result.to_pylist()))
        st.download_button("Download CSV", "".join(lines).encode("utf-8-sig"), "lanescope.csv", "text/csv")
    with right:
        _chart(rows)


def _forget() -> None:
    st.query_params.pop("query", None)


def _chart(rows: pd.DataFrame) -> None:
    numbers = list(rows.select_dtypes("number"))
    if rows.empty or not numbers or len(rows.columns) < 2:
        return
    first, second = st.columns(2)
    x, y = first.selectbox("Across", list(rows.columns)), second.selectbox("Up", numbers)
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
    )
