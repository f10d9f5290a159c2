"""Compares what was read from the cache with what could have been, for each service, release and model."""

from typing import Any

import pandas as pd

from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.reader import Reader

_GROUP_COLUMNS = ["service", "policy_release", "model"]


def cache_summary(reader: Reader, scope: Scope | None = None) -> list[dict[str, Any]]:
    """Return a row for each service, release and model, with its cache hit rates and what its misses lost."""
    traffic = Traffic(reader, scope)
    # A missing name becomes "", so that its calls form a group too.
    all_calls = traffic.calls.fillna(dict.fromkeys(_GROUP_COLUMNS, ""))
    rows = []
    for names, calls in all_calls.groupby(_GROUP_COLUMNS):
        in_group = (traffic.cache[_GROUP_COLUMNS].fillna("") == list(names)).all(axis=1)
        group = {column: name or None for column, name in zip(_GROUP_COLUMNS, names, strict=True)}
        rows.append(group | _cache_figures(calls, with_items=traffic.cache[in_group]))
    return rows


def _cache_figures(calls: pd.DataFrame, *, with_items: pd.DataFrame) -> dict[str, Any]:
    """Return one group's figures. Those on misses come from `with_items`, the calls whose items are known."""
    lost_by_cause = with_items.groupby("cause")["lost_tokens"].sum().sort_values(ascending=False)
    lost_usd = None
    if with_items["lost_usd"].notna().any():
        lost_usd = round(float(with_items["lost_usd"].sum()), 6)
    return {
        "calls": int(calls["calls"].sum()),
        "coverage": _ratio(calls, "cache_calls", "calls"),
        "token_hit_rate": _ratio(calls, "cache_read_tokens", "cacheable_tokens"),
        "prefix_hit_rate": _ratio(calls, "prefix_hit_tokens", "prefix_tokens"),
        "reusable_rate": _ratio(with_items, "reusable_tokens", "input_tokens"),
        "lost_tokens": int(lost_by_cause.sum()) if len(with_items) else None,
        "lost_usd": lost_usd,
        "unpriced_lost_tokens": int(with_items["unpriced_tokens"].sum()),
        "model_agreement": _ratio(with_items, "close_calls", "modelled_calls"),
        "lost_by_cause": {str(cause): int(tokens) for cause, tokens in lost_by_cause.items() if tokens},
    }


def _ratio(rows: pd.DataFrame, numerator: str, denominator: str) -> float | None:
    total = rows[denominator].sum()
    if not total:
        return None
    return round(float(rows[numerator].sum() / total), 4)
