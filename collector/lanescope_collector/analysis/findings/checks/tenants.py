"""Checks for tenants that are out of budget, or soon will be."""

from collections.abc import Iterator

import pandas as pd

from lanescope.telemetry.tenants import NEAR_LIMIT_SHARE
from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Kind
from lanescope_collector.analysis.spending import budgets
from lanescope_collector.analysis.subsets import SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count

TENANT_BLOCKED = Kind(
    name="tenant_blocked",
    severity="warning",
    subject="`tenant`",
    when="A tenant has too little left of this period's limit for its calls",
    subset=SubsetDefinition(
        "spend", "scope = {0} AND (outcome = 'refused' OR spent >= budget)", "a {0} was out of budget"
    ),
)
TENANT_NEAR_LIMIT = Kind(
    name="tenant_near_limit",
    severity="info",
    subject="`tenant`",
    when=f"A tenant has spent over {NEAR_LIMIT_SHARE:.0%} of this period's limit",
    subset=SubsetDefinition(
        "spend", f"scope = {{0}} AND spent > {NEAR_LIMIT_SHARE} * budget", "a {0} was near its limit"
    ),
)
KINDS = (TENANT_BLOCKED, TENANT_NEAR_LIMIT)
MAX_NAMED_TENANTS = 10


def check(traffic: Traffic) -> Iterator[Finding]:
    if not (traffic.spend["scope"] == "tenant").any():
        return
    accounts = budgets.accounts(traffic, "tenant").sort_values("use", ascending=False, kind="stable")
    blocked = accounts[accounts["blocked"]]
    if len(blocked):
        yield _finding(traffic, TENANT_BLOCKED, blocked, "blocked")
    near_limit = accounts[accounts["state"] == "near limit"]
    if len(near_limit):
        yield _finding(traffic, TENANT_NEAR_LIMIT, near_limit, f"past {NEAR_LIMIT_SHARE:.0%} of the limit")


def _finding(traffic: Traffic, kind: Kind, accounts: pd.DataFrame, state: str) -> Finding:
    names = []
    for account in accounts.head(MAX_NAMED_TENANTS).to_dict("records"):
        use = account["use"]
        names.append(account["account"] if pd.isna(use) else f"{account['account']} ({use:.0%} spent)")
    if len(accounts) > MAX_NAMED_TENANTS:
        names.append("and others")
    verb = "is" if len(accounts) == 1 else "are"
    tenants = tuple(accounts["account"])
    return report(
        traffic,
        traffic.narrowed(tenants=tenants).scope,
        kind,
        "tenant",
        message=f"{count(len(accounts), 'tenant')} {verb} {state}: {', '.join(names)}.",
        remedy="See what a tenant spends on with `lanescope cost --tenant NAME`. Raise its limit with `lanescope budget set`.",
        evidence={"tenants": list(tenants)},
        cost_usd=float("nan"),
    )
