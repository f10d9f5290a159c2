"""Starts the collector's parts, and stops them in an order that loses nothing."""

import signal
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta

import uvicorn
from starlette.types import ASGIApp

from lanescope.errors import LanescopeError
from lanescope_collector.garbage import reduce_gc_frequency
from lanescope_collector.ingest.rows import IngestSettings
from lanescope_collector.server import grpc, http
from lanescope_collector.server.access import Access
from lanescope_collector.server.intake import Intake
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.server.periodic import PeriodicTask
from lanescope_collector.server.upkeep_process import UpkeepProcess
from lanescope_collector.store.store import Store

DRAIN_SECONDS = 10


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Return a listening socket. `flag` is the option that the error suggests changing if the port is taken."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        message = f"cannot listen on {host}:{port}: {reason}. Stop what is using it, or change {flag}."
        raise LanescopeError("port_unavailable", message) from None


def web_server(app: ASGIApp, access: Access) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        ssl_certfile=access.certificate,
        ssl_keyfile=access.key,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        message = f"{access.certificate} and {access.key} are not a PEM certificate and its key: {error}."
        raise LanescopeError("invalid_tls", message) from None
    return uvicorn.Server(config)


def serve(
    store: Store,
    access: Access,
    *,
    http_port: int,
    grpc_port: int,
    retention: timedelta | None = None,
    settings: IngestSettings,
    span_metrics: bool = True,
    follow: Callable[[], object] | None = None,
    ready: Callable[[], None] = lambda: None,
) -> None:
    """Run until SIGTERM or SIGINT. Requests under way are committed and answered first.

    `follow` is called every second or so, to import new lines from agents' logs.
    """
    monitoring = Monitoring(span_metrics=span_metrics)
    with ExitStack() as stack:
        intake = Intake(store, monitoring, settings)
        web = web_server(http.create_app(store, intake, monitoring, access), access)
        rpc = grpc.create_server(intake, monitoring, access, grpc_port)
        listener = stack.enter_context(listen(access.host, http_port, "--http-port"))

        def request_exit(*_: object) -> None:
            web.should_exit = True

        # uvicorn raises the signal again once it has stopped, which by default would skip the steps below.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, request_exit)
        # The parts stop in reverse order: the servers, then the writer, then upkeep, which derives the last spans.
        stack.enter_context(monitoring.counting_calls(store, is_collector=True))
        stack.callback(UpkeepProcess(store, monitoring.on_upkeep_event, retention).close)
        if follow:
            stack.callback(PeriodicTask(follow, monitoring.on_upkeep_event, rest_factor=3).stop)
        stack.callback(intake.close)
        rpc.start()
        stack.callback(lambda: rpc.stop(DRAIN_SECONDS).wait())
        reduce_gc_frequency()
        ready()
        web.run([listener])
