"""Checks for a cache that expires between calls, or whose lifetime is longer than is worth paying for."""

from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace

from lanescope_collector.analysis.agents import AGENT_TITLES
from lanescope_collector.analysis.findings.finding import FaultyPeriod, Finding, report
from lanescope_collector.analysis.findings.kinds import Kind
from lanescope_collector.analysis.findings.misses import (
    CACHE_CHART,
    affected_calls,
    cause_periods,
    input_cost,
    report_misses,
    subject_of,
)
from lanescope_collector.analysis.subsets import SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.setting_advice import advise, agents_in
from lanescope_collector.wording import count, duration, usd

CACHE_EXPIRY = Kind(
    name="cache_expiry",
    dollars="lost",
    severity="info",
    subject="model, or agent",
    when="The pauses between calls are longer than the cache lifetime",
    subset="model_miss:{}:expired",
    chart=CACHE_CHART,
)
CACHE_LIFETIME = Kind(
    name="cache_lifetime",
    dollars="saved",
    severity="warning",
    subject="model, or agent",
    when="The model's other cache lifetime would have cut the input cost by at least 5%, including the price of writes",
    subset=SubsetDefinition(
        "cache_reuse",
        "model = {0} AND other_lifetime_saving_usd > 0",
        "the other cache lifetime of {0} costs less",
    ),
    chart=CACHE_CHART,
)
KINDS = (CACHE_EXPIRY, CACHE_LIFETIME)
# The other lifetime is advised if it saves this share of the input cost and this many dollars, over this many calls.
MIN_SAVING_SHARE = 0.05
MIN_SAVING_USD = 0.05
MIN_CALLS = 8


def check(traffic: Traffic) -> Iterator[Finding]:
    # For each service and subject that a longer lifetime would save money, this says how to switch.
    longer_remedies = {}
    # An agent has settings for all its models, which `settings.py` reports. Any other service can choose for each.
    for service in agents_in(traffic):
        for advice in advise(traffic, service):
            if advice.settings.cache_lifetime == "1h":
                longer_remedies[service, service] = advice.remedy
    cache = traffic.cache
    comparable = cache[
        cache["other_lifetime_saving_usd"].notna() & ~cache["service"].isin(list(AGENT_TITLES))
    ]
    for (service_name, model), rows in comparable.groupby(["service", "model"]):
        if finding := _cheaper_lifetime(traffic, str(service_name), str(model), rows):
            if finding.evidence["longer"]:
                longer_remedies[str(service_name), str(model)] = finding.remedy
            yield finding

    for period in cause_periods(traffic, "expired"):
        remedy = longer_remedies.get((period.key["service"], subject_of(period)))
        if remedy and period.share < 0.1:
            # For such rare expiries, the `cache_lifetime` finding already says all that this one would.
            continue
        yield _expiry(traffic, period, remedy)


def _expiry(traffic: Traffic, period: FaultyPeriod, remedy: str | None) -> Finding:
    if remedy is None:
        remedy = "Compact the history before a long pause, or start a new conversation after it."
        if period.rows["other_lifetime_saving_usd"].notna().any():
            remedy += " A longer lifetime would save little or nothing, since its writes cost more."
    missed = period.rows[period.rows["misses"] > 0]
    lifetimes = missed["lifetime"].dropna().astype(int)
    lifetime = duration(lifetimes.min()) if len(lifetimes) else "the cache lifetime"
    return report_misses(
        traffic,
        period,
        CACHE_EXPIRY,
        subject_of(period),
        message=f"{affected_calls(period)} came after a pause longer than {lifetime}, so the cache had expired.",
        remedy=remedy,
    )


def _cheaper_lifetime(traffic: Traffic, service: str, model: str, rows: pd.DataFrame) -> Finding | None:
    """Report that the other cache lifetime would cost a model less, if the saving is worth the change."""
    rule = traffic.reader.store.models().cache_of(None, model)
    long_seconds = rule.long_lifetime_seconds or 0
    uses_short = rows["lifetime"].astype(int) < long_seconds
    # The calls can use both lifetimes, and only the change that saves more is advised.
    savings = rows.groupby(uses_short)["other_lifetime_saving_usd"].sum()
    longer = bool(savings.idxmax())
    saving = float(savings.max())
    affected = rows[uses_short == longer]
    calls = int(affected["calls"].sum())
    bill = input_cost(traffic, {"service": service, "model": model})
    if calls < MIN_CALLS or saving < max(MIN_SAVING_USD, MIN_SAVING_SHARE * bill):
        return None

    if longer:
        advised = duration(long_seconds)
        current = duration(rule.lifetime_seconds)
        expired = affected.loc[affected["cause"] == "expired", "calls"].sum()
        reason = (
            f"The cache had expired in {expired:,} of {count(calls, 'call')}. "
            "The saving allows for the higher price of cache writes."
        )
    else:
        advised = duration(rule.lifetime_seconds)
        current = duration(long_seconds)
        reason = "Long pauses are too rare to justify the higher price of cache writes."
    return report(
        traffic,
        replace(traffic.scope, services=(service,)),
        CACHE_LIFETIME,
        model,
        message=f"Caching for {advised} instead of {current} would have saved {usd(saving)} on {model}, "
        f"{saving / bill:.0%} of its input cost. {reason}",
        remedy=_how_to_switch(model, longer=longer),
        evidence={"longer": longer, "calls": calls, "input_cost_usd": round(bill, 2)},
        cost_usd=saving,
    )


def _how_to_switch(model: str, *, longer: bool) -> str:
    if "claude" in model:
        if longer:
            return 'Add "ttl": "1h" to each cache_control.'
        return 'Remove "ttl": "1h" from each cache_control.'
    ttl = "12h" if longer else "30m"
    return f'Set prompt_cache_options.ttl to "{ttl}".'
