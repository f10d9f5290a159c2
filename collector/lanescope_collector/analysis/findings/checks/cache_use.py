"""Prompts that repeat unchanged and in time, and still are not read from the cache."""

from collections.abc import Iterator

from lanescope_collector.analysis.findings.finding import (
    FaultyPeriod,
    Finding,
    faulty_periods,
    report,
    within,
)
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.findings.misses import CHART, miss_periods, report_misses, some_calls
from lanescope_collector.analysis.queries import render
from lanescope_collector.analysis.subsets import CONDITIONS, Rows
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import usd

CACHE_UNUSED = Kind(
    name="cache_unused",
    severity="warning",
    subject="model",
    when="Long prompts repeat, and nothing is read. It needs only usage",
    subset=Rows(
        "calls", "model = {0} AND " + CONDITIONS["unread"], "nothing of a long prompt to {0} was read"
    ),
    chart=Chart("Token hit rate", ("token_hit_rate",), "model"),
)
CACHE_UNSTABLE = Kind(
    name="cache_unstable",
    severity="warning",
    subject="model",
    when="Unexplained misses are common or dear, as behind a load balancer",
    subset="model_miss:{}:unexplained",
    chart=CHART,
)
BREAKPOINT_BEHIND = Kind(
    name="breakpoint_behind",
    severity="warning",
    subject="model",
    when="The last breakpoint is often frozen, or beyond the provider's look-back",
    subset="model_miss:{}:breakpoint_behind",
    chart=CHART,
)
CACHE_WRITE_RACE = Kind(
    name="cache_write_race",
    severity="warning",
    subject="model",
    when="Calls often start while the one that writes their prefix is still running",
    subset="model_miss:{}:write_pending",
    chart=CHART,
)
PREFIX_TOO_SHORT = Kind(
    name="prefix_too_short",
    severity="info",
    subject="model",
    when="What calls share is under the provider's minimum",
    subset="model_miss:{}:below_minimum",
    chart=CHART,
)
KINDS = (CACHE_UNUSED, CACHE_UNSTABLE, BREAKPOINT_BEHIND, CACHE_WRITE_RACE, PREFIX_TOO_SHORT)
MIN_UNREAD = 4


def check(traffic: Traffic) -> Iterator[Finding]:
    unread = faulty_periods(
        traffic, traffic.calls, ["model"], "unread_calls", "cache_calls", usual=0.3, faulty=0.9
    )
    unused = [finding for period in unread if (finding := _unused(traffic, period))]
    yield from unused

    def misses(cause: str) -> Iterator[FaultyPeriod]:
        return miss_periods(traffic, traffic.cache["cause"] == cause, "model")

    def unless_unused(cause: str) -> Iterator[FaultyPeriod]:
        said = [(each.service, each.subject) for each in unused]
        return (
            period for period in misses(cause) if (period.key["service"], period.key["model"]) not in said
        )

    yield from (_not_requested(traffic, period) for period in unless_unused("not_requested"))
    yield from (_unstable(traffic, period) for period in unless_unused("unexplained"))
    yield from (_behind(traffic, period) for period in misses("breakpoint_behind"))
    yield from (_race(traffic, period) for period in misses("write_pending"))
    yield from (_too_short(traffic, period) for period in misses("below_minimum"))


