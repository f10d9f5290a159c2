"""Follows a rollout's files on a thread of its own, so that no call ever waits for a disk."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from lanescope.host.files import StrPath
from lanescope.rollouts.file import RolloutFile
from lanescope.rollouts.stage import Stage
from lanescope.selection.policy import Policy

POLL_SECONDS = 1.0
_log = logging.getLogger("lanescope")
_followed: "weakref.WeakSet[Rollout]" = weakref.WeakSet()


class Rollout:
    """A rollout file and its policies, as they are now. Give it to `Budgeter` in place of a policy.

    A change takes effect within 5 seconds. A broken edit leaves the last good state in force, and is logged and counted.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        self.stage = self._read()
        self._error_counters: set[Callable[[], None]] = set()
        self._last_reading: Stage | str = self.stage
        self._reported_problem: str | None = None
        _warn_of_reused_release(Stage(), self.stage)
        _followed.add(self)
        self._follow()

    def count_errors_with(self, count: Callable[[], None]) -> None:
        """Call `count` for each broken edit."""
        self._error_counters = self._error_counters | {count}

    def close(self) -> None:
        """Stop following the files. The present state stays in force."""
        _followed.discard(self)

    def _read(self) -> Stage:
        return RolloutFile.load(self.path).stage(self.path.parent)

    def _follow(self) -> None:
        threading.Thread(
            target=_poll, args=[weakref.ref(self)], name="lanescope-rollout", daemon=True
        ).start()

    def _check(self) -> None:
        reading: Stage | str
        try:
            reading = self._read()
        except Exception as error:
            reading = str(error)
        # An editor may be halfway through saving, so only what is read twice in a row counts.
        is_settled = reading == self._last_reading
        self._last_reading = reading
        if not is_settled:
            return
        if isinstance(reading, str):
            self._report(reading)
            return
        self._reported_problem = None
        if reading != self.stage:
            _warn_of_reused_release(self.stage, reading)
            self.stage = reading

    def _report(self, problem: str) -> None:
        if problem == self._reported_problem:
            return
        self._reported_problem = problem
        _log.warning("an edit was not taken up, and the last good policy stays in force: %s", problem)
        for count in self._error_counters:
            count()


class PolicyFile(Rollout):
    """One policy file, followed in the same way."""

    def __init__(self, path: StrPath, *, shadow: bool) -> None:
        self._shadow = shadow
        super().__init__(path)

    def _read(self) -> Stage:
        return Stage.of_policy(Policy.load(self.path), shadow=self._shadow)


def _poll(reference: "weakref.ref[Rollout]") -> None:
    """Check a rollout until it is closed, or nothing else refers to it."""
    while True:
        time.sleep(POLL_SECONDS)
        rollout = reference()
        if rollout is None or rollout not in _followed:
            return
        rollout._check()
        del rollout


def _warn_of_reused_release(old: Stage, new: Stage) -> None:
    policies = [policy for policy in (old.live, old.candidate, new.live, new.candidate) if policy]
    for release in {policy.release for policy in (new.live, new.candidate) if policy}:
        if len({policy.source_sha256 for policy in policies if policy.release == release}) > 1:
            _log.warning("the release %r now names two different policies. Give each its own name", release)


def _follow_in_child() -> None:
    for rollout in list(_followed):
        rollout._follow()


if hasattr(os, "register_at_fork"):
    # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=_follow_in_child)
