"""What pages read, kept until the store changes. All sessions share it."""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import pandas as pd
import streamlit as st

from lanescope_collector import Reader, connect
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.run import examine
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic, from_ns, read_inventory
from lanescope_collector.derived.deriver import healed
from lanescope_collector.store import losses
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_dashboard import state
from lanescope_dashboard.setup import Setup

T = TypeVar("T")
SKEW = timedelta(days=1)  # A span later than this from now has a wrong clock.
HOLD_SECONDS, HOLD_FROM_SPANS = 15, 50_000  # A busy store commits more often than a large one can be read.
FINDINGS_SECONDS = 120  # They take longest to work out, and change least.


class _Shared:
    def __init__(self) -> None:
        setup = Setup.current()
        embedded = setup.engine in (None, "", "duckdb")
        self.reader = (
            DuckDbReader(Store(setup.store), partial=True)
            if embedded
            else connect(setup.store, engine=setup.engine)
        )
        self._lock, self._version, self.held_until = threading.Lock(), object(), 0.0
        self._examined: tuple[object, float] = None, 0.0

    def version(self, *, now: bool = False) -> object:
        with self._lock:
            if now:
                self._examined = None, 0.0
            if now or time.monotonic() >= self.held_until:
                self._version, self.held_until = self.reader.refresh(), 0.0
                if self.reader.damage.of_derived:
                    self._version = healed(self.reader).refresh()
            return self._version

    def examined(self, version: object) -> object:
        """The version whose findings stand for those of `version`."""
        with self._lock:
            if not self.held_until or time.monotonic() >= self._examined[1]:
                self._examined = version, time.monotonic() + FINDINGS_SECONDS
            return self._examined[0]


@st.cache_resource(show_spinner=False)
def _shared() -> _Shared:
    return _Shared()


def reader() -> Reader:
    return _shared().reader


def refresh(*, now: bool = False) -> None:
    state.remember("version", _shared().version(now=now))
    if not _shared().held_until and inventory()["spans"].sum() >= HOLD_FROM_SPANS:
        _shared().held_until = time.monotonic() + HOLD_SECONDS


def warnings() -> list[str]:
    """What every page must say, if its figures may be incomplete."""
    faults = reader().damage.of_sources
    named = "; ".join(faults[:3])
    damaged = f"The store is damaged, so these figures are incomplete: {named}. Run lanescope store repair."
    return [*[damaged] * bool(faults), *filter(None, [losses.note(reader().store.location)])]


def has_changed() -> bool:
    return bool(_shared().version() != state.remembered("version"))


def kept(key: object, work: Callable[[], T]) -> T:
    """The result of `work`, for as long as the store stays as it is."""
    result: T = _kept(state.remembered("version"), repr(key), work)
    return result


@st.cache_resource(max_entries=32, show_spinner=False)
def _kept(version: object, key: str, _work: Callable[[], T]) -> T:
    return _work()


def inventory() -> pd.DataFrame:
    return kept("inventory", lambda: read_inventory(reader()))


def present() -> tuple[pd.DataFrame, int]:
    """The inventory without the spans that are dated in the future, and their number."""
    whole, horizon = inventory(), datetime.now(UTC) + SKEW
    if not from_ns(whole["first_ns"].min()) < horizon < from_ns(whole["last_ns"].max()):
        return whole, 0
    rows = kept("present", lambda: read_inventory(reader(), horizon))
    return rows, int(whole["spans"].sum() - rows["spans"].sum())


def is_empty() -> bool:
    return inventory().empty


def traffic(scope: Scope) -> Traffic:
    return kept(scope, lambda: Traffic(reader(), scope, inventory()))


def findings(scope: Scope) -> list[Finding]:
    with st.spinner("Looking for causes"):
        version = _shared().examined(state.remembered("version"))
        return _kept(version, repr(("findings", scope)), lambda: examine(traffic(scope)))
