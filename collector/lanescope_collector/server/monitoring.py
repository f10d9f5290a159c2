"""The collector's /metrics: its own health, and the applications' metrics rebuilt from their spans."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lanescope.telemetry.metrics import Metrics
from lanescope_collector.server.call_metrics import CallMetrics
from lanescope_collector.server.counting import CallCounter
from lanescope_collector.server.decoding import SpanBatch
from lanescope_collector.server.periodic import PeriodicTask
from lanescope_collector.server.upkeep_events import DiskUsage, TaskFailed, UpkeepEvent
from lanescope_collector.store.store import Store

REQUEST_OUTCOMES = ("ok", "invalid", "too_large", "unauthorized", "unavailable")
MAX_NAMED_FAULTS = 10
_log = logging.getLogger("lanescope")


class Monitoring:
    """Holds the collector's metrics, and the latest damage report for /healthz."""

    def __init__(self, *, span_metrics: bool = True) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._span_metrics = Metrics.of(self.registry) if span_metrics else None
        self._calls = CallMetrics(self.registry) if span_metrics else None

        def metric_name(name: str) -> str:
            return f"lanescope_collector_{name}"

        registry = self.registry
        self.requests = Counter(
            metric_name("requests"), "OTLP requests, by outcome.", ["outcome"], registry=registry
        )
        self._spans = Counter(
            metric_name("spans"),
            "Spans received, by outcome: stored, duplicate or rejected.",
            ["outcome"],
            registry=registry,
        )
        self.commit_failures = Counter(
            metric_name("commit_failures"), "Commits that failed.", registry=registry
        )
        self._upkeep_failures = Counter(
            metric_name("upkeep_failures"), "Failed runs of background maintenance.", registry=registry
        )
        self.queued_bytes = Gauge(
            metric_name("queued_bytes"), "Request bytes held in memory.", registry=registry
        )
        self._live_files = Gauge(
            metric_name("live_files"), "Parquet files in the current snapshot.", registry=registry
        )
        self._free_bytes = Gauge(
            metric_name("disk_free_bytes"), "Free space on the store's disk.", registry=registry
        )
        self.faults: list[str] = []
        self.fault_names: list[str] = []
        damaged = Gauge(metric_name("damaged_files"), "Damaged files in the store.", registry=registry)
        damaged.set_function(lambda: len(self.faults))
        self._damaged_file_info = Gauge(
            metric_name("damaged_file_info"),
            "The names of the first 10 damaged files.",
            ["file"],
            registry=registry,
        )
        self.commit_seconds = Histogram(
            metric_name("commit_duration_seconds"),
            "Time taken by each commit, in seconds.",
            registry=registry,
        )
        for outcome in REQUEST_OUTCOMES:
            self.requests.labels(outcome)
        for outcome in ("stored", "duplicate", "rejected"):
            self._spans.labels(outcome)

    def on_upkeep_event(self, event: UpkeepEvent) -> None:
        """Update the metrics with an event from upkeep."""
        if isinstance(event, TaskFailed):
            self._upkeep_failures.inc()
        elif isinstance(event, DiskUsage):
            self._free_bytes.set(math.inf if event.free_bytes is None else event.free_bytes)
            self._live_files.set(event.live_files)
        else:
            self._record_damage(event.faults, event.root)

    @contextmanager
    def counting_calls(self, store: Store, *, is_collector: bool) -> Iterator[None]:
        """Count the store's calls into the metrics, in a background thread, for the duration of the block."""
        if self._calls is None:
            yield
            return
        # Everything that uses one Store shares its snapshots, and counting must not refresh the writer's.
        separate_store = Store(store.location.uri)
        with closing(CallCounter(separate_store, self._calls, is_collector=is_collector)) as counter:
            task = PeriodicTask(counter.count, self.on_upkeep_event, rest_factor=4)
            try:
                yield
            finally:
                task.stop()

    def _record_damage(self, faults: list[str], root: str) -> None:
        for fault in set(faults) - set(self.faults):
            _log.error("the store is damaged: %s. Run `lanescope store repair`", fault)
        # /healthz needs no token, so it shows paths relative to the store, which hide where that is.
        self.faults = faults
        self.fault_names = [fault.removeprefix(root + "/") for fault in faults[:MAX_NAMED_FAULTS]]
        self._damaged_file_info.clear()
        for fault in self.fault_names:
            file_name, _, _ = fault.partition(" ")
            self._damaged_file_info.labels(file_name).set(1)

    def committed(self, batch: SpanBatch, stored: Sequence[int]) -> None:
        """Count a committed batch. `stored` holds the indexes of its spans that were new."""
        self._spans.labels("stored").inc(len(stored))
        self._spans.labels("duplicate").inc(len(batch.events) - len(stored))
        self._spans.labels("rejected").inc(batch.rejected)
        if self._span_metrics:
            events = [batch.events[index] for index in stored]
            self._span_metrics.observe_all(filter(None, events))
