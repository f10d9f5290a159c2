"""Updates the Prometheus metrics from records. The application and the collector both do so, so the names agree."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Histogram

from lanescope.host import forks
from lanescope.telemetry.families import ALLOCATION_FAMILIES, BY_ROUTE, FAMILIES, SHADOW_PREFIX, Family
from lanescope.telemetry.records import (
    UNCHANGED,
    AllocationRecord,
    CallRecord,
    Record,
    SpendRecord,
    printable,
    split_drop,
)
from lanescope.telemetry.tenants import TenantGauge
from lanescope.vocabulary import ALLOCATION_ERRORS, LANES, REASONS

# A label whose values come from the application keeps this many. Later values become "other".
MAX_LABEL_VALUES = 20
MAX_LABEL_LENGTH = 200
RESERVES = ("output", "protocol", "safety")
HOLD_OUTCOMES = ("settled", "refused", "unmetered")
RELOAD_ERRORS = "lanescope_reload_errors_total"
RELOAD_ERRORS_HELP = "Broken edits of a rollout or policy file, which left the last good state in force."
Exemplar = dict[str, str]
# A series is looked up by its metric's name, and then by a tuple of label values.
SeriesByMetric = Mapping[str, dict[tuple[str, ...], Any]]


# A fork waits for this lock, because it could otherwise leave prometheus-client's own locks held.
_UPDATE_LOCK = forks.ForkBlockingLock()


class _Series(dict[tuple[str, ...], Any]):
    """Caches one metric's series by label values, because `labels()` is too slow to call on every use."""

    def __init__(self, metric: Counter | Histogram) -> None:
        self._metric = metric

    def __missing__(self, values: tuple[str, ...]) -> Any:
        return self.start(*values)

    def start(self, *values: str) -> Any:
        """Return the series with these label values. A new one is exported from now on, starting at zero."""
        return self.setdefault(values, self._metric.labels(*values))


class _PendingCount:
    """Adds up a batch's increments to one counter series, without the real counter's lock and checks."""

    __slots__ = ("amount", "exemplar")

    def __init__(self) -> None:
        self.amount = 0
        self.exemplar = Exemplar()

    def inc(self, amount: int = 1, exemplar: Exemplar | None = None) -> None:
        self.amount += amount
        if exemplar:
            self.exemplar = exemplar


