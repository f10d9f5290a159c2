"""Starts a proxy and the place that it records to, and stops them in an order that loses nothing."""

import asyncio
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from aiohttp import web
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from prometheus_client import CollectorRegistry

from lanescope.models.prices import Price
from lanescope.models.routes import limits_of
from lanescope.models.rules import load_prices
from lanescope.spend.pricing import ReadPrices
from lanescope.telemetry.metrics import Metrics
from lanescope.telemetry.sender import Sender, otlp_exporter
from lanescope_collector.ingest.rows import IngestSettings
from lanescope_collector.proxy.callers import Naming
from lanescope_collector.proxy.recorder import Recorder
from lanescope_collector.proxy.relay import Relay
from lanescope_collector.proxy.routes import Ports
from lanescope_collector.proxy.services import Rules, Services
from lanescope_collector.server.intake import Intake
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.server.upkeep_process import UpkeepProcess
from lanescope_collector.store.store import Store

DRAIN_SECONDS = 10
BATCH_SECONDS = 0.2  # A finished call waits this long for others, and is stored within a second.
SWITCH_SECONDS = 0.0005  # How long a busy thread may keep the interpreter from the one that relays.
OnDelivery = Callable[[Sequence[ReadableSpan]], None]


@contextmanager
def running(
    ports: Ports,
    rules: Rules,
    naming: Naming,
    *,
    store: str,
    collector: str | None = None,
    token: str | None = None,
    models: str | None = None,
    on_delivery: OnDelivery = lambda spans: None,
    stays_up: bool = True,
) -> Iterator[Relay]:
    """Run the proxy in a thread of its own. Given a `collector`, spans go there and not to `store`.

    Dollar limits go by the prices in the file `models` or, without one, in the store's models.toml.
    """
    with ExitStack() as stack:
        if rules.ledger:
            stack.callback(rules.ledger.close)
        read_prices: ReadPrices = dict
        allocator_registry = CollectorRegistry()
        if collector:
            served_registry = allocator_registry
            sender = Sender(
                lambda: _Reporting(otlp_exporter(collector, token), on_delivery), delay=BATCH_SECONDS
            )
        else:
            to_store = stack.enter_context(_storing(store, stays_up))
            served_registry = to_store.registry
            read_prices = to_store.read_prices
            sender = Sender(
                lambda: _Reporting(to_store, on_delivery), patience=DRAIN_SECONDS, delay=BATCH_SECONDS
            )
        stack.callback(sender.shutdown)
        if models:
            read_prices = partial(load_prices, Path(models))
            read_prices()  # A bad file is reported now, and not at the first call.
        if rules.rollout:
            rules.rollout.count_errors_with(Metrics.of(served_registry).count_reload_error)
        services = Services(rules, sender, allocator_registry, read_prices)
        # Build the interceptor and load the table of models now, so that the first call does not wait for them.
        services.interceptor(naming.service or naming.default_service)
        limits_of(None, "gpt-5")
        sys.setswitchinterval(SWITCH_SECONDS)
        relay = Relay(Recorder(services), naming, served_registry)
        started = Future[None]()
        stopping = Future[None]()
        thread = threading.Thread(
            target=asyncio.run, args=[_serve(relay, ports, started, stopping)], daemon=True
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(stopping.set_result, None)
        started.result(timeout=60)
        yield relay


async def _serve(relay: Relay, ports: Ports, started: Future[None], stopping: Future[None]) -> None:
    # aiohttp must log nothing, because its error for a malformed request quotes the headers, with their keys.
    silent = logging.Logger("silent", logging.CRITICAL + 1)
    runners = []
    for listener, route in ports.routes:
        server = web.Server(
            partial(relay.handle, route),
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=silent,
            max_field_size=2**16,
        )
        runner = web.ServerRunner(server, shutdown_timeout=DRAIN_SECONDS)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        runners.append(runner)
    started.set_result(None)
    await asyncio.wrap_future(stopping)
    await asyncio.gather(*(runner.cleanup() for runner in runners))
    await relay.close(DRAIN_SECONDS)


class _Reporting(SpanExporter):
    """Wraps an exporter, and calls `on_delivery` with each batch that it delivers."""

    def __init__(self, exporter: SpanExporter, on_delivery: OnDelivery) -> None:
        self._exporter = exporter
        self._on_delivery = on_delivery

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export(spans)
        if result == SpanExportResult.SUCCESS:
            self._on_delivery(spans)
        return result


class _ToStore(SpanExporter):
    def __init__(self, store: Store, intake: Intake, registry: CollectorRegistry) -> None:
        self._store = store
        self._intake = intake
        self.registry = registry

    def read_prices(self) -> Mapping[str, Price]:
        with self._store.storage_errors():
            return self._store.models().prices

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._intake.export(encode_spans(spans).SerializeToString(), is_json=False)
        return SpanExportResult.SUCCESS


@contextmanager
def _storing(address: str, stays_up: bool) -> Iterator[_ToStore]:
    """Yield an exporter that writes to the store as the collector does, and run the store's upkeep meanwhile."""
    store = Store(address, create=True)
    monitoring = Monitoring()
    intake = Intake(store, monitoring, IngestSettings())
    # Nobody scrapes the proxy of one run, so it leaves the counting of calls to another process.
    counting = monitoring.counting_calls(store, is_collector=False) if stays_up else nullcontext()
    with counting, closing(UpkeepProcess(store, monitoring.on_upkeep_event, retention=None)), closing(intake):
        yield _ToStore(store, intake, monitoring.registry)
