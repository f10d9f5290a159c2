"""Prometheus metrics. The application and the collector both feed them records, so the names agree."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Histogram

from lanescope.host import forks
from lanescope.telemetry.records import (
    AllocationRecord,
    CallRecord,
    Record,
    SpendRecord,
    printable,
    split_drop,
)
from lanescope.vocabulary import ALLOCATION_ERRORS, LANES, REASONS

MAX_LABEL_VALUES = 20  # For each open label. Later values become "other".
TOKENS = (0, 16, 64, 256, 1024, 4096, 16384, 65536, 262144, 1048576)
RATIOS = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 1.5, 2.0)
SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0)
RELEASE = ("policy_release",)
LANE = (*RELEASE, "lane")
ROUTE = (*RELEASE, "provider", "model")
RESERVES = ("output", "protocol", "safety")
SHADOW = "shadow_"
Exemplar = dict[str, str]
Families = dict[str, dict[tuple[str, ...], Any]]  # Each one's children, by label values.

# Name: help, labels and, for a histogram, buckets.
Family = tuple[str, tuple[str, ...], tuple[float, ...] | None]
_OF_ALLOCATIONS: dict[str, Family] = {
    "allocations_total": ("Allocations, failed ones included. A repair is not counted again.", RELEASE, None),
    "allocation_errors_total": ("Failed allocations, such as required overflow.", (*RELEASE, "code"), None),
    "repairs_total": ("Preflight repairs.", RELEASE, None),
    "candidates_total": ("Candidates offered.", LANE, None),
    "selections_total": ("Candidates selected, before any repair.", LANE, None),
    "drops_total": ("Candidates dropped.", (*LANE, "reason"), None),
    "dropped_tokens_total": ("Tokens of dropped candidates.", (*LANE, "reason"), None),
    "cleared_total": ("Messages that were sent with a note in place of their results.", RELEASE, None),
    "cleared_tokens_total": ("Tokens that clearing saved, on every call that it saved them.", RELEASE, None),
    "selected_tokens_total": ("Tokens selected, before any repair.", LANE, None),
    "lane_starved_total": ("Allocations in which the lane starved.", LANE, None),
    "allocation_duration_seconds": ("Time to allocate.", RELEASE, SECONDS),
    "remaining_tokens": ("Input capacity left unused.", RELEASE, TOKENS),
    "stable_prefix_tokens": ("Length of the stable prefix.", RELEASE, TOKENS),
}
FAMILIES: dict[str, Family] = {
    **_OF_ALLOCATIONS,
    **{
        SHADOW + name: (f"`lanescope_{name}`, for policies in shadow.", labels, buckets)
        for name, (_, labels, buckets) in _OF_ALLOCATIONS.items()
    },
    "calls_total": ("Model calls, by outcome: ok, context_overflow or error.", (*ROUTE, "outcome"), None),
    "input_tokens_total": ("Input that the provider counted.", ROUTE, None),
    "output_tokens_total": ("Output that the provider counted.", ROUTE, None),
    "cacheable_input_tokens_total": ("Input of calls that report cache reads.", ROUTE, None),
    "cache_read_tokens_total": ("Input read from the cache.", ROUTE, None),
    "cache_write_tokens_total": ("Input written to the cache.", ROUTE, None),
    "prefix_sent_tokens_total": ("Stable prefix of calls that report cache reads.", ROUTE, None),
    "prefix_hit_tokens_total": ("Stable prefix covered by cache reads.", ROUTE, None),
    "token_error_tokens": (
        "Distance of the provider's input count from the prediction. Direction `under` eats the safety reserve.",
        (*ROUTE, "counting", "direction"),
        TOKENS,
    ),
    "reserve_use_ratio": ("Share of a reserve that a call used.", (*RELEASE, "reserve"), RATIOS),
    "reserve_exhausted_total": ("Calls in which a reserve ran out.", (*RELEASE, "reserve"), None),
    "budget_holds_total": ("Holds on a budget: settled, refused or unmetered.", ("scope", "outcome"), None),
    "budget_overshoots_total": ("Holds that were charged more than they held.", ("scope",), None),
}


_UPDATING = forks.QuietLock()  # prometheus-client has locks of its own, which a fork could leave held.


class _Series(dict[tuple[str, ...], Any]):
    """A metric's children by label values, without the cost of `labels()` on every use."""

    def __init__(self, metric: Counter | Histogram) -> None:
        self._metric = metric

    def __missing__(self, values: tuple[str, ...]) -> Any:
        return self.setdefault(values, self._metric.labels(*values))


