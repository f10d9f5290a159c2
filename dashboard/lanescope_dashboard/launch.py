"""Runs the dashboard in a process of its own, so that a heavy page never delays ingest."""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lanescope_collector.processes import Channel, Child
from lanescope_collector.server.access import Access
from lanescope_collector.server.run import listen
from lanescope_dashboard.setup import Setup

CLOSING_SECONDS = 5


@contextmanager
def in_background(setup: Setup, access: Access, port: int) -> Iterator[None]:
    # The port is bound here, so that a clash is reported at once and an early browser waits in the backlog.
    """Serve the dashboard from a child process until the block ends."""
    with listen(access.host, port, "--ui-port") as listener:
        child = Child(_serve, setup, access, listener.fileno(), descriptors=[listener.fileno()])
    try:
        yield
    finally:
        child.close(CLOSING_SECONDS)


def _serve(channel: Channel, setup: Setup, access: Access, descriptor: int) -> None:
    def stop_with_parent() -> None:
        with suppress(ConnectionError):
            channel.receive()
        os.kill(os.getpid(), signal.SIGTERM)

    # The web server has nothing to finish before it exits, so SIGTERM may end it at once.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    # Streamlit is slow to import, and only the child process needs it.
    from lanescope_dashboard.server import run

    run(setup, access, socket.socket(fileno=descriptor))
