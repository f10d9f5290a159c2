"""Predicted tokens against the provider's count."""

from typing import Any

import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis.tokens import report
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count
from lanescope_dashboard import charts, state, text, widgets

MAX_POINTS = 1500
_SUBSETS = {"provider": "provider", "counter": "counter_release", "adapter": "adapter_release"}


def show(traffic: Traffic) -> None:
    widgets.heading("Token error", traffic)
    if widgets.needs_allocator(traffic, "each call's predicted input beside the provider's count"):
        return
    fits = report.fits(traffic)
    text.lead(_sentence(traffic, fits))
    routes = {
        " · ".join(value for value in fit.route.values() if isinstance(value, str)): fit for fit in fits
    }
    if not routes:
        return
    if len(routes) > 1:
        with st.expander(
            f"All {len(routes)} combinations of provider, model, counter and adapter{widgets.sample_note(traffic)}"
        ):
            for name, each in routes.items():
                text.text(f"{name} ({count(len(each.calls), 'call')}): {each.in_words()}")
    fit = routes[state.choice("Show", "route", list(routes))]
    if not fit.lines:
        return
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
        route = [f"{key}:{fit.route[column] or ''}" for key, column in _SUBSETS.items()]
        route += ["estimate" if fit.route["estimated"] else "exact", "uncut"]
        marks = [
            charts.behind(
                [f"error_from:{row.low}", f"error_below:{row.high}", *route],
                row.calls,
                on=fit.route["model"] or "",
            )
            for row in bins.itertuples()
        ]
        title = "Distribution" + widgets.sample_note(traffic)
        charts.draw(title, charts.histogram(bins, marks, "provider − predicted (tokens)"), height=380)
    left, right = st.columns(2, gap="medium")
    with left:
        charts.over_time(traffic, "Mean error over time", ["token_error"], by="model")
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
            "Drift by release",
            chart,
            height=260,
            help="The median, with the 5th to the 95th percentile.",
            clickable=False,
        )


def _sentence(traffic: Traffic, fits: list[report.Fit]) -> str:
    calls = count(sum(len(fit.calls) for fit in fits), "call")
    if faulty := [fit for fit in fits if fit.faults()]:
        return " ".join(f"{fit.route['model']} was miscounted. {fit.in_words()}" for fit in faulty[:3])
    if len(fits) == 1:
        return f"{calls} to {fits[0].route['model']} {widgets.when(traffic)}. {fits[0].in_words()}"
    return (
        f"No counter drifted in {calls} {widgets.when(traffic)}."
        if fits
        else "No call in this range has a provider's count."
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
        x=calls["predicted_tokens"], y=calls["input_tokens"], mode="markers",
        name="calls" + f" ({len(calls):,} of {len(fit.calls):,})" * (len(calls) < len(fit.calls)),
        marker={"size": 5, "color": charts.SERIES_COLOURS[0], "opacity": 0.45},
        customdata=list(map(charts.one_request, calls["allocation_id"], calls["start_ns"] // 10**6)),
    )  # fmt: skip
    for index, line in enumerate(fit.lines):
        figure.add_scatter(
            x=ends, y=[line.slope * end + line.offset for end in ends], mode="lines", hoverinfo="skip",
            name=f"{line.slope:.2f}× {line.offset:+,.0f}",
            line={"color": charts.SERIES_COLOURS[2 + index], "width": 1.5, "dash": charts.DASHES[index]},
        )  # fmt: skip
    return figure.update_xaxes(title="predicted (tokens)").update_yaxes(title="provider (tokens)")
