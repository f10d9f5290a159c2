"""Runs the dashboard in a process of its own, so that a heavy page never delays ingest."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from lanescope_collector.server.access import Access
from lanescope_collector.server.run import listen
from lanescope_dashboard.setup import Setup


@contextmanager
def in_background(setup: Setup, access: Access, port: int) -> Iterator[None]:
    # The port is bound here, so that a clash is reported at once and an early browser waits in the backlog.
    with listen(access.host, port, "--ui-port") as listener:
        command = [sys.executable, "-P", "-m", "lanescope_dashboard"]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True
        )
        assert process.stdin
        # Through a pipe, since arguments would show the password to other users.
        process.stdin.write(msgspec.json.encode([setup, access, listener.fileno()], enc_hook=str) + b"\n")
        process.stdin.flush()
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            process.kill()
