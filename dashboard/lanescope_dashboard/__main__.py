"""The dashboard's own process, as `launch.in_background` starts it."""

import os
import signal
import socket
import sys
import threading
from pathlib import Path

import msgspec

from lanescope_collector.server.access import Access
from lanescope_dashboard.server import run
from lanescope_dashboard.setup import Setup


def _stop_with_parent() -> None:
    while os.read(0, 1):  # The pipe closes however the parent ends.
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    setup, access, descriptor = msgspec.json.decode(
        sys.stdin.buffer.readline(),
        type=tuple[Setup, Access, int],
        dec_hook=lambda kind, path: Path(path),
    )
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    run(setup, access, socket.socket(fileno=descriptor))
