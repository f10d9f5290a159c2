"""Runs' balances and tenants' ceilings."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_dashboard import charts, links, state, tables, text, widgets

_AMOUNTS = ("spent", "budget", "left")
_SHOWN = ["account", "blocked", "use", *_AMOUNTS, "refused", "holds", "found"]
_UNITS = {"usd": "dollars", "tokens": "tokens"}


def show(traffic: Traffic) -> None:
    widgets.heading("Budgets", traffic)
    if traffic.spend.empty:
        st.info(
            "No budgets in this range. Pass `run=` or `tenant=` to `context.call` to see balances and refusals here."
        )
        return
    tenants, runs = (figures.accounts(traffic, scope) for scope in ("tenant", "run"))
    text.lead(_sentence(traffic, tenants, runs))
    search = state.search("Search", "q", "Part of a tenant's name or a run's id")
    if search:
        tenants, runs = (figures.accounts(traffic, scope, search) for scope in ("tenant", "run"))
    left, right = st.columns(2, gap="medium")
    with left:
        st.markdown(
            "**Tenants**",
            help="As of each one's latest call, in the period that it was in. Blocked ones come first.",
        )
        tables.table(
            _in_units(tenants, _AMOUNTS)[_SHOWN],
            key="tenants",
            opens=lambda row: links.target("requests", subset=f"account:{row['account']}:tenant"),
            empty="No tenant matches." if search else "No tenant has been charged.",
            height=250,
        )
    with right:
        st.markdown("**Runs**", help="Blocked ones come first. Click one to see its steps.")
        tables.table(
            _in_units(runs, _AMOUNTS)[_SHOWN],
            key="runs",
            opens=lambda row: links.target("budgets", run=row["account"], q=search or None),
            empty="No run matches." if search else "No run has a budget.",
            height=250,
        )
    if run := state.get("run", runs["account"][0] if len(runs) else ""):
        _run(traffic, run)
    widgets.readings(traffic, ["refused", "overshot"])
    _held(traffic)
    st.markdown(
        "**Refusals**",
        help="The likely cost is the counted input plus the mean output of calls that went through.",
    )
    tables.table(
        _in_units(figures.refusals(traffic), ("available", "needed", "likely")),
        key="refusals",
        opens=_request,
        hide=["allocation_id", "unit"],
    )


def _sentence(traffic: Traffic, tenants: pd.DataFrame, runs: pd.DataFrame) -> str:
    said = []
    for noun, rows in (("tenant", tenants), ("run", runs)):
        if len(blocked := rows.loc[rows["blocked"].astype(bool), "account"]):
            number = "At least " * (len(blocked) == len(rows) < rows["found"][0]) + wording.count(
                len(blocked), noun
            )
            names = ", ".join(blocked[:3]) + " and others" * (len(blocked) > 3)
            said.append(f"{number} {'is' if len(blocked) == 1 else 'are'} blocked: {names}.")
    spend = traffic.spend
    charged = spend.loc[(spend["scope"] == "tenant") & (spend["unit"] == "usd"), "used"].sum()
    total = f"Budgets refused {spend['refused'].sum():,} of {wording.count(spend['holds'].sum(), 'hold')} {widgets.when(traffic)}"
    total += f", and tenants were charged {wording.usd(charged)}." if charged else "."
    estimated = spend["estimated"].sum()
    return " ".join([*(said or ["Nobody is blocked."]), total]) + (
        f" {wording.count(estimated, 'charge')} had no usage, and took the whole hold as an estimate."
        * bool(estimated)
    )


def _in_units(rows: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    def written(value: float, unit: str) -> str | None:
        return None if pd.isna(value) else wording.usd(value) if unit == "usd" else f"{value:,.0f} tokens"

    return rows.assign(**{name: list(map(written, rows[name], rows["unit"])) for name in names})  # type: ignore[arg-type]


def _request(row: tables.Row) -> str | None:
    return charts.one_request(row["allocation_id"], row["time"])[0] or None


def _run(traffic: Traffic, run: str) -> None:
    if (steps := figures.run_steps(traffic, run)).empty:
        state.unusable("run", "is not in the store")
        return
    marks = list(map(charts.one_request, steps["allocation_id"], steps["time"]))
    unit = steps["unit"].iloc[0]
    figure = go.Figure(
        go.Bar(
            x=steps["step"],
            y=steps["used"],
            name="used",
            marker_color=charts.SERIES_COLOURS[0],
            customdata=marks,
        )
    )
    figure.add_scatter(
        x=steps["step"], y=steps["left"], name="left after it", line={"color": charts.GREY}, customdata=marks
    )
    symbols = ["x" if outcome == "refused" else "circle-open" for outcome in steps["outcome"]]
    marker = {"symbol": symbols, "size": 9, "color": charts.SERIES_COLOURS[3]}
    figure.add_scatter(
        x=steps["step"],
        y=steps["held"],
        name="held (× refused)",
        mode="markers",
        marker=marker,
        customdata=marks,
    )
    text.text(f"Run {run}: {wording.count(steps['found'][0], 'step')}.")
    left, right = st.columns(2, gap="medium")
    with left:
        charts.draw(
            "What each step used",
            figure.update_xaxes(title="step").update_yaxes(title=_UNITS[unit], rangemode="tozero"),
        )
    with right:
        shown = _in_units(steps, ("held", "used", "left"))
        names = ["step", "outcome", "held", "used", "left", "estimated", "time", "allocation_id", "found"]
        tables.table(shown[names], key="steps", opens=_request, hide=["allocation_id"], height=320)


def _held(traffic: Traffic) -> None:
    groups = list(figures.held_and_used(traffic).groupby(["scope", "unit"]))
    for column, ((scope, unit), rows) in zip(st.columns(len(groups), gap="medium"), groups, strict=True):
        figure = go.Figure()
        words = _UNITS[str(unit)]
        marks = [
            charts.behind([f"settled:{scope}:{unit}"], count, **charts.during(traffic, time))
            for time, count in zip(rows["time"], rows["settled"], strict=True)
        ]
        for name, colour in (("held", charts.GREY), ("used", charts.SERIES_COLOURS[0])):
            figure.add_bar(x=rows["time"], y=rows[name], name=name, marker_color=colour, customdata=marks)
        with column:
            charts.draw(
                f"Held against used: {scope}s, in {words}",
                figure.update_layout(barmode="overlay").update_yaxes(title=words),
            )
