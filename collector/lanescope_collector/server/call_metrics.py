"""Metrics of every call in the store, from any source. A call is counted once the deriver has written it.

A late span can reveal that a counted call was a duplicate. A Prometheus counter cannot decrease, so the excess is
subtracted from later calls.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from prometheus_client import CollectorRegistry, Counter

from lanescope.models.cost import Counts, cost
from lanescope.models.rules import Models
from lanescope.telemetry.metrics import label_room
from lanescope.telemetry.records import UNCHANGED
from lanescope_collector.calls.record import rates_of
from lanescope_collector.store.schema import PRICES

ROUTE = ("service", "provider", "model")
OUTCOMES = ("ok", "context_overflow", "error")
FAMILIES = {
    "observed_calls_total": ("Model calls, by outcome: ok, context_overflow or error.", (*ROUTE, "outcome")),
    "observed_input_tokens_total": ("Input tokens that the provider counted, or that were estimated.", ROUTE),
    "observed_output_tokens_total": (
        "Output tokens that the provider counted, or that were estimated.",
        ROUTE,
    ),
    "observed_cacheable_input_tokens_total": ("Input tokens of calls that report cache reads.", ROUTE),
    "observed_cache_read_tokens_total": ("Input tokens read from the cache.", ROUTE),
    "observed_cache_write_tokens_total": ("Input tokens written to the cache.", ROUTE),
    "observed_cost_usd_total": ("Cost in US dollars of the calls that have a price.", ROUTE),
    "observed_release_cost_usd_total": (
        "The same cost by the policy release that was enforced, or `unchanged` if none was.",
        (*ROUTE, "policy_release"),
    ),
    "observed_unpriced_calls_total": (
        "Calls left out of the cost because their price or usage is unknown.",
        ROUTE,
    ),
    "observed_lost_tokens_total": ("Tokens that the cache could have served and did not.", (*ROUTE, "cause")),
    "observed_lost_usd_total": (
        "Extra cost in US dollars of the lost tokens, compared with reading them from the cache.",
        (*ROUTE, "cause"),
    ),
}
_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "web_searches",
)
_ESTIMATES = ("estimated_input_tokens", "estimated_output_tokens")
_SURCHARGES = ("input_surcharge_usd", "output_surcharge_usd")
_PRICING = ("response_model", "price_model", "price_factor", *PRICES)
COLUMNS = {
    "calls": [
        "time",
        *ROUTE,
        "error",
        "policy_release",
        "shadow",
        *_PRICING,
        *_COUNTS,
        *_ESTIMATES,
        *_SURCHARGES,
    ],
    "cache_calls": ["time", *ROUTE, "cause", "lost_tokens", "saving_per_million"],
}
_MAX_LABEL_LENGTH = 200


class MetricChange(NamedTuple):
    """An amount to add to one series. Its labels begin with those in ROUTE."""

    metric: str
    labels: tuple[str, ...]
    amount: float
    error: str | None = None  # That of the calls behind it.


class CallMetrics:
    """The counters in FAMILIES. A series' negative balance stays pending until later changes outweigh it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._counters = {
            name: Counter(name, text, labels, namespace="lanescope", registry=registry)
            for name, (text, labels) in FAMILIES.items()
        }
        self._values: dict[str, set[str]] = {label: set() for label in (*ROUTE, "policy_release")}
        self._pending: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)

    def count(self, changes: Iterable[MetricChange]) -> None:
        for name, labels, amount, error in changes:
            _, label_names = FAMILIES[name]
            named = zip(label_names, labels, strict=True)
            self._pending[name, tuple(self._capped(label, value, error) for label, value in named)] += amount
        for (name, labels), amount in self._pending.items():
            if amount >= 0:
                self._counters[name].labels(*labels).inc(amount)
                self._pending[name, labels] = 0

    def _capped(self, label: str, value: str, error: str | None) -> str:
        """Return the label's value, or "other" if it is new and the label already has too many values."""
        known = self._values.get(label)
        if known is None:
            return value  # Its values are a fixed set.
        if len(known) < label_room(error):
            known.add(value)
        return value if value in known else "other"


def changes(table: str, rows: pa.Table, sign: int, models: Models) -> list[MetricChange]:
    """Return what these rows of a derived table add to each series. A `sign` of -1 subtracts them instead."""
    found = _calls(rows, models) if table == "calls" else _misses(rows)
    return [change._replace(amount=sign * change.amount) for change in found]


