"""Runs a program as if it had been started directly: with the terminal, the signals and the exit status."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from lanescope_cli.output import say

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=environment)
    except OSError as error:
        say(f"error [io_error]: cannot run {command[0]}: {error.strerror}.", err=True)
        return 127 if isinstance(error, FileNotFoundError) else 126

    def pass_on(number: int, frame: object) -> None:
        if (
            number not in _FROM_THE_KEYBOARD or not _has_the_terminal()
        ):  # A terminal signals the child itself.
            child.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _has_the_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
