"""A cache that runs out between calls, or that is paid to last longer than it needs to."""

from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Kind
from lanescope_collector.analysis.findings.misses import (
    CHART,
    input_cost,
    miss_periods,
    report_misses,
    some_calls,
)
from lanescope_collector.analysis.subsets import Rows
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import duration, usd

CACHE_EXPIRY = Kind(
    name="cache_expiry",
    severity="info",
    subject="model",
    when="Calls are further apart than the cache lasts",
    subset="model_miss:{}:expired",
    chart=CHART,
)
CACHE_LIFETIME = Kind(
    name="cache_lifetime",
    severity="warning",
    subject="model",
    when="The route's other cache lifetime would have cost a twentieth less, write prices included",
    subset=Rows(
        "cache_reuse",
        "model = {0} AND other_lifetime_saving_usd > 0",
        "the other cache lifetime of {0} costs less",
    ),
    chart=CHART,
)
KINDS = (CACHE_EXPIRY, CACHE_LIFETIME)
WORTH_SHARE = 0.05
WORTH_USD = 0.05
MIN_CALLS = 8
# How each agent is told to ask for the long lifetime, and for the short one.
_SWITCHES = {
    "claude-code": (
        "Set ENABLE_PROMPT_CACHING_1H=1 for Claude Code.",
        "Set FORCE_PROMPT_CACHING_5M=1 for Claude Code.",
    ),
    "pi": ("Set PI_CACHE_RETENTION=long for pi.", "Unset PI_CACHE_RETENTION for pi."),
}


def check(traffic: Traffic) -> Iterator[Finding]:
    lifetimes = list(_lifetimes(traffic))
    yield from lifetimes
    longer = {(each.service, each.subject) for each in lifetimes if each.evidence["longer"]}
    for period in miss_periods(traffic, traffic.cache["cause"] == "expired", "model"):
        model = period.key["model"]
        missed = period.rows[period.rows["hits"] > 0]
        remedy = (
            "Send related calls closer together. After a long pause, compact the history or start afresh."
        )
        if (period.key["service"], model) in longer:
            if period.share < 0.1:
                continue  # The other finding says all that this one would.
            remedy = "Ask the provider for a longer cache lifetime, or send related calls closer together."
        elif period.rows["other_lifetime_saving_usd"].notna().any():
            remedy += " A longer lifetime would save little or nothing, since its writes cost more."
        seconds = missed["lifetime"].dropna().astype(int)
        kept = duration(seconds.min()) if len(seconds) else "its lifetime"
        yield report_misses(
            traffic,
            period,
            CACHE_EXPIRY,
            model,
            message=f"{some_calls(period)} to {model} came after a pause of over {kept}, and found the cache expired.",
            remedy=remedy,
        )


def _lifetimes(traffic: Traffic) -> Iterator[Finding]:
    rows = traffic.cache[traffic.cache["other_lifetime_saving_usd"].notna()]
    models = traffic.reader.store.models() if len(rows) else None
    for (service, model), of_model in rows.groupby(["service", "model"]):
        assert models
        rule = models.cache_of(None, str(model))
        bill = input_cost(traffic, {"service": service, "model": model})
        is_short = of_model["lifetime"].astype(int) < (rule.long_lifetime_seconds or 0)
        # An agent can use both lifetimes. It is one setting, so only the better change is advised.
        savings = of_model.groupby(is_short)["other_lifetime_saving_usd"].sum()
        longer = bool(savings.idxmax())
        own = of_model[is_short == longer]
        saving = float(savings.max())
        worth = own["calls"].sum() >= MIN_CALLS and saving >= max(WORTH_USD, WORTH_SHARE * bill)
        if worth and _pays_for_the_whole_agent(traffic, str(service), own):
            now = duration(rule.lifetime_seconds)
            other = duration(rule.long_lifetime_seconds or 0)
            now, other = (now, other) if longer else (other, now)
            yield report(
                traffic,
                replace(traffic.scope, services=(str(service),)),
                CACHE_LIFETIME,
                str(model),
                message=f"Caching for {other} and not {now} would have saved {usd(saving)} on {model}, "
                f"{saving / bill:.0%} of its input bill. {_why(own, longer)}",
                remedy=_remedy(str(service), str(model), longer),
                evidence={
                    "longer": longer,
                    "calls": int(own["calls"].sum()),
                    "input_cost_usd": round(bill, 2),
                },
                cost_usd=saving,
            )


def _pays_for_the_whole_agent(traffic: Traffic, service: str, own: pd.DataFrame) -> bool:
    """An agent has one switch for all its models, so a saving on one must not be undone on another."""
    rows = traffic.cache[
        (traffic.cache["service"] == service) & traffic.cache["lifetime"].isin(own["lifetime"])
    ]
    return (
        service not in _SWITCHES
        or rows["other_lifetime_saving_usd"].sum() >= own["other_lifetime_saving_usd"].sum() / 2
    )


def _why(rows: pd.DataFrame, longer: bool) -> str:
    if not longer:
        return "Pauses are too rare to pay for the dearer writes."
    expired = rows.loc[rows["cause"] == "expired", "calls"].sum()
    return f"{expired:,} of {rows['calls'].sum():,} calls found the cache expired. The dearer writes are counted in."


def _remedy(service: str, model: str, longer: bool) -> str:
    if service in _SWITCHES:
        return _SWITCHES[service][not longer]
    if "claude" in model:
        return (
            'Add "ttl": "1h" to each cache_control.'
            if longer
            else 'Take "ttl": "1h" out of each cache_control.'
        )
    return f'Set prompt_cache_options.ttl to "{"12h" if longer else "30m"}".'
