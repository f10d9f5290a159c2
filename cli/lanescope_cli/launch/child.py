"""Runs a program as if it had been started directly: with the terminal, the signals and the exit status."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from lanescope_cli.output import say
from lanescope_cli.signals import handling_termination

_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
# These exit statuses follow the shell's conventions.
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127
_KILLED_BY_SIGNAL = 128  # The signal's number is added to this.


def run_child(command: Sequence[str], environment: Mapping[str, str], cleanup: ExitStack) -> int:
    """Run the command, and return its exit status.

    Until `cleanup` is closed, termination signals are forwarded to the child or ignored, so that this process lives
    long enough to store the last calls.
    """
    try:
        # The program keeps the descriptors that the shell opened for it. Python's own are not inherited.
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        say(f"error [io_error]: cannot run {command[0]}: {error.strerror}.", err=True)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE

    def forward(number: int) -> None:
        # The terminal sends keyboard signals to the child too, so forwarding them would deliver them twice.
        if number not in _KEYBOARD_SIGNALS or not _is_in_foreground():
            child.send_signal(number)

    cleanup.enter_context(handling_termination(forward))
    status = child.wait()
    if status < 0:
        signal_number = -status
        return _KILLED_BY_SIGNAL + signal_number
    return status


def _is_in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