def _calls(rows: pa.Table, models: Models) -> Iterator[MetricChange]:
    for group in _sum_by_price(rows):
        for change in _group_changes(group, models):
            yield change._replace(error=group["error"])


def _group_changes(group: dict[str, Any], models: Models) -> Iterator[MetricChange]:
    route = _route(group)
    calls = group["count_all"]
    counts = Counts(*(group[f"{name}_sum"] or 0 for name in _COUNTS))
    actual_outcome = _outcome(group["error"])
    # Every outcome starts at zero, or increase() would miss the first overflow.
    for outcome in OUTCOMES:
        yield MetricChange(
            "observed_calls_total", (*route, outcome), calls if outcome == actual_outcome else 0
        )
    cacheable_tokens = counts.input if group["has_cache_read_tokens"] else 0
    yield MetricChange("observed_input_tokens_total", route, counts.input)
    yield MetricChange("observed_output_tokens_total", route, counts.output)
    yield MetricChange("observed_cacheable_input_tokens_total", route, cacheable_tokens)
    yield MetricChange("observed_cache_read_tokens_total", route, counts.read)
    yield MetricChange("observed_cache_write_tokens_total", route, counts.written)
    dollars = _cost_usd(group, counts, models)
    yield MetricChange("observed_cost_usd_total", route, dollars or 0)
    release = UNCHANGED if group["shadow"] else group["policy_release"] or UNCHANGED
    yield MetricChange("observed_release_cost_usd_total", (*route, release[:_MAX_LABEL_LENGTH]), dollars or 0)
    yield MetricChange("observed_unpriced_calls_total", route, calls if dollars is None else 0)


def _sum_by_price(rows: pa.Table) -> list[dict[str, Any]]:
    """Add up the calls that share labels and prices. Cost is linear in the counts, so each group is priced once."""
    keys = [*ROUTE, "error", "policy_release", "shadow", *_PRICING]
    columns = {name: rows[name] for name in (*keys, *_COUNTS, *_SURCHARGES)}
    for name in ("input_tokens", "output_tokens"):
        columns[name] = pc.coalesce(rows[name], rows[f"estimated_{name}"])
    for name in ("input_tokens", "output_tokens", "cache_read_tokens"):
        columns[f"has_{name}"] = columns[name].is_valid()
        keys.append(f"has_{name}")
    sums = [(name, "sum") for name in (*_COUNTS, *_SURCHARGES)]
    groups = pa.table(columns).group_by(keys).aggregate([*sums, ([], "count_all")])
    return list(groups.to_pylist())


def _outcome(error: str | None) -> str:
    if not error:
        return "ok"
    return error if error in OUTCOMES else "error"


def _cost_usd(group: dict[str, Any], counts: Counts, models: Models) -> float | None:
    """Return the cost of a group of calls, or None if their price or usage is unknown."""
    model = group["price_model"] or group["model"]
    if group["response_model"] in models.prices:
        model = group["response_model"]
    list_prices = tuple(group[price] for price in PRICES)
    rates = rates_of(models, model, group["price_factor"], list_prices)
    # A failed call can be priced without a count of its output.
    has_usage = group["has_input_tokens"] and (group["has_output_tokens"] or group["error"])
    if not rates or not has_usage:
        return None
    surcharge = sum(group[f"{name}_sum"] or 0 for name in _SURCHARGES)
    return float(cost(counts, rates) + surcharge)


def _misses(rows: pa.Table) -> Iterator[MetricChange]:
    groups = rows.group_by([*ROUTE, "cause", "saving_per_million"]).aggregate([("lost_tokens", "sum")])
    for group in groups.to_pylist():
        if tokens := group["lost_tokens_sum"]:
            labels = (*_route(group), group["cause"])
            saving_per_million = group["saving_per_million"] or 0
            yield MetricChange("observed_lost_tokens_total", labels, tokens)
            yield MetricChange("observed_lost_usd_total", labels, tokens * saving_per_million / 1e6)


def _route(row: dict[str, Any]) -> tuple[str, ...]:
    """Return the row's service, provider and model, as label values."""
    return tuple((row[label] or "unknown")[:_MAX_LABEL_LENGTH] for label in ROUTE)
