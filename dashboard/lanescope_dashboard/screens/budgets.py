"""The Budgets page shows what each run and tenant has spent, and which calls were refused."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.spending import budgets
from lanescope_collector.analysis.traffic import Traffic
from lanescope_dashboard import charts, inputs, links, state, tables, text, widgets
from lanescope_dashboard.clocks import clock

_AMOUNTS = ("spent", "budget", "left")
_ACCOUNT_COLUMNS = ["account", "state", "use", *_AMOUNTS, "refused", "holds", "found"]
_STEP_COLUMNS = ["step", "outcome", "held", "used", "left", "estimated", "time", "allocation_id", "found"]
_MAX_NAMED_ACCOUNTS = 3
_MAX_TIME_DIGITS = 19
_UNITS = {"usd": "dollars", "tokens": "tokens"}


def show(traffic: Traffic) -> None:
    if traffic.spend.empty:
        st.info(
            "No budgets in this range. Pass `run=` or `tenant=` to `budgeter.scope`, "
            "or give the proxy a `--ledger`, to see balances and refusals here."
        )
        return
    tenants = budgets.accounts(traffic, "tenant")
    runs = budgets.accounts(traffic, "run")
    text.lead(_sentence(traffic, tenants, runs))
    search = inputs.search_box("Part of a tenant's name or a run's id")
    if search:
        tenants = budgets.accounts(traffic, "tenant", search)
        runs = budgets.accounts(traffic, "run", search)
    st.markdown(
        "**Tenants**",
        help="Each balance is as of the tenant's latest call, for that call's budget period. Blocked tenants come first.",
    )
    tables.table(
        _in_units(tenants, _AMOUNTS)[_ACCOUNT_COLUMNS],
        key="tenants",
        opens=lambda row: links.target("requests", subset=f"account:{row['account']}:tenant"),
        empty="No tenant matches." if search else "No tenant has been charged.",
        height=250,
    )
    st.markdown(
        "**Runs**",
        help="Blocked runs come first. A stopped run was refused by its tenant's budget. Click a run to see its steps.",
    )
    tables.table(
        _in_units(runs, _AMOUNTS).astype({"run": str})[[*_ACCOUNT_COLUMNS, "run"]],
        hide=["run"],
        key="runs",
        opens=lambda row: links.target("budgets", run=row["account"], started=row["run"], q=search or None),
        empty="No run matches." if search else "No run has a budget.",
        height=250,
    )
    if run := state.get("run"):
        started = state.get("started")
        is_time = started.isdecimal() and len(started) <= _MAX_TIME_DIGITS
        _run_steps(traffic, run, int(started) if is_time else None)
    elif len(runs):
        _run_steps(traffic, runs["account"][0], int(runs["run"][0]))
    widgets.metrics(traffic, ["refused", "overshot"])
    _held_and_used(traffic)
    st.markdown(
        "**Refusals**",
        help="The likely cost is the counted input plus the mean output of the calls that were allowed.",
    )
    tables.table(
        _in_units(budgets.refusals(traffic), ("available", "needed", "likely")),
        key="refusals",
        opens=_open_request,
        hide=["allocation_id", "unit"],
    )


def _sentence(traffic: Traffic, tenants: pd.DataFrame, runs: pd.DataFrame) -> str:
    sentences = []
    for noun, accounts in (("tenant", tenants), ("run", runs)):
        if sentence := _blocked_sentence(noun, accounts):
            sentences.append(sentence)
    if not sentences:
        sentences.append("No tenant or run is blocked.")

    spend = traffic.spend
    holds = wording.count(spend["holds"].sum(), "hold")
    totals = f"Budgets refused {spend['refused'].sum():,} of {holds} {widgets.date_range(traffic)}"
    tenant_dollars = (spend["scope"] == "tenant") & (spend["unit"] == "usd")
    if charged := spend.loc[tenant_dollars, "used"].sum():
        totals += f", and tenants were charged {wording.usd(charged)}"
    sentences.append(totals + ".")
    if estimated := spend["estimated"].sum():
        charges = wording.count(estimated, "charge")
        sentences.append(
            f"{charges} lacked reported usage, and went by an estimate of what was sent and streamed."
        )
    return " ".join(sentences)


def _blocked_sentence(noun: str, accounts: pd.DataFrame) -> str | None:
    blocked = accounts.loc[accounts["blocked"].astype(bool), "account"]
    if blocked.empty:
        return None
    subject = wording.count(len(blocked), noun)
    # If every listed account is blocked, more may be blocked beyond the query's limit.
    if len(blocked) == len(accounts) and len(accounts) < accounts["found"][0]:
        subject = f"At least {subject}"
    verb = "is" if len(blocked) == 1 else "are"
    names = ", ".join(blocked[:_MAX_NAMED_ACCOUNTS])
    if len(blocked) > _MAX_NAMED_ACCOUNTS:
        names += " and others"
    return f"{subject} {verb} blocked: {names}."


def _in_units(rows: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the rows with the named columns written in each row's own unit, dollars or tokens."""
    formatted = rows.copy()
    for name in names:
        amounts = zip(rows[name], rows["unit"], strict=True)
        formatted[name] = [_format_amount(value, unit) for value, unit in amounts]
    return formatted


