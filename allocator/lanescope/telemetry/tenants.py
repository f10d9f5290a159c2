"""A gauge of how many tenants are blocked or near their limits. It has two series, however many tenants there are."""

import time
from collections import OrderedDict
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Gauge

from lanescope.host import forks
from lanescope.telemetry.records import SpendRecord

NAME = "budget_tenants"
HELP = "Tenants that called in the past hour and are `blocked`, or `near_limit`: past 80% of their limit."
STATES = ("blocked", "near_limit")
NEAR_LIMIT_SHARE = 0.8
MAX_TENANTS = 10_000
RECENT_SECONDS = 3600


class _Standing(Struct, frozen=True):
    """A tenant's account, as its latest record gave it."""

    budget: int
    spent: int
    refused_amount: int  # What its latest call needed, if that was refused, and otherwise 0.
    period: str
    limit_is_default: bool
    seen_at: float

    @property
    def state(self) -> str | None:
        if self.spent >= self.budget or self.spent + self.refused_amount > self.budget:
            return "blocked"
        return "near_limit" if self.spent > NEAR_LIMIT_SHARE * self.budget else None


class TenantGauge:
    """Remembers the MAX_TENANTS latest tenants that are in one of STATES, and counts them at each scrape."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._standings: OrderedDict[str, _Standing] = OrderedDict()
        self._lock = forks.Lock()
        gauge = Gauge(NAME, HELP, ["state"], namespace="lanescope", registry=registry)
        for state in STATES:
            gauge.labels(state).set_function(partial(self._count, state))

    def observe(self, record: SpendRecord) -> None:
        tenant = record.account
        if record.scope != "tenant" or tenant is None:
            return
        with self._lock:
            if record.outcome == "limit_changed":
                self._change_limit(tenant, record)
            elif record.budget is not None and record.spent is not None:
                self._update(tenant, _standing(record))

    def _update(self, tenant: str, standing: _Standing) -> None:
        self._standings.pop(tenant, None)
        if standing.state:
            self._standings[tenant] = standing
        if len(self._standings) > MAX_TENANTS:
            self._standings.popitem(last=False)

    def _change_limit(self, tenant: str, record: SpendRecord) -> None:
        names = [tenant]
        if tenant == "*":
            names = [name for name, standing in self._standings.items() if standing.limit_is_default]
        for name in names:
            standing = self._standings.pop(name, None)
            if standing and record.budget is not None and record.period == standing.period:
                self._update(name, replace(standing, budget=record.budget))

    def _count(self, state: str) -> int:
        now = time.time()
        today = time.strftime("%Y-%m-%d", time.gmtime(now))
        with self._lock:
            standings = list(self._standings.values())
        count = 0
        for standing in standings:
            is_this_period = standing.period == "total" or today.startswith(standing.period)
            if standing.state == state and is_this_period and now - standing.seen_at < RECENT_SECONDS:
                count += 1
        return count


def _standing(record: SpendRecord) -> _Standing:
    refused_amount = record.held if record.outcome == "refused" else 0
    return _Standing(
        budget=record.budget or 0,
        spent=record.spent or 0,
        refused_amount=refused_amount or 0,
        period=record.period or "total",
        limit_is_default=record.limit_is_default,
        seen_at=time.time(),
    )