class Metrics:
    """The metrics in one registry. Get them with `Metrics.of`.

    To bound the number of series, each label in `BY_ROUTE` has at most `MAX_LABEL_VALUES` values besides "other".
    """

    _by_registry: ClassVar["WeakKeyDictionary[CollectorRegistry, Metrics]"] = WeakKeyDictionary()
    _lock = forks.Lock()

    @classmethod
    def of(cls, registry: CollectorRegistry) -> "Metrics":
        """Return the registry's metrics. A registry accepts each name once, so all its users share one set."""
        with cls._lock:
            if registry not in cls._by_registry:
                cls._by_registry[registry] = cls(registry)
            return cls._by_registry[registry]

    def __init__(self, registry: CollectorRegistry) -> None:
        self._series = {name: _Series(_register(name, family, registry)) for name, family in FAMILIES.items()}
        self._label_values: dict[str, set[str]] = {label: set() for label in BY_ROUTE}
        self._tenants = TenantGauge(registry)
        self._reload_errors = Counter(RELOAD_ERRORS, RELOAD_ERRORS_HELP, registry=registry)
        self._started_releases: set[tuple[str, bool]] = set()
        for scope in ("run", "tenant"):
            self._series["budget_overshoots_total"].start(scope)
            for outcome in HOLD_OUTCOMES:
                self._series["budget_holds_total"].start(scope, outcome)

    def count_reload_error(self) -> None:
        with _UPDATE_LOCK:
            self._reload_errors.inc()

    def release_label(self, name: str | None, *, shadow: bool) -> str:
        """Return the label value for a policy release, and start its series if it is new."""
        release = self._label_value("policy_release", name)
        if (release, shadow) not in self._started_releases:
            self._started_releases.add((release, shadow))
            self._start_series(release, shadow=shadow)
        return release

    def _start_series(self, release: str, *, shadow: bool) -> None:
        """Export a release's counters at zero. Otherwise PromQL's increase() would miss their first event."""
        prefix = SHADOW_PREFIX if shadow else ""

        def start(name: str, *other_labels: str) -> None:
            self._series[prefix + name].start(release, *other_labels)

        for name in ("allocations_total", "repairs_total", "cleared_total", "cleared_tokens_total"):
            start(name)
        for code in ALLOCATION_ERRORS:
            start("allocation_errors_total", code)
        if not shadow:
            for reserve in RESERVES:
                start("reserve_exhausted_total", reserve)
        for lane in LANES:
            for name in (
                "candidates_total",
                "selections_total",
                "selected_tokens_total",
                "lane_starved_total",
            ):
                start(name, lane)
            for reason in REASONS:
                start("drops_total", lane, reason)
                start("dropped_tokens_total", lane, reason)

    def _label_value(self, label: str, value: str | None, most_values: int = MAX_LABEL_VALUES) -> str:
        """Return the value made safe for a label, or "other" if the label has `most_values` already."""
        known = self._label_values[label]
        if value in known:
            return value
        value = value or "unknown"
        value = printable(value[:MAX_LABEL_LENGTH])
        if value not in known:
            with self._lock:
                if len(known) >= most_values:
                    return "other"
                known.add(value)
        return value

    def observe(self, record: Record, seconds: float, trace_id: str | None) -> None:
        """Update the metrics for one record. `seconds` is how long an allocation took."""
        with _UPDATE_LOCK:
            self._observe(self._series, record, seconds, trace_id)

    def observe_all(self, events: Iterable[tuple[Record, float, str]]) -> None:
        """Do what `observe` does for many records, but update each counter only once."""
        pending: SeriesByMetric = {
            name: defaultdict(_PendingCount) for name, family in FAMILIES.items() if not family.buckets
        }
        # Counters are buffered in `pending`. Histograms are updated directly.
        series: SeriesByMetric = {**self._series, **pending}
        with _UPDATE_LOCK:
            for record, seconds, trace_id in events:
                self._observe(series, record, seconds, trace_id)
            for name, totals in pending.items():
                for labels, total in totals.items():
                    self._series[name][labels].inc(total.amount, total.exemplar)

    def _observe(self, series: SeriesByMetric, record: Record, seconds: float, trace_id: str | None) -> None:
        exemplar = {"trace_id": trace_id} if trace_id else None
        if isinstance(record, AllocationRecord | CallRecord) and record.arm:
            self._observe_arm(series, record)
        if isinstance(record, AllocationRecord):
            if record.shadow:
                series = _shadow_series(series)
            self._observe_allocation(series, record, seconds, exemplar)
        elif isinstance(record, CallRecord):
            self._observe_call(series, record, exemplar)
        elif isinstance(record, SpendRecord):
            self._tenants.observe(record)
            _observe_hold(series, record, exemplar)

    def _observe_arm(self, series: SeriesByMetric, record: AllocationRecord | CallRecord) -> None:
        arm = (self._label_value("policy_release", record.candidate_release), str(record.arm))
        if isinstance(record, CallRecord):
            has_failed = record.error not in (None, "cancelled")
        else:
            has_failed = record.error is not None and not record.shadow
            is_new_request = not record.supersedes and not record.beside_live
            series["rollout_requests_total"][arm].inc(int(is_new_request))
        # Adding zero exports the series, so that increase() sees its first failure.
        series["rollout_failures_total"][arm].inc(int(has_failed))

    def _observe_allocation(
        self, series: SeriesByMetric, record: AllocationRecord, seconds: float, exemplar: Exemplar | None
    ) -> None:
        release = self.release_label(record.policy_release, shadow=record.shadow)
        if record.error in ALLOCATION_ERRORS:
            series["allocation_errors_total"][release, record.error].inc(1, exemplar)
        is_repair = bool(record.supersedes)
        dropped: dict[str, int] = dict.fromkeys(LANES, 0)
        for lane, reason, count, tokens in map(split_drop, record.drops):
            # A repair repeats the drops of the allocation that it replaces, which are already counted.
            if not is_repair or reason == "preflight_repair":
                dropped[lane] += count
                series["drops_total"][release, lane, reason].inc(count)
                series["dropped_tokens_total"][release, lane, reason].inc(tokens)
        if is_repair:
            if not record.error:
                series["repairs_total"][release,].inc()
            return
        series["allocations_total"][release,].inc()
        if record.cleared_candidates:
            series["cleared_total"][release,].inc(record.cleared_candidates)
            series["cleared_tokens_total"][release,].inc(record.cleared_tokens)
        series["allocation_duration_seconds"][release,].observe(seconds)
        if not (record.lane_candidates and record.lane_selected_tokens):
            # A failed allocation has no lane totals.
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
        remaining = (record.input_capacity or 0) - (record.selected_tokens or 0)
        series["remaining_tokens"][release,].observe(remaining)
        series["stable_prefix_tokens"][release,].observe(record.stable_prefix_tokens or 0)

    def _observe_call(self, series: SeriesByMetric, call: CallRecord, exemplar: Exemplar | None) -> None:
        if call.shadow and call.arm:
            # Under the candidate's name, these calls would be mixed up with those that it was applied to.
            release = self._label_value("policy_release", UNCHANGED)
        else:
            release = self.release_label(call.policy_release, shadow=call.shadow)
        most_values = label_room(call.error)
        route = (
            release,
            self._label_value("provider", call.provider, most_values),
            self._label_value("model", call.model, most_values),
        )
        if not call.error:
            outcome = "ok"
        elif call.error == "context_overflow":
            outcome = "context_overflow"
        else:
            outcome = "error"
        series["calls_total"][*route, outcome].inc()
        _observe_usage(series, route, call)
        # A shadowed call happened, but its policy's prediction and reserves were not in force.
        if not call.shadow:
            _observe_output_reserve(series, release, call, exemplar)
            _observe_token_error(series, route, call, exemplar)