def _unused(traffic: Traffic, period: FaultyPeriod) -> Finding | None:
    model = period.key["model"]
    if period.hits < MIN_UNREAD or period.share < 0.75:
        return None
    known = within(traffic.cache, period.scope, traffic)
    known = known[known["model"] == model]
    if (
        known["calls"].sum() >= period.hits / 2
    ):  # Their items say whether they repeat, or why else they missed.
        repeats = known[known["cause"].isin(["not_requested", "unexplained"])]
        count = repeats["calls"].sum()
        lost = repeats["lost_usd"].sum(min_count=1)
        how = "repeat an earlier prompt"
    else:
        rule = traffic.reader.store.models().cache_of(period.rows["provider"].fillna("").iloc[0], model)
        values = {"model": model, "lifetime_ns": rule.lifetime_seconds * 10**9, "minimum": rule.min_tokens}
        (row,) = traffic.reader.rows(render("growing_calls", period.scope, **values))
        count = row["calls"]
        lost = row["lost_usd"]
        how = "follow a call that was a little shorter, as an agent's steps do"
    if count < 0.6 * period.hits or lost == 0:
        return None
    saving = f" A working cache would have saved up to {usd(lost)}." if lost and lost > 0 else ""
    return report(
        traffic,
        period.scope,
        CACHE_UNUSED,
        model,
        message=f"{period.hits:,} long prompts to {model} read nothing from the cache, though {count:,} {how}.{saving}",
        remedy=_how_to_cache(model, period.rows["written_tokens"].sum() > 0),
        evidence={"unread_calls": period.hits, "repeating_calls": int(count)},
        share=period.share,
        hits=period.hits,
        cost_usd=lost,
    )


def _how_to_cache(model: str, writes: bool) -> str:
    if "claude" in model and not writes:
        return 'Claude caches only when asked. Add cache_control={"type": "ephemeral"} to each request.'
    return (
        "Look for something that changes near the start of the prompt, such as a time or the order of tools. "
        "If nothing does, check that calls reach the same server, and that its cache is on."
    )


def _not_requested(traffic: Traffic, period: FaultyPeriod) -> Finding:
    model = period.key["model"]
    return report_misses(
        traffic,
        period,
        CACHE_UNUSED,
        model,
        subset=f"model_miss:{model}:not_requested",
        message=f"{some_calls(period)} to {model} repeat an earlier prompt, but no breakpoint asked for it to be cached.",
        remedy=_how_to_cache(model, writes=False),
    )


def _unstable(traffic: Traffic, period: FaultyPeriod) -> Finding:
    model = period.key["model"]
    rows = period.rows
    at_turns = int(rows.loc[rows["hits"] > 0, "user_spoke"].sum())
    message = (
        f"{some_calls(period)} to {model} missed the cache, though they came in time and no item had changed."
    )
    remedy = (
        "Send a conversation's calls to one deployment, key and region: turn on sticky routing in the gateway, "
        "or set prompt_cache_key. If they already are, the provider is evicting early."
    )
    if at_turns >= 0.6 * period.hits and rows["user_spoke"].sum() < 0.3 * period.total:
        message += f" {at_turns:,} of them were the first after a message of the user's."
        remedy = (
            "Something that is not recorded probably changes between turns, such as a time or a mode in the system "
            "prompt, or the list of tools. Keep those fixed for a whole conversation, or update the agent."
        )
    return report_misses(traffic, period, CACHE_UNSTABLE, model, message=message, remedy=remedy)


def _behind(traffic: Traffic, period: FaultyPeriod) -> Finding:
    model = period.key["model"]
    return report_misses(
        traffic,
        period,
        BREAKPOINT_BEHIND,
        model,
        message=f"{some_calls(period)} to {model} repeat content that no breakpoint within reach had cached.",
        remedy="Move the last breakpoint to the end of what the next call will repeat, on every call. When a step adds "
        "over 20 blocks, keep another where the previous call ended.",
    )


def _race(traffic: Traffic, period: FaultyPeriod) -> Finding:
    model = period.key["model"]
    return report_misses(
        traffic,
        period,
        CACHE_WRITE_RACE,
        model,
        message=f"{some_calls(period)} to {model} began while the call that was caching their prefix was still running.",
        remedy="Send one call first, and the others once its answer has begun.",
    )


def _too_short(traffic: Traffic, period: FaultyPeriod) -> Finding:
    model = period.key["model"]
    short = period.rows["shortfall"].sum() / period.hits
    return report_misses(
        traffic,
        period,
        PREFIX_TOO_SHORT,
        model,
        message=f"{some_calls(period)} to {model} share too little to be cached, by {short:,.0f} tokens on average.",
        remedy="Move useful content, such as examples, into the stable prefix until it passes the minimum. "
        "If this model's minimum is not the usual one, set it in the store's models.toml.",
    )
