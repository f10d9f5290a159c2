"""Starts a child process, and talks to it.

Each child has a socket of its own, so either side sees the other's death at once. `multiprocessing` is not used,
because it runs the parent's main script again, and imports from the current folder.
"""

import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lanescope_collector.garbage import reduce_gc_frequency

_LENGTH_BYTES = 8


class Channel:
    """Carries any object that pickles. Both methods raise ConnectionError once the other side has gone."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._sending:
            self._socket.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)

    def receive(self) -> Any:
        size = int.from_bytes(self._read(_LENGTH_BYTES))
        return pickle.loads(self._read(size))

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            # Ask for all the bytes in one call, since each return has to wait for the interpreter lock.
            more = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            if not more:
                raise ConnectionResetError
            data += more
        return data


class Child:
    """Runs `main(channel, *arguments)` in a new interpreter. `main` must return when its channel closes."""

    def __init__(
        self, main: Callable[..., object], *arguments: object, descriptors: Sequence[int] = ()
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                pass_fds=descriptors,
                process_group=0,
            )
        self.channel = Channel(ours)
        with suppress(ConnectionError):  # The next use of the channel reports the child's death.
            self.channel.send((main, arguments))

    def close(self, seconds: float = 0) -> None:
        """Close the channel, give the child this many seconds to exit, and then kill it."""
        self.channel.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        self.process.wait()


def _run_as_child() -> None:
    # A service manager signals every process at once, but the parent has work to finish first.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    reduce_gc_frequency()
    with socket.socket(fileno=0) as end, suppress(ConnectionError):
        channel = Channel(end)
        main, arguments = channel.receive()
        main(channel, *arguments)


if __name__ == "__main__":
    _run_as_child()
