"""What pages read, kept until the store changes. All sessions share it."""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import pandas as pd
import streamlit as st

from lanescope_collector import Reader, connect
from lanescope_collector.analysis import prepared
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
HOLD_SECONDS = 15  # A busy store commits more often than a large one can be read.


class _Shared:
    def __init__(self) -> None:
        setup = Setup.current()
        embedded = setup.engine in (None, "", "duckdb")
        self.reader = (
            DuckDbReader(Store(setup.store), partial=True, may_trail=prepared.MIN_SPANS)
            if embedded
            else connect(setup.store, engine=setup.engine)
        )
        self._lock, self._version, self.held_until = threading.Lock(), object(), 0.0

    def version(self, *, now: bool = False) -> object:
        with self._lock:
            if now or time.monotonic() >= self.held_until:
                version = self.reader.refresh()
                if self.reader.damage.of_derived:
                    version = healed(self.reader).refresh()
                self._version, self.held_until = f"{version} {prepared.stamp(self.reader)}", 0.0
            return self._version


@st.cache_resource(show_spinner=False)
def _shared() -> _Shared:
    return _Shared()


def reader() -> Reader:
    return _shared().reader


def refresh(*, now: bool = False) -> None:
    state.remember("version", _shared().version(now=now))
    if not _shared().held_until and inventory()["spans"].sum() >= prepared.MIN_SPANS:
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
    answers = kept("prepared", lambda: prepared.load(reader()))
    return kept(scope, lambda: Traffic(reader(), scope, inventory(), answers))


def findings(scope: Scope) -> list[Finding]:
    with st.spinner("Looking for causes"):
        return kept(("findings", scope), lambda: examine(traffic(scope)))
