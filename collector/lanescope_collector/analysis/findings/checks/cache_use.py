"""Checks for prompts that repeat unchanged within the cache's lifetime, and still are not read from the cache."""

from collections.abc import Iterator

from lanescope_collector.analysis.agents import AGENT_TITLES
from lanescope_collector.analysis.findings.finding import (
    FaultyPeriod,
    Finding,
    faulty_periods,
    report,
    rows_in_scope,
)
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.findings.misses import (
    CACHE_CHART,
    affected_calls,
    cause_periods,
    report_misses,
    share_of_calls,
    subject_of,
)
from lanescope_collector.analysis.queries import render
from lanescope_collector.analysis.subsets import CONDITIONS, SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.episodes import RateThresholds
from lanescope_collector.wording import count, usd

CACHE_UNUSED = Kind(
    name="cache_unused",
    dollars="lost",
    severity="warning",
    subject="model",
    when="Long prompts repeat, but nothing is read from the cache. Usage alone is enough to detect this",
    subset=SubsetDefinition(
        "calls", "model = {0} AND " + CONDITIONS["unread"], "a long prompt to {0} read nothing from the cache"
    ),
    chart=Chart("Token hit rate", ("token_hit_rate",), by="model"),
)
CACHE_UNSTABLE = Kind(
    name="cache_unstable",
    dollars="lost",
    severity="warning",
    subject="model, or agent",
    when="Unexplained misses are frequent or expensive, as happens behind a load balancer",
    subset="model_miss:{}:unexplained",
    chart=CACHE_CHART,
)
BREAKPOINT_BEHIND = Kind(
    name="breakpoint_behind",
    dollars="lost",
    severity="warning",
    subject="model",
    when="The last breakpoint often stays in place as the prompt grows, or is further back than the provider looks",
    subset="model_miss:{}:breakpoint_behind",
    chart=CACHE_CHART,
)
CACHE_WRITE_RACE = Kind(
    name="cache_write_race",
    dollars="lost",
    severity="warning",
    subject="model",
    when="Calls often start while the call that writes their prefix to the cache is still running",
    subset="model_miss:{}:write_pending",
    chart=CACHE_CHART,
)
PREFIX_TOO_SHORT = Kind(
    name="prefix_too_short",
    dollars="lost",
    severity="info",
    subject="model",
    when="The prefix that calls share is shorter than the provider's minimum for caching",
    subset="model_miss:{}:below_minimum",
    chart=CACHE_CHART,
)
KINDS = (CACHE_UNUSED, CACHE_UNSTABLE, BREAKPOINT_BEHIND, CACHE_WRITE_RACE, PREFIX_TOO_SHORT)
# The cache counts as unused if this many calls, and this share of them, read nothing from it.
MIN_UNREAD_CALLS = 4
MIN_UNREAD_SHARE = 0.75
UNREAD_RATES = RateThresholds(usual=0.3, faulty=0.9)
# This share of those calls must also repeat an earlier prompt. Otherwise there was nothing to read.
MIN_REPEATING_SHARE = 0.6


def check(traffic: Traffic) -> Iterator[Finding]:
    unread_periods = faulty_periods(
        traffic, traffic.calls, hits="unread_calls", total="cache_calls", by=["model"], rates=UNREAD_RATES
    )
    # If a model's cache is not used at all, its `not_requested` and `unexplained` misses are the same problem.
    unused_caches = []
    for period in unread_periods:
        if finding := _unused(traffic, period):
            unused_caches.append(period.key)
            yield finding

    for period in _avoidable_periods(traffic, "not_requested"):
        if period.key not in unused_caches:
            yield _not_requested(traffic, period)
    for period in cause_periods(traffic, "unexplained"):
        if not any(period.key.items() <= key.items() for key in unused_caches):
            yield _unstable(traffic, period)
    for period in _avoidable_periods(traffic, "breakpoint_behind"):
        yield _breakpoint_behind(traffic, period)
    for period in _avoidable_periods(traffic, "write_pending"):
        yield _write_race(traffic, period)
    for period in _avoidable_periods(traffic, "below_minimum"):
        yield _too_short(traffic, period)


def _avoidable_periods(traffic: Traffic, cause: str) -> Iterator[FaultyPeriod]:
    """Yield the periods of a cause that only a change to the requests can mend, which an agent's user cannot make."""
    return (period for period in cause_periods(traffic, cause) if "model" in period.key)


