"""The collector's /metrics: its own health, and the applications' metrics rebuilt from their spans."""

import logging
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lanescope.telemetry.metrics import Metrics
from lanescope_collector.ingest.rows import Row
from lanescope_collector.server.call_metrics import CallMetrics

REQUEST_OUTCOMES = ("ok", "invalid", "too_large", "unauthorized", "unavailable")
_log = logging.getLogger("lanescope")


class Monitoring:
    def __init__(self, *, span_metrics: bool = True) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._derived = Metrics.of(self.registry) if span_metrics else None
        self.calls = CallMetrics(self.registry) if span_metrics else None

        def named(name: str) -> str:
            return f"lanescope_collector_{name}"

        registry = self.registry
        self.requests = Counter(
            named("requests"), "OTLP requests, by outcome.", ["outcome"], registry=registry
        )
        self.spans = Counter(
            named("spans"), "Spans: stored, duplicate or rejected.", ["outcome"], registry=registry
        )
        self.commit_failures = Counter(named("commit_failures"), "Commits that failed.", registry=registry)
        self.upkeep_failures = Counter(
            named("upkeep_failures"), "Failed rounds of upkeep.", registry=registry
        )
        self.queued_bytes = Gauge(named("queued_bytes"), "Request bytes held in memory.", registry=registry)
        self.live_files = Gauge(
            named("live_files"), "Parquet files in the current snapshot.", registry=registry
        )
        self.free_bytes = Gauge(
            named("disk_free_bytes"), "Free space on the store's disk.", registry=registry
        )
        self.faults: list[str] = []
        self.fault_names: list[str] = []
        damaged = Gauge(named("damaged_files"), "Damaged files in the store.", registry=registry)
        damaged.set_function(lambda: len(self.faults))
        self._named = Gauge(
            named("damaged_file_info"), "The first few of them, by name.", ["file"], registry=registry
        )
        self._commit_seconds = Histogram(
            named("commit_duration_seconds"), "Time to commit.", registry=registry
        )
        for outcome in REQUEST_OUTCOMES:
            self.requests.labels(outcome)
        for outcome in ("stored", "duplicate", "rejected"):
            self.spans.labels(outcome)

    def damaged(self, faults: list[str], root: str) -> None:
        for fault in set(faults) - set(self.faults):
            _log.error("the store is damaged: %s. Run `lanescope store repair`", fault)
        # /healthz asks for no token, so it names files only within the store.
        self.faults, self.fault_names = faults, [fault.removeprefix(root + "/") for fault in faults[:10]]
        self._named.clear()
        for fault in self.fault_names:
            self._named.labels(fault.partition(" ")[0]).set(1)

    def committed(self, stored: Sequence[Row], offered: int, seconds: float) -> None:
        self._commit_seconds.observe(seconds)
        self.spans.labels("stored").inc(len(stored))
        self.spans.labels("duplicate").inc(offered - len(stored))
        if self._derived:
            # Other instrumentations repeat each other, and are counted in `calls` once that is settled.
            for row in stored:
                if row.record and row.kind not in ("model_call", "other"):
                    self._derived.observe(row.record, row.duration_ns / 1e9, row.trace_id)
