"""A prompt cache that keeps missing."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from lanescope_collector.analysis.findings.finding import Finding, Spell, report, round_up, spells
from lanescope_collector.analysis.queries import render
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.subsets import Subset
from lanescope_collector.analysis.traffic import Traffic

MAX_STABLE_IDS = 10
_REMEDIES = {
    "item_changed": "Take what varies (a time, a name, a key order) out of it, or move it behind the history.",
    "reordered": "Offer the prefix in a fixed order, such as tools sorted by name.",
    "dropped_by_allocator": "Set protect_prefix = true, or mark it required.",
}
_VERBS = {
    "item_changed": "changes",
    "reordered": "moves",
    "dropped_by_allocator": "is dropped and let back in",
}


def check(traffic: Traffic) -> Iterator[Finding]:
    yield from _stable_prefix(traffic)
    yield from _history(traffic)
    yield from _provider_limits(traffic)


def _stable_prefix(traffic: Traffic) -> Iterator[Finding]:
    cache = traffic.cache
    blamed = cache.groupby("stable_id")["calls"].sum().nlargest(MAX_STABLE_IDS)
    reported = set()
    for name in map(str, blamed.index):
        for spell in _spells(traffic, cache["stable_id"] == name):
            cause = str(spell.rows.groupby("cause")["hits"].sum().idxmax())
            # Shuffled tools, or a prefix that is squeezed, blame one item after another for a single fault.
            if cause != "item_changed" and (spell.key["service"], cause) in reported:
                continue
            reported.add((spell.key["service"], cause))
            yield _report(
                traffic,
                spell,
                subset=f"blamed:{name}",
                subject=name,
                message=f"{name!r} is in the stable prefix, but it {_VERBS[cause]} in {spell.share:.0%} of calls.",
                remedy=_REMEDIES[cause],
                fix={"protect_prefix": True} if cause == "dropped_by_allocator" else {},
            )
    reordered = (cache["candidate_role"] == "stable") & (cache["cause"] == "reordered")
    for spell in _spells(traffic, reordered):
        if (spell.key["service"], "reordered") not in reported:
            yield _report(
                traffic,
                spell,
                subset="miss:reordered",
                subject=_most_blamed(traffic, spell, "miss:reordered"),
                message=f"The stable prefix comes in a different order in {spell.share:.0%} of calls.",
                remedy=_REMEDIES["reordered"],
            )


def _history(traffic: Traffic) -> Iterator[Finding]:
    history = traffic.cache["candidate_role"] == "history"
    cut = traffic.cache["cause"] == "dropped_by_allocator"
    # A full history has to be cut now and then. Only cutting it in many calls is a fault.
    for spell in _spells(traffic, history & cut, usual=0.2, faulty=0.4):
        remedy, fix = "Give the history more room.", {}
        if step := _larger_eviction_step(traffic, spell):
            remedy = f"Set lanes.conversation.eviction_step = {step}, so that it is cut rarely."
            fix = {"lanes": {"conversation": {"order": "recent", "eviction_step": step}}}
        yield _report(
            traffic,
            spell,
            subset="history_cut",
            subject=_most_blamed(traffic, spell, "history_cut"),
            message=f"The history is cut at a new turn in {spell.share:.0%} of calls, "
            "and each cut voids the cache behind it.",
            remedy=remedy,
            fix=fix,
        )
    for spell in _spells(traffic, history & ~cut):
        subject = _most_blamed(traffic, spell, "history_changed")
        yield _report(
            traffic,
            spell,
            subset="history_changed",
            subject=subject,
            message=f"An earlier turn, most often {subject!r}, changes or moves in {spell.share:.0%} of calls.",
            remedy="Keep the history append-only: leave sent turns as they are, and let the allocator trim it.",
        )


def _larger_eviction_step(traffic: Traffic, spell: Spell) -> int | None:
    policy = latest_policy(traffic.within(spell.scope))
    if policy is None:
        return None
    lane = policy.lanes["conversation"]
    step = min(round_up(lane.max_tokens / 2), lane.max_tokens)
    return step if step > lane.eviction_step else None


def _provider_limits(traffic: Traffic) -> Iterator[Finding]:
    for spell in _spells(traffic, traffic.cache["cause"] == "expired", "model"):
        model, missed = spell.key["model"], spell.rows[spell.rows["hits"] > 0]
        minutes = missed["gap_seconds"].sum() / spell.hits / 60
        yield _report(
            traffic,
            spell,
            subset=f"model_miss:{model}:expired",
            kind="cache_expiry",
            subject=model,
            message=f"{spell.share:.0%} of calls to {model} find its cache expired, "
            f"after {minutes:,.0f} minutes on average.",
            remedy="Ask the provider for a longer cache lifetime, or send related calls closer together.",
        )
    for spell in _spells(traffic, traffic.cache["cause"] == "below_minimum", "model"):
        model, short = spell.key["model"], spell.rows["shortfall"].sum() / spell.hits
        yield _report(
            traffic,
            spell,
            subset=f"model_miss:{model}:below_minimum",
            kind="prefix_too_short",
            subject=model,
            message=f"{spell.share:.0%} of calls to {model} are too short to be cached, "
            f"by {short:,.0f} tokens on average.",
            remedy="Move useful content, such as examples, into the stable prefix until it passes the minimum. "
            "If this model's minimum is not the usual one, set it in the store's models.toml.",
        )


def _spells(traffic: Traffic, matches: "pd.Series[bool]", *by: str, **rates: float) -> Iterator[Spell]:
    series = traffic.cache.assign(hits=traffic.cache["calls"].where(matches, 0))
    return spells(traffic, series, by, "hits", "calls", **rates)


def _most_blamed(traffic: Traffic, spell: Spell, subset: str) -> str:
    condition = Subset.named(subset).condition
    rows = traffic.within(spell.scope).latest(partial(render, "prefix_breakers", condition=condition))
    return str(rows[0]["candidate_id"]) if rows else "conversation"


def _report(
    traffic: Traffic,
    spell: Spell,
    *,
    subset: str,
    kind: str = "prefix_break",
    subject: str,
    message: str,
    remedy: str,
    fix: dict[str, Any] | None = None,
) -> Finding:
    missed = spell.rows[spell.rows["hits"] > 0]
    lost = int(missed["lost_tokens"].sum())
    causes = {str(cause): int(calls) for cause, calls in missed.groupby("cause")["hits"].sum().items()}
    return report(
        traffic,
        spell.scope,
        subset=subset,
        kind=kind,
        subject=subject,
        message=f"{message} That lost {lost:,} cached tokens.",
        remedy=remedy,
        evidence={"lost_tokens": lost, "causes": causes},
        fix=fix,
        share=spell.share,
        hits=spell.hits,
        lost_usd=missed["lost_usd"].sum(min_count=1),
    )
