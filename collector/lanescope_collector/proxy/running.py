"""Starts a proxy and the place that it records to, and stops them in an order that loses nothing."""

import asyncio
import logging
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager

from aiohttp import web
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from prometheus_client import CollectorRegistry

from lanescope.errors import LanescopeError
from lanescope.models.routes import limits_of
from lanescope.telemetry.sender import Sender, otlp
from lanescope_collector.ingest.rows import Settings
from lanescope_collector.proxy.callers import Caller
from lanescope_collector.proxy.exchanges import Rules, Services
from lanescope_collector.proxy.relay import Relay
from lanescope_collector.proxy.upstreams import Upstream
from lanescope_collector.server.intake import Intake
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.server.upkeep import Upkeep
from lanescope_collector.store.store import Store

DRAIN_SECONDS = 10
SWITCH_SECONDS = 0.0005  # How long a busy thread may keep the interpreter from the one that relays.


@contextmanager
def running(
    listener: socket.socket,
    upstreams: Mapping[str, Upstream],
    rules: Rules,
    caller: Caller,
    *,
    store: str,
    collector: str | None = None,
    token: str | None = None,
) -> Iterator[Relay]:
    """It serves from a thread of its own. With a `collector`, spans go there and not to `store`."""
    port = listener.getsockname()[1]
    if any(each.local and each.address.endswith(f":{port}") for each in upstreams.values()):
        raise LanescopeError(
            "invalid_request", "an upstream is the proxy's own address. Name the provider's."
        )
    with ExitStack() as stack:
        served = own = CollectorRegistry()
        if collector:
            sender = Sender(lambda: otlp(collector, token))
        else:
            exporter = stack.enter_context(_storing(store))
            served, sender = exporter.registry, Sender(lambda: exporter, patience=DRAIN_SECONDS)
        stack.callback(sender.shutdown)
        services = Services(rules, sender, own)
        services.named(caller.service)
        limits_of(None, "gpt-5")  # Loads the table of models now, and not on the first call.
        sys.setswitchinterval(SWITCH_SECONDS)
        started, stopping = Future[Relay](), Future[None]()

        async def serve() -> None:
            relay = Relay(upstreams, services, caller, served)
            silent = logging.Logger(
                "silent", logging.CRITICAL + 1
            )  # A malformed request's error quotes its headers.
            server = web.Server(
                relay.handle,
                handler_cancellation=True,
                auto_decompress=False,
                access_log=None,
                logger=silent,
                max_field_size=2**16,
            )
            await (runner := web.ServerRunner(server, shutdown_timeout=DRAIN_SECONDS)).setup()
            await web.SockSite(runner, listener, backlog=1024).start()
            started.set_result(relay)
            await asyncio.wrap_future(stopping)
            await runner.cleanup()
            await relay.close(DRAIN_SECONDS)

        (thread := threading.Thread(target=asyncio.run, args=[serve()], daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(stopping.set_result, None)
        yield started.result(60)


class _ToStore(SpanExporter):
    def __init__(self, intake: Intake, registry: CollectorRegistry) -> None:
        self._intake, self.registry = intake, registry

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._intake.export(encode_spans(spans).SerializeToString(), is_json=False)
        return SpanExportResult.SUCCESS


@contextmanager
def _storing(address: str) -> Iterator[_ToStore]:
    """The collector's own path into the store, and its upkeep."""
    store, monitoring = Store(address, create=True), Monitoring()
    intake = Intake(store, monitoring, Settings())
    with closing(Upkeep(store, monitoring.hear)), closing(intake):
        yield _ToStore(intake, monitoring.registry)
