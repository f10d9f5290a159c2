"""Predicted tokens against the provider's count."""

from typing import Any

import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis.tokens import report
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, widgets

MAX_POINTS = 1500


def show(traffic: Traffic) -> None:
    widgets.heading("Token error", traffic)
    if widgets.needs_allocator(traffic, "each call's predicted input beside the provider's count"):
        return
    fits = report.fits(traffic)
    st.markdown("**Provider count = slope × prediction + offset**" + widgets.sample_note(traffic))
    hidden = [
        "provider",
        "estimated",
        "adapter_release",
        "counter_release",
        "mean_error",
        "suspected_truncations",
    ]
    widgets.table(
        [fit.row() for fit in fits],
        hide=hidden,
        empty="No call in this range has a provider's count.",
        drop_empty=True,
    )
    routes = {
        " · ".join(str(value) for value in fit.route.values() if isinstance(value, str)): fit
        for fit in fits
        if fit.lines
    }
    if not routes:
        return
    fit = routes[
        st.selectbox("Provider, model, counter and adapter", list(routes), key="route", bind="query-params")
    ]
    if fit.route["estimated"]:
        st.info(
            "These predictions are conservative estimates. They are meant to be high, so no drift is inferred."
        )
    if fit.suspected_truncations:
        st.warning(
            f"{fit.suspected_truncations:,} calls look cut short by the server, and are left out of the fit."
        )
    left, right = st.columns(2, gap="medium")
    with left:
        charts.draw(
            "Predicted against provider",
            _scatter(fit),
            height=380,
            help="Calls above the band used up the safety reserve.",
        )
    with right:
        bins = report.histogram(fit.calls["token_error"])
        subsets = [f"error_between:{row.low}:{row.high}" for row in bins.itertuples()]
        charts.draw(
            "Distribution", charts.histogram(bins, subsets, "provider − predicted (tokens)"), height=380
        )
    left, right = st.columns(2, gap="medium")
    with left:
        charts.over_time(
            traffic, "Mean error over time", [("token_error", "error_over:{}:-1e15")], by="model"
        )
    with right:
        rows = report.error_by_release(fit)
        spread = {"array": rows["high"] - rows["median"], "arrayminus": rows["median"] - rows["low"]}
        dots = go.Scatter(
            x=rows["median"], y=rows["policy_release"].map(charts.label), mode="markers", error_x=spread,
            marker={"size": 10, "color": charts.SERIES_COLOURS[0]}, name="",
        )  # fmt: skip
        chart = (
            go.Figure(dots)
            .update_xaxes(title="tokens", rangemode="tozero")
            .update_yaxes(type="category", autorange="reversed")
        )
        charts.draw(
            "Drift by release", chart, height=260, help="The median, with the 5th to the 95th percentile."
        )


def _scatter(fit: report.Fit) -> go.Figure:
    calls = fit.calls.iloc[:: 1 + len(fit.calls) // MAX_POINTS]
    ends = [fit.calls["predicted_tokens"].min(), fit.calls["predicted_tokens"].max()]
    safety = fit.calls["safety_reserve"].iloc[-1]
    band: dict[str, Any] = {"mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
    figure = go.Figure(go.Scatter(x=ends, y=ends, showlegend=False, **band))
    figure.add_scatter(
        x=ends,
        y=[end + safety for end in ends],
        fill="tonexty",
        fillcolor="rgba(138,148,166,0.45)",
        name="safety band",
        **band,
    )
    figure.add_scatter(
        x=calls["predicted_tokens"], y=calls["input_tokens"], mode="markers", name="calls",
        marker={"size": 5, "color": charts.SERIES_COLOURS[0], "opacity": 0.45},
        customdata=[["request", name, start // 10**6, None]
                    for name, start in zip(calls["allocation_id"], calls["start_ns"], strict=True)],
    )  # fmt: skip
    for index, line in enumerate(fit.lines):
        figure.add_scatter(
            x=ends, y=[line.slope * end + line.offset for end in ends], mode="lines", hoverinfo="skip",
            name=f"{line.slope:.2f}× {line.offset:+,.0f}",
            line={"color": charts.SERIES_COLOURS[2 + index], "width": 1.5, "dash": charts.DASHES[2 * index]},
        )  # fmt: skip
    return figure.update_xaxes(title="predicted (tokens)").update_yaxes(title="provider (tokens)")