def _unused(traffic: Traffic, period: FaultyPeriod) -> Finding | None:
    """Report a model whose long prompts read nothing from the cache, if most of them repeat an earlier prompt."""
    if period.hits < MIN_UNREAD_CALLS or period.share < MIN_UNREAD_SHARE:
        return None
    model = period.key["model"]
    with_items = rows_in_scope(traffic.cache, period.scope, traffic)
    with_items = with_items[with_items["model"] == model]
    if with_items["calls"].sum() >= period.hits / 2:
        # The calls' items show whether they repeat a prompt, or missed for another reason.
        repeats = with_items[with_items["cause"].isin(["not_requested", "unexplained"])]
        repeating_calls = repeats["calls"].sum()
        lost_usd = repeats["lost_usd"].sum(min_count=1)
        sign_of_repeat = "repeated an earlier prompt"
    else:
        # Without items, a prompt that is a little longer than the previous one is assumed to repeat it.
        provider = period.rows["provider"].fillna("").iloc[0]
        rule = traffic.reader.store.models().cache_of(provider, model)
        lifetime_ns = rule.lifetime_seconds * 10**9
        query = render(
            "growing_calls", period.scope, model=model, lifetime_ns=lifetime_ns, minimum=rule.min_tokens
        )
        (growing,) = traffic.reader.rows(query)
        repeating_calls = growing["calls"]
        lost_usd = growing["lost_usd"]
        sign_of_repeat = "followed a slightly shorter prompt, as an agent's steps do"
    if repeating_calls < MIN_REPEATING_SHARE * period.hits or lost_usd == 0:
        return None

    message = (
        f"{count(period.hits, 'long prompt')} to {model} read nothing from the cache, "
        f"although {repeating_calls:,} {sign_of_repeat}."
    )
    if lost_usd and lost_usd > 0:
        message += f" A working cache would have saved up to {usd(lost_usd)}."
    return report(
        traffic,
        period.scope,
        CACHE_UNUSED,
        model,
        message=message,
        remedy=_how_to_cache(model, writes_to_cache=period.rows["written_tokens"].sum() > 0),
        evidence={"unread_calls": period.hits, "repeating_calls": int(repeating_calls)},
        share=period.share,
        hits=period.hits,
        cost_usd=lost_usd,
    )


def _how_to_cache(model: str, *, writes_to_cache: bool) -> str:
    if "claude" in model and not writes_to_cache:
        return 'Claude caches only when asked. Add cache_control={"type": "ephemeral"} to each request.'
    return (
        "Look for something that changes near the start of the prompt, such as a timestamp or the order of tools. "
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
        message=f"{share_of_calls(period)} to {model} repeated an earlier prompt, but no breakpoint asked for it to be cached.",
        remedy=_how_to_cache(model, writes_to_cache=False),
    )


def _unstable(traffic: Traffic, period: FaultyPeriod) -> Finding:
    subject = subject_of(period)
    rows = period.rows
    message = (
        f"{affected_calls(period)} missed the cache, although it had not expired and no item had changed."
    )
    remedy = (
        "Send all calls of a conversation to the same deployment, API key and region: turn on sticky routing in the "
        "gateway, or set prompt_cache_key. If you already do, the provider is evicting cache entries early."
    )
    # If few calls start a turn but most misses do, the cause is a change between turns, and not the routing.
    turn_starts = rows["user_spoke"].sum()
    misses_at_turn_start = int(rows.loc[rows["misses"] > 0, "user_spoke"].sum())
    if misses_at_turn_start >= 0.6 * period.hits and turn_starts < 0.3 * period.total:
        message += f" {misses_at_turn_start:,} of them came directly after a user message."
        remedy = (
            "Something that is not recorded probably changes between turns, such as a timestamp or a mode in the "
            "system prompt, or the list of tools. Keep those fixed for a whole conversation, or update the agent."
        )
    if subject not in AGENT_TITLES:
        return report_misses(traffic, period, CACHE_UNSTABLE, subject, message=message, remedy=remedy)
    remedy = f"None that you can apply. No setting of {AGENT_TITLES[subject]} changes this."
    finding = report_misses(traffic, period, CACHE_UNSTABLE, subject, message=message, remedy=remedy)
    finding.severity = "info"
    return finding


def _breakpoint_behind(traffic: Traffic, period: FaultyPeriod) -> Finding:
    model = period.key["model"]
    return report_misses(
        traffic,
        period,
        BREAKPOINT_BEHIND,
        model,
        message=f"{share_of_calls(period)} to {model} repeated content that was not read from the cache, "
        "because the last breakpoint was too far back.",
        remedy="On every call, move the last breakpoint to the end of what the next call will repeat. When a step adds "
        "more than 20 blocks, keep a second breakpoint where the previous call ended.",
    )


def _write_race(traffic: Traffic, period: FaultyPeriod) -> Finding:
    model = period.key["model"]
    return report_misses(
        traffic,
        period,
        CACHE_WRITE_RACE,
        model,
        message=f"{share_of_calls(period)} to {model} began while the call that was caching their prefix was still running.",
        remedy="Send one call first, and the others once its response has started.",
    )


def _too_short(traffic: Traffic, period: FaultyPeriod) -> Finding:
    model = period.key["model"]
    mean_shortfall = round(period.rows["shortfall"].sum() / period.hits)
    return report_misses(
        traffic,
        period,
        PREFIX_TOO_SHORT,
        model,
        message=f"{share_of_calls(period)} to {model} shared a prefix that was too short to cache, "
        f"by {count(mean_shortfall, 'token')} on average.",
        remedy="Move useful content, such as examples, into the stable prefix until it reaches the minimum length. "
        "If this model's minimum is not the usual one, set it in the store's models.toml.",
    )
