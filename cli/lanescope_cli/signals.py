"""Handles the catchable signals that would otherwise terminate the process."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "IO", "PWR")
TERMINATION_SIGNALS = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]


@contextmanager
def handling_termination(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` with the number of each termination signal that arrives inside the block."""
    previous_handlers = {}
    for number in TERMINATION_SIGNALS:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # Under nohup, closing the terminal must not stop the process.
        previous_handlers[number] = signal.signal(number, lambda received, _: handle(received))
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