class _Sum:
    """Stands in for a counter's child, without its lock and checks."""

    __slots__ = ("amount", "exemplar")

    def __init__(self) -> None:
        self.amount = 0
        self.exemplar = Exemplar()

    def inc(self, amount: int = 1, exemplar: Exemplar | None = None) -> None:
        self.amount += amount
        if exemplar:
            self.exemplar = exemplar


class Metrics:
    _by_registry: ClassVar["WeakKeyDictionary[CollectorRegistry, Metrics]"] = WeakKeyDictionary()
    _lock = forks.Lock()

    @classmethod
    def of(cls, registry: CollectorRegistry) -> "Metrics":
        """A registry takes each name once, so all its users share one set."""
        with cls._lock:
            if registry not in cls._by_registry:
                cls._by_registry[registry] = cls(registry)
            return cls._by_registry[registry]

    def __init__(self, registry: CollectorRegistry) -> None:
        self._series: Families = {}
        for name, (text, labels, buckets) in FAMILIES.items():
            common: dict[str, Any] = {"namespace": "lanescope", "registry": registry}
            metric = Histogram(name, text, labels, buckets=buckets, **common) if buckets else None
            self._series[name] = _Series(metric or Counter(name, text, labels, **common))
        self._values: dict[str, set[str]] = {label: set() for label in ROUTE}
        self._started: set[tuple[str, bool]] = set()
        for scope in ("run", "tenant"):
            self._series["budget_overshoots_total"][scope,]
            for outcome in ("settled", "refused", "unmetered"):
                self._series["budget_holds_total"][scope, outcome]

    def release(self, name: str | None, *, shadow: bool) -> str:
        """The label for a release. Its series start at zero, or increase() would miss their first event."""
        release = self._capped("policy_release", name)
        if (release, shadow) not in self._started:
            self._started.add((release, shadow))
            series = _in_shadow(self._series) if shadow else self._series
            for family in ("allocations_total", "repairs_total", "cleared_total", "cleared_tokens_total"):
                series[family][release,]
            for code in ALLOCATION_ERRORS:
                series["allocation_errors_total"][release, code]
            for reserve in () if shadow else RESERVES:
                series["reserve_exhausted_total"][release, reserve]
            for lane in LANES:
                for family in (
                    "candidates_total",
                    "selections_total",
                    "selected_tokens_total",
                    "lane_starved_total",
                ):
                    series[family][release, lane]
                for reason in REASONS:
                    series["drops_total"][release, lane, reason]
                    series["dropped_tokens_total"][release, lane, reason]
        return release

    def _capped(self, label: str, value: str | None) -> str:
        if value in self._values[label]:
            return value
        value = printable((value or "unknown")[:200])
        known = self._values[label]
        if value not in known:
            with self._lock:
                if len(known) >= MAX_LABEL_VALUES:
                    return "other"
                known.add(value)
        return value

    def observe(self, record: Record, seconds: float, trace_id: str | None) -> None:
        with _UPDATING:
            self._observe(self._series, record, seconds, trace_id)

    def observe_all(self, events: Iterable[tuple[Record, float, str]]) -> None:
        """The same, with each counter updated once."""
        sums: Families = {name: defaultdict(_Sum) for name, (*_, buckets) in FAMILIES.items() if not buckets}
        series = self._series | sums
        with _UPDATING:
            for record, seconds, trace_id in events:
                self._observe(series, record, seconds, trace_id)
            for name, children in sums.items():
                for labels, total in children.items():
                    self._series[name][labels].inc(total.amount, total.exemplar)

    def _observe(self, series: Families, record: Record, seconds: float, trace_id: str | None) -> None:
        exemplar = {"trace_id": trace_id} if trace_id else None
        if isinstance(record, AllocationRecord):
            self._allocation(_in_shadow(series) if record.shadow else series, record, seconds, exemplar)
        elif isinstance(record, CallRecord):
            self._call(series, record, exemplar)
        elif isinstance(record, SpendRecord) and record.scope and record.outcome:
            series["budget_holds_total"][record.scope, record.outcome].inc(1, exemplar)
            if (record.used or 0) > (record.held or 0):
                series["budget_overshoots_total"][record.scope,].inc()

    def _allocation(
        self, series: Families, record: AllocationRecord, seconds: float, exemplar: Exemplar | None
    ) -> None:
        release = self.release(record.policy_release, shadow=record.shadow)
        if record.error in ALLOCATION_ERRORS:
            series["allocation_errors_total"][release, record.error].inc(1, exemplar)
        dropped = dict.fromkeys(LANES, 0)
        for lane, reason, count, tokens in map(split_drop, record.drops):
            if not record.supersedes or reason == "preflight_repair":
                dropped[lane] += count  # type: ignore[index]
                series["drops_total"][release, lane, reason].inc(count)
                series["dropped_tokens_total"][release, lane, reason].inc(tokens)
        if record.supersedes:
            series["repairs_total"][release,].inc(0 if record.error else 1)
            return
        series["allocations_total"][release,].inc()
        if record.cleared_candidates:
            series["cleared_total"][release,].inc(record.cleared_candidates)
            series["cleared_tokens_total"][release,].inc(record.cleared_tokens)
        series["allocation_duration_seconds"][release,].observe(seconds)
        if not (record.lane_candidates and record.lane_selected_tokens):
            return
        for lane, count, tokens in zip(
            LANES, record.lane_candidates, record.lane_selected_tokens, strict=True
        ):
            if count:
                series["candidates_total"][release, lane].inc(count)
                series["selections_total"][release, lane].inc(max(0, count - dropped[lane]))
                series["selected_tokens_total"][release, lane].inc(tokens)
            if lane in record.starved:
                series["lane_starved_total"][release, lane].inc(1, exemplar)
        series["remaining_tokens"][release,].observe(
            (record.input_capacity or 0) - (record.selected_tokens or 0)
        )
        series["stable_prefix_tokens"][release,].observe(record.stable_prefix_tokens or 0)

    def _call(self, series: Families, call: CallRecord, exemplar: Exemplar | None) -> None:
        release = self.release(call.policy_release, shadow=call.shadow)
        route = (release, self._capped("provider", call.provider), self._capped("model", call.model))
        outcome = "ok" if not call.error else call.error if call.error == "context_overflow" else "error"
        series["calls_total"][*route, outcome].inc()
        if call.output_tokens is not None:
            series["output_tokens_total"][route].inc(call.output_tokens)
        # A shadowed call happened, but its policy's reserves and prefix were not in force.
        if call.output_tokens is not None and not call.shadow:
            _reserve(
                series,
                release,
                "output",
                call.output_tokens,
                call.output_cap,
                call.output_truncated,
                exemplar,
            )
        if call.input_tokens is None:
            return
        series["input_tokens_total"][route].inc(call.input_tokens)
        if call.cache_write_tokens:
            series["cache_write_tokens_total"][route].inc(call.cache_write_tokens)
        if call.cache_read_tokens is not None:
            prefix = 0 if call.shadow else call.stable_prefix_tokens or 0
            series["cacheable_input_tokens_total"][route].inc(call.input_tokens)
            series["cache_read_tokens_total"][route].inc(call.cache_read_tokens)
            series["prefix_sent_tokens_total"][route].inc(prefix)
            series["prefix_hit_tokens_total"][route].inc(min(prefix, call.cache_read_tokens))
        if call.shadow or call.accumulated or call.selected_tokens is None:
            return
        framing = call.input_tokens - call.selected_tokens - (call.correction or 0)
        error = framing - (call.protocol_reserve or 0)
        labels = (*route, "estimate" if call.estimated else "exact", "under" if error > 0 else "over")
        series["token_error_tokens"][labels].observe(abs(error), exemplar)
        _reserve(series, release, "protocol", max(0, framing), call.protocol_reserve, error > 0, exemplar)
        past_safety = error > (call.safety_reserve or 0)
        _reserve(series, release, "safety", max(0, error), call.safety_reserve, past_safety, exemplar)


def _in_shadow(series: Families) -> Families:
    return {name: series[SHADOW + name] for name in _OF_ALLOCATIONS}


def _reserve(
    series: Families,
    release: str,
    name: str,
    used: int,
    size: int | None,
    ran_out: bool | None,
    exemplar: object,
) -> None:
    if size:
        series["reserve_use_ratio"][release, name].observe(used / size)
    if ran_out:
        series["reserve_exhausted_total"][release, name].inc(1, exemplar)