def _format_amount(value: float, unit: str) -> str | None:
    if pd.isna(value):
        return None
    if unit == "usd":
        return wording.usd(value)
    return wording.count(value, "token")


def _open_request(row: tables.Row) -> str | None:
    return links.request_target(row["allocation_id"], row["time"])


def _run_steps(traffic: Traffic, run: str, started_ns: int | None) -> None:
    steps = budgets.run_steps(traffic, run, started_ns)
    if steps.empty:
        state.warn_unusable("run", "is not in the store")
        return
    text.text(f"Run {run}: {wording.count(steps['found'][0], 'step')}.")
    charts.draw("Budget used by each step", _steps_chart(steps))
    shown = _in_units(steps, ("held", "used", "left"))
    tables.table(shown[_STEP_COLUMNS], key="steps", opens=_open_request, hide=["allocation_id"], height=320)


def _steps_chart(steps: pd.DataFrame) -> go.Figure:
    clicks = charts.clicks_to_requests(steps["allocation_id"], steps["time"])
    figure = go.Figure()
    figure.add_bar(
        x=steps["step"],
        y=steps["used"],
        name="used",
        marker_color=charts.SERIES_COLOURS[0],
        customdata=clicks,
    )
    figure.add_scatter(
        x=steps["step"], y=steps["left"], name="remaining", line={"color": charts.GREY}, customdata=clicks
    )
    symbols = ["x" if outcome in ("refused", "stopped") else "circle-open" for outcome in steps["outcome"]]
    figure.add_scatter(
        x=steps["step"],
        y=steps["held"],
        name="held (× if refused)",
        mode="markers",
        marker={"symbol": symbols, "size": 9, "color": charts.SERIES_COLOURS[3]},
        customdata=clicks,
    )
    figure.update_xaxes(title="step")
    figure.update_yaxes(title=_UNITS[steps["unit"].iloc[0]], rangemode="tozero")
    return figure


def _held_and_used(traffic: Traffic) -> None:
    groups = list(budgets.held_and_used(traffic).groupby(["scope", "unit"]))
    if not groups:
        return
    columns = st.columns(len(groups), gap="medium")
    for column, ((scope, unit), rows) in zip(columns, groups, strict=True):
        unit_name = _UNITS[str(unit)]
        clicks = charts.clicks_to_buckets(
            traffic, subsets=[f"settled:{scope}:{unit}"], starts=rows["time"], counts=rows["settled"]
        )
        figure = go.Figure()
        for name, colour in (("held", charts.GREY), ("used", charts.SERIES_COLOURS[0])):
            figure.add_bar(
                x=clock(rows["time"]), y=rows[name], name=name, marker_color=colour, customdata=clicks
            )
        figure.update_layout(barmode="overlay")
        figure.update_yaxes(title=unit_name)
        with column:
            charts.draw(f"Budget held and used by {scope}s, in {unit_name}", figure)
