"""Runs a program as if it had been started directly: with the terminal, the signals and the exit status."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from lanescope_cli.output import say
from lanescope_cli.signals import handling_endings

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def run_child(command: Sequence[str], environment: Mapping[str, str], guarded: ExitStack) -> int:
    """Until `guarded` is closed, signals go to the child or nowhere, so that none ends this process too soon."""
    try:
        # The program keeps the descriptors that the shell opened for it. Python's own are not inherited.
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        say(f"error [io_error]: cannot run {command[0]}: {error.strerror}.", err=True)
        return 127 if isinstance(error, FileNotFoundError) else 126

    def pass_on(number: int) -> None:
        # A terminal signals the child itself.
        if number not in _FROM_THE_KEYBOARD or not _has_the_terminal():
            child.send_signal(number)

    guarded.enter_context(handling_endings(pass_on))
    status = child.wait()
    return 128 - status if status < 0 else status


def _has_the_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
