"""The Token error page compares the predicted input tokens with the provider's count."""

from typing import Any

import plotly.graph_objects as go
import streamlit as st

from lanescope_collector.analysis.findings.checks import counting
from lanescope_collector.analysis.tokens import report
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count
from lanescope_dashboard import charts, inputs, text, widgets

FINDINGS = tuple(kind.name for kind in counting.KINDS)
MAX_POINTS = 1500
# A route is one combination of provider, model, counter and adapter. This maps subsets of requests to its fields.
_ROUTE_SUBSETS = {"provider": "provider", "counter": "counter_release", "adapter": "adapter_release"}


def show(traffic: Traffic) -> None:
    if not widgets.has_allocations(traffic):
        widgets.explain_no_allocations(
            traffic, missing="each call's predicted input beside the provider's count"
        )
        return
    fits = report.fits(traffic)
    text.lead(_sentence(traffic, fits))
    if fits:
        with widgets.worst_findings(traffic, FINDINGS):
            _details(traffic, fits)


def _details(traffic: Traffic, fits: list[report.RouteFit]) -> None:
    fit = _choose_route(traffic, fits)
    if not fit.lines:
        return
    if fit.suspected_truncations:
        st.warning(
            f"The server seems to have truncated the input of {count(fit.suspected_truncations, 'call')}, "
            "so the fitted line leaves them out."
        )
    left, right = st.columns(2, gap="medium")
    with left:
        hint = "Calls above the band used up the safety reserve."
        charts.draw("Predicted tokens and the provider's count", _scatter(fit), height=380, help=hint)
    with right:
        charts.draw("Distribution of the error" + widgets.sample_note(traffic), _histogram(fit), height=380)
    left, right = st.columns(2, gap="medium")
    with left:
        charts.over_time(traffic, "Mean error over time", ["token_error"], by="model")
    with right:
        hint = "Each dot is the median error. Its bar runs from the 5th to the 95th percentile."
        charts.draw("Drift by release", _by_release(fit), height=260, help=hint, clickable=False)


def _sentence(traffic: Traffic, fits: list[report.RouteFit]) -> str:
    if not fits:
        return "No call in this range has a token count from the provider."
    faulty = [fit for fit in fits if fit.faults()]
    if faulty:
        worst, *others = faulty
        sentence = f"Tokens for {worst.route['model']} were miscounted. {worst.in_words()}"
        return f"{sentence} So were those of {count(len(others), 'other route')}." if others else sentence
    calls = count(sum(len(fit.calls) for fit in fits), "call")
    dates = widgets.date_range(traffic)
    if len(fits) == 1:
        return f"{calls} to {fits[0].route['model']} {dates}. {fits[0].in_words()}"
    worst = max(fits, key=lambda fit: (len(fit.miscounted), len(fit.calls)))
    return f"{calls} {dates}. For {worst.route['model']}: {worst.in_words()}"


def _choose_route(traffic: Traffic, fits: list[report.RouteFit]) -> report.RouteFit:
    """Draw a summary of the routes and a choice among them, and return the chosen route's fit."""
    routes = {}
    for fit in fits:
        names = [value for value in fit.route.values() if isinstance(value, str)]
        routes[" · ".join(names)] = fit
    if len(routes) > 1:
        title = f"All {len(routes)} combinations of provider, model, counter and adapter"
        with st.expander(title + widgets.sample_note(traffic)):
            for name, fit in routes.items():
                text.text(f"{name} ({count(len(fit.calls), 'call')}): {fit.in_words()}")
    chosen = inputs.choice("Provider, model, counter and adapter", name="route", options=list(routes))
    return routes[chosen]


def _histogram(fit: report.RouteFit) -> go.Figure:
    route_subsets = [f"{subset}:{fit.route[field] or ''}" for subset, field in _ROUTE_SUBSETS.items()]
    route_subsets.append("estimate" if fit.route["estimated"] else "exact")
    route_subsets.append("uncut")
    model = fit.route["model"] or ""
    bins = report.histogram(fit.calls["token_error"])
    clicks = []
    for row in bins.itertuples():
        subsets = [f"error_from:{row.low}", f"error_below:{row.high}", *route_subsets]
        clicks.append(charts.click_to_list(subsets, row.calls, on=model))
    return charts.histogram(bins, clicks, x_title="provider − predicted (tokens)")


def _by_release(fit: report.RouteFit) -> go.Figure:
    rows = report.error_by_release(fit)
    figure = go.Figure()
    figure.add_scatter(
        x=rows["median"],
        y=rows["policy_release"].map(charts.escape_label),
        mode="markers",
        error_x={"array": rows["high"] - rows["median"], "arrayminus": rows["median"] - rows["low"]},
        marker={"size": 10, "color": charts.SERIES_COLOURS[0]},
        name="",
    )
    figure.update_xaxes(title="tokens", rangemode="tozero")
    figure.update_yaxes(type="category", autorange="reversed")
    return figure


def _scatter(fit: report.RouteFit) -> go.Figure:
    """Return a chart of a sample of the calls, with the band of the safety reserve and the fitted lines."""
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
    stride = 1 + len(fit.calls) // MAX_POINTS
    sample = fit.calls.iloc[::stride]
    name = "calls"
    if len(sample) < len(fit.calls):
        name += f" ({len(sample):,} of {len(fit.calls):,})"
    figure.add_scatter(
        x=sample["predicted_tokens"],
        y=sample["input_tokens"],
        mode="markers",
        name=name,
        marker={"size": 5, "color": charts.SERIES_COLOURS[0], "opacity": 0.45},
        customdata=charts.clicks_to_requests(sample["allocation_id"], sample["start_ns"] // charts.NS_PER_MS),
    )
    for index, line in enumerate(fit.lines):
        figure.add_scatter(
            x=ends,
            y=[line.slope * end + line.offset for end in ends],
            mode="lines",
            hoverinfo="skip",
            name=f"{line.slope:.2f}× {line.offset:+,.0f}",
            line={"color": charts.SERIES_COLOURS[2 + index], "width": 1.5, "dash": charts.DASHES[index]},
        )
    figure.update_xaxes(title="predicted (tokens)")
    figure.update_yaxes(title="provider (tokens)")
    return figure
