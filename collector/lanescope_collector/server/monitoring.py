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
_log = logging.getLogger("lanescope")


class Monitoring:
    def __init__(self, *, span_metrics: bool = True) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._derived = Metrics.of(self.registry) if span_metrics else None
        self._calls = CallMetrics(self.registry) if span_metrics else None

        def named(name: str) -> str:
            return f"lanescope_collector_{name}"

        registry = self.registry
        self.requests = Counter(
            named("requests"), "OTLP requests, by outcome.", ["outcome"], registry=registry
        )
        self._spans = Counter(
            named("spans"), "Spans: stored, duplicate or rejected.", ["outcome"], registry=registry
        )
        self.commit_failures = Counter(named("commit_failures"), "Commits that failed.", registry=registry)
        self._upkeep_failures = Counter(
            named("upkeep_failures"), "Failed rounds of upkeep.", registry=registry
        )
        self.queued_bytes = Gauge(named("queued_bytes"), "Request bytes held in memory.", registry=registry)
        self._live_files = Gauge(
            named("live_files"), "Parquet files in the current snapshot.", registry=registry
        )
        self._free_bytes = Gauge(
            named("disk_free_bytes"), "Free space on the store's disk.", registry=registry
        )
        self.faults: list[str] = []
        self.fault_names: list[str] = []
        damaged = Gauge(named("damaged_files"), "Damaged files in the store.", registry=registry)
        damaged.set_function(lambda: len(self.faults))
        self._named = Gauge(
            named("damaged_file_info"), "The first few of them, by name.", ["file"], registry=registry
        )
        self.commit_seconds = Histogram(
            named("commit_duration_seconds"), "Time to commit.", registry=registry
        )
        for outcome in REQUEST_OUTCOMES:
            self.requests.labels(outcome)
        for outcome in ("stored", "duplicate", "rejected"):
            self._spans.labels(outcome)

    def hear(self, news: UpkeepEvent) -> None:
        if isinstance(news, TaskFailed):
            self._upkeep_failures.inc()
        elif isinstance(news, DiskUsage):
            self._free_bytes.set(math.inf if news.free_bytes is None else news.free_bytes)
            self._live_files.set(news.live_files)
        else:
            self._damaged(news.faults, news.root)

    @contextmanager
    def counting_calls(self, store: Store, *, is_collector: bool) -> Iterator[None]:
        if self._calls is None:
            yield
            return
        # A table's snapshot is shared by all who hold it, and the writer's must not move under it.
        own = Store(store.location.uri)
        with closing(CallCounter(own, self._calls, is_collector=is_collector)) as counter:
            chore = PeriodicTask(counter.count, self.hear, rest=4)
            try:
                yield
            finally:
                chore.stop()

    def _damaged(self, faults: list[str], root: str) -> None:
        for fault in set(faults) - set(self.faults):
            _log.error("the store is damaged: %s. Run `lanescope store repair`", fault)
        # /healthz asks for no token, so it names files only within the store.
        self.faults = faults
        self.fault_names = [fault.removeprefix(root + "/") for fault in faults[:10]]
        self._named.clear()
        for fault in self.fault_names:
            self._named.labels(fault.partition(" ")[0]).set(1)

    def committed(self, batch: SpanBatch, stored: Sequence[int]) -> None:
        self._spans.labels("stored").inc(len(stored))
        self._spans.labels("duplicate").inc(len(batch.events) - len(stored))
        self._spans.labels("rejected").inc(batch.rejected)
        if self._derived:
            self._derived.observe_all(filter(None, map(batch.events.__getitem__, stored)))
