"""The balances of tenants and runs, and the calls that their budgets refused."""

from datetime import UTC, datetime

import pandas as pd

from lanescope.telemetry.tenants import NEAR_LIMIT_SHARE
from lanescope_collector.analysis.traffic import Traffic


def held_and_used(traffic: Traffic) -> pd.DataFrame:
    """Return how much budget was held and how much was used, over time."""
    return traffic.spend.groupby(["unit", "scope", "time"])[["held", "used", "settled"]].sum().reset_index()


def accounts(traffic: Traffic, scope: str, search: str = "") -> pd.DataFrame:
    """Return the accounts of one `scope`, `run` or `tenant`, as they stood at the end of the range.

    The blocked ones come first, and then those near their limits. The number of rows is limited. In every row,
    `found` is the number of all accounts that match.
    """
    now = datetime.now(UTC)
    rows = traffic.frame(
        "accounts",
        scope=scope,
        search=search.strip().lower(),
        now=traffic.scope.until or datetime.max.replace(tzinfo=UTC),
        today=f"{min(traffic.scope.until or now, now):%Y-%m-%d}",
        near_limit=NEAR_LIMIT_SHARE,
    )
    positive_budget = rows["budget"].where(rows["budget"] > 0)
    left = (rows["budget"] - rows["spent"]).clip(lower=0)
    return rows.assign(left=left, use=rows["spent"] / positive_budget)


def run_steps(traffic: Traffic, run: str, started_ns: int | None = None) -> pd.DataFrame:
    """Return the steps of one run, each with the budget that was `left` after it."""
    steps = traffic.frame("run_steps", run=run, started_ns=started_ns)
    running_total = steps["used"].fillna(0).cumsum()
    spent = steps["spent"].fillna(running_total)
    return steps.assign(step=range(1, len(steps) + 1), left=steps["budget"] - spent)


def refusals(traffic: Traffic) -> pd.DataFrame:
    """Return the latest calls that a budget refused."""
    return traffic.frame("refusals")
