"""Metrics of every call in the store, whoever reported it. They are counted once the deriver has settled a call.

A late span can show that a counted call was only a repeat. A counter cannot fall, so that is taken off later calls.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from prometheus_client import CollectorRegistry, Counter

from lanescope.models.cost import Counts, cost
from lanescope.models.rules import Models
from lanescope.telemetry.metrics import MAX_LABEL_VALUES
from lanescope_collector.calls.record import rates_of
from lanescope_collector.store.schema import PRICES

ROUTE = ("service", "provider", "model")
OUTCOMES = ("ok", "context_overflow", "error")
FAMILIES = {
    "observed_calls_total": ("Model calls, by outcome: ok, context_overflow or error.", (*ROUTE, "outcome")),
    "observed_input_tokens_total": ("Input that the provider counted.", ROUTE),
    "observed_output_tokens_total": (
        "Output that the provider counted, or that a log's content suggests.",
        ROUTE,
    ),
    "observed_cacheable_input_tokens_total": ("Input of calls that report cache reads.", ROUTE),
    "observed_cache_read_tokens_total": ("Input read from the cache.", ROUTE),
    "observed_cache_write_tokens_total": ("Input written to the cache.", ROUTE),
    "observed_cost_usd_total": ("US dollars, for the calls that have a price.", ROUTE),
    "observed_unpriced_calls_total": (
        "Calls that the dollars leave out, for want of a price or usage.",
        ROUTE,
    ),
    "observed_lost_tokens_total": ("Tokens that the cache could have served and did not.", (*ROUTE, "cause")),
    "observed_lost_usd_total": ("What those tokens cost above their cached price.", (*ROUTE, "cause")),
}
_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "web_searches",
)
_PRICING = ("response_model", "price_model", "price_factor", *PRICES)
COLUMNS = {
    "calls": ["time", *ROUTE, "error", *_PRICING, *_COUNTS],
    "cache_calls": ["time", *ROUTE, "cause", "lost_tokens", "saving_per_million"],
}
Change = tuple[str, tuple[str, ...], float]


class CallMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._counters = {
            name: Counter(name, text, labels, namespace="lanescope", registry=registry)
            for name, (text, labels) in FAMILIES.items()
        }
        self._values: dict[str, set[str]] = {label: set() for label in ROUTE}
        self._pending: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)

    def count(self, changes: Iterable[Change]) -> None:
        for name, labels, amount in changes:
            self._pending[name, (*map(self._capped, ROUTE, labels), *labels[len(ROUTE) :])] += amount
        for (name, labels), amount in self._pending.items():
            if amount >= 0:
                self._counters[name].labels(*labels).inc(amount)
                self._pending[name, labels] = 0

    def _capped(self, label: str, value: str) -> str:
        if len(known := self._values[label]) < MAX_LABEL_VALUES:
            known.add(value)
        return value if value in known else "other"


def changes(table: str, rows: pa.Table, sign: int, models: Models) -> list[Change]:
    """What these rows of a derived table add to each series or, with a `sign` of -1, take from it."""
    found = _calls(rows, models) if table == "calls" else _misses(rows)
    return [(name, labels, sign * amount) for name, labels, amount in found]


def _calls(rows: pa.Table, models: Models) -> Iterator[Change]:
    # Cost is linear in the counts, so calls at one price are added up first.
    known = {f"has_{name}": rows[name].is_valid() for name in _COUNTS[:3]}
    keys = [*ROUTE, "error", *_PRICING]
    groups = pa.table({**{name: rows[name] for name in (*keys, *_COUNTS)}, **known}).group_by([*keys, *known])
    for row in groups.aggregate([*((name, "sum") for name in _COUNTS), ([], "count_all")]).to_pylist():
        route = _route(row)
        counts = Counts(*(row[f"{name}_sum"] or 0 for name in _COUNTS))
        outcome = "ok" if not row["error"] else row["error"] if row["error"] in OUTCOMES else "error"
        # Every outcome starts at zero, or increase() would miss the first overflow.
        yield from (
            ("observed_calls_total", (*route, each), row["count_all"] * (each == outcome))
            for each in OUTCOMES
        )
        yield "observed_input_tokens_total", route, counts.input
        yield "observed_output_tokens_total", route, counts.output
        yield "observed_cacheable_input_tokens_total", route, counts.input * row["has_cache_read_tokens"]
        yield "observed_cache_read_tokens_total", route, counts.read
        yield "observed_cache_write_tokens_total", route, counts.written
        name = (
            row["response_model"]
            if row["response_model"] in models.prices
            else row["price_model"] or row["model"]
        )
        rates = rates_of(models, name, row["price_factor"], tuple(row[price] for price in PRICES))
        priced = rates and row["has_input_tokens"] and (row["has_output_tokens"] or row["error"])
        yield "observed_cost_usd_total", route, cost(counts, rates) if rates and priced else 0
        yield "observed_unpriced_calls_total", route, 0 if priced else row["count_all"]


def _misses(rows: pa.Table) -> Iterator[Change]:
    for row in (
        rows.group_by([*ROUTE, "cause", "saving_per_million"]).aggregate([("lost_tokens", "sum")]).to_pylist()
    ):
        if tokens := row["lost_tokens_sum"]:
            labels = (*_route(row), row["cause"])
            yield "observed_lost_tokens_total", labels, tokens
            yield "observed_lost_usd_total", labels, tokens * (row["saving_per_million"] or 0) / 1e6


def _route(row: dict[str, Any]) -> tuple[str, ...]:
    return tuple((row[label] or "unknown")[:200] for label in ROUTE)
