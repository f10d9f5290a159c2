"""Cache hits beside what was reusable, for each service, release and model."""

from typing import Any

import pandas as pd

from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.reader import Reader

_KEYS = ["service", "policy_release", "model"]


def cache_summary(reader: Reader, scope: Scope | None = None) -> list[dict[str, Any]]:
    traffic = Traffic(reader, scope)
    rows = []
    for key, calls in traffic.calls.fillna(dict.fromkeys(_KEYS, "")).groupby(_KEYS):
        known = traffic.cache[(traffic.cache[_KEYS].fillna("") == list(key)).all(axis=1)]
        lost = known.groupby("cause")["lost_tokens"].sum().sort_values(ascending=False)
        rows.append(
            {name: value or None for name, value in zip(_KEYS, key, strict=True)}
            | {
                "calls": int(calls["calls"].sum()),
                "coverage": _ratio(calls, "cache_calls", "calls"),
                "token_hit_rate": _ratio(calls, "cache_read_tokens", "cacheable_tokens"),
                "prefix_hit_rate": _ratio(calls, "prefix_hit_tokens", "prefix_tokens"),
                "reusable_rate": _ratio(known, "reusable_tokens", "input_tokens"),
                "lost_tokens": int(lost.sum()) if len(known) else None,
                "lost_usd": round(float(known["lost_usd"].sum()), 6)
                if known["lost_usd"].notna().any()
                else None,
                "unpriced_lost_tokens": int(known["unpriced_tokens"].sum()),
                "model_agreement": _ratio(known, "close_calls", "modelled_calls"),
                "lost_by_cause": {str(cause): int(tokens) for cause, tokens in lost.items() if tokens},
            }
        )
    return rows


def _ratio(rows: pd.DataFrame, top: str, bottom: str) -> float | None:
    return round(float(rows[top].sum() / rows[bottom].sum()), 4) if rows[bottom].sum() else None