def label_room(error: str | None) -> int:
    """Return how many values a label may have for a call with this error to add another.

    A refused call may have a mistyped model, and those must leave room for the real ones.
    """
    return MAX_LABEL_VALUES if error in (None, "context_overflow") else MAX_LABEL_VALUES // 4


def _observe_hold(series: SeriesByMetric, record: SpendRecord, exemplar: Exemplar | None) -> None:
    if not record.scope or not record.outcome or record.outcome not in HOLD_OUTCOMES:
        return
    series["budget_holds_total"][record.scope, record.outcome].inc(1, exemplar)
    if (record.used or 0) > (record.held or 0):
        series["budget_overshoots_total"][record.scope,].inc()


def _observe_usage(series: SeriesByMetric, route: tuple[str, ...], call: CallRecord) -> None:
    """Count the tokens that the provider reported."""
    if call.output_tokens is not None:
        series["output_tokens_total"][route].inc(call.output_tokens)
    if call.input_tokens is None:
        return
    series["input_tokens_total"][route].inc(call.input_tokens)
    if call.cache_write_tokens:
        series["cache_write_tokens_total"][route].inc(call.cache_write_tokens)
    if call.cache_read_tokens is None:
        return
    # A shadowed call was sent as it was given, so its policy's prefix says nothing of it.
    prefix_tokens = 0 if call.shadow else call.stable_prefix_tokens or 0
    series["cacheable_input_tokens_total"][route].inc(call.input_tokens)
    series["cache_read_tokens_total"][route].inc(call.cache_read_tokens)
    series["prefix_sent_tokens_total"][route].inc(prefix_tokens)
    series["prefix_hit_tokens_total"][route].inc(min(prefix_tokens, call.cache_read_tokens))


def _observe_output_reserve(
    series: SeriesByMetric, release: str, call: CallRecord, exemplar: Exemplar | None
) -> None:
    if call.output_tokens is None:
        return
    _observe_reserve(
        series,
        release,
        "output",
        used=call.output_tokens,
        size=call.output_cap,
        ran_out=call.output_truncated,
        exemplar=exemplar,
    )


def _observe_token_error(
    series: SeriesByMetric, route: tuple[str, ...], call: CallRecord, exemplar: Exemplar | None
) -> None:
    """Compare the provider's input count with the prediction, and with the two reserves that cover the gap."""
    if call.input_tokens is None or call.selected_tokens is None:
        return
    if call.accumulated:
        # The provider added input of its own, as in a server tool loop, which no prediction covers.
        return
    release = route[0]
    # `correction` is what the calibrated counter has learned to add to the selected tokens.
    overhead_tokens = call.input_tokens - call.selected_tokens - (call.correction or 0)
    # The protocol reserve is meant to cover the overhead, and the safety reserve any undercount beyond that.
    undercount_tokens = overhead_tokens - (call.protocol_reserve or 0)
    counting = "estimate" if call.estimated else "exact"
    direction = "under" if undercount_tokens > 0 else "over"
    series["token_error_tokens"][*route, counting, direction].observe(abs(undercount_tokens), exemplar)
    has_learned_framing = (call.counter_release or "").startswith("calibrated")
    if not has_learned_framing:
        _observe_reserve(
            series,
            release,
            "protocol",
            used=max(0, overhead_tokens),
            size=call.protocol_reserve,
            ran_out=undercount_tokens > 0,
            exemplar=exemplar,
        )
    _observe_reserve(
        series,
        release,
        "safety",
        used=max(0, undercount_tokens),
        size=call.safety_reserve,
        ran_out=undercount_tokens > (call.safety_reserve or 0),
        exemplar=exemplar,
    )


def _register(name: str, family: Family, registry: CollectorRegistry) -> Counter | Histogram:
    if family.buckets:
        return Histogram(
            name, family.help, family.labels, namespace="lanescope", registry=registry, buckets=family.buckets
        )
    return Counter(name, family.help, family.labels, namespace="lanescope", registry=registry)


def _shadow_series(series: SeriesByMetric) -> SeriesByMetric:
    """Return the shadow version of each allocation metric, under the ordinary metric's name."""
    return {name: series[SHADOW_PREFIX + name] for name in ALLOCATION_FAMILIES}


def _observe_reserve(
    series: SeriesByMetric,
    release: str,
    name: str,
    *,
    used: int,
    size: int | None,
    ran_out: bool | None,
    exemplar: Exemplar | None,
) -> None:
    if size:
        series["reserve_use_ratio"][release, name].observe(used / size)
    if ran_out:
        series["reserve_exhausted_total"][release, name].inc(1, exemplar)
