"""The signals that would end a process, and that it can catch."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "IO", "PWR")
ENDINGS = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]


@contextmanager
def handling_endings(handle: Callable[[int], None]) -> Iterator[None]:
    before = {}
    for number in ENDINGS:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # Under nohup, a closed terminal is not to end anything.
        before[number] = signal.signal(number, lambda received, _: handle(received))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
