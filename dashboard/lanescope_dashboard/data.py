"""The data that pages read. It is cached until the store changes, and all sessions share the cache."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import pandas as pd
import streamlit as st

from lanescope_collector import Reader
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.run import examine
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.spending import conversations
from lanescope_collector.analysis.traffic import Traffic, from_ns, label_values, read_inventory
from lanescope_collector.ingest.logs.lookup import Names
from lanescope_collector.reading import connect_for_pages
from lanescope_collector.store import freshness, losses
from lanescope_collector.store.store import LAST_REMOVAL
from lanescope_dashboard import state
from lanescope_dashboard.answers import AnswerCache
from lanescope_dashboard.setup import Setup

T = TypeVar("T")
# A span that is dated further into the future than this came from a wrong clock.
MAX_CLOCK_SKEW = timedelta(days=1)
MAX_NAMED_FAULTS = 3


class _CachedStore:
    """The reader and cache that all sessions share. No cached answer predates a removal or a price change."""

    def __init__(self) -> None:
        setup = Setup.current()
        self.reader = connect_for_pages(setup.store, setup.engine)
        self.answers = AnswerCache()
        self.is_large = False
        self._removal_and_models: object = None

    def version(self) -> object:
        """Return the store's version. Catching up a large store can take minutes, so this may be the last one."""
        # A new object equals no earlier version, so the cache always refreshes.
        answer = self.answers.get("version", object(), self._refresh, may_be_old=self.is_large)
        return answer.result.result()

    def _refresh(self) -> object:
        version = self.reader.refresh()
        store = self.reader.store
        with store.storage_errors():
            self.is_large = not self.reader.damage.faults and freshness.is_large(store)
            removal_and_models = (store.location.read(LAST_REMOVAL), store.models())
        if removal_and_models != self._removal_and_models:
            # After data is removed or a price changes, an older answer is wrong rather than merely late.
            self._removal_and_models = removal_and_models
            self.answers.forget()
        return version


@st.cache_resource(show_spinner=False)
def _cached_store() -> _CachedStore:
    return _CachedStore()


def reader() -> Reader:
    return _cached_store().reader


def refresh() -> None:
    """Note the store's current version, which the rest of this run of the script reads."""
    state.remember("version", _cached_store().version())
    state.remember("old_answers", [])


def warnings() -> list[str]:
    """Return the warnings that every page shows when its figures may be incomplete."""
    messages = []
    if faults := reader().damage.of_sources:
        named = "; ".join(faults[:MAX_NAMED_FAULTS])
        messages.append(
            f"The store is damaged, so these figures are incomplete: {named}. Run lanescope store repair."
        )
    if loss := losses.note(reader().store.location):
        messages.append(loss)
    return messages


def has_changed() -> bool:
    """Return whether drawing the page again could show newer figures."""
    if state.remembered("old_answers"):
        return True
    return bool(_cached_store().version() != state.remembered("version"))


def oldest_answer() -> datetime | None:
    """Return when this page's oldest out-of-date answer was started, or None if all are current."""
    return min(state.remembered("old_answers"), default=None)


def cached(key: object, work: Callable[[], T], *, may_be_old: bool = True) -> T:
    """Return the cached result of `work`, which runs in another thread and so must not draw.

    On a large store this may be the last result, while the next is computed.
    """
    store = _cached_store()
    version = state.remembered("version")
    answer = store.answers.get(repr(key), version, work, may_be_old=may_be_old and store.is_large)
    if answer.version != version:
        state.remembered("old_answers").append(answer.began)
    result: T = answer.result.result()
    return result


def names() -> Names:
    """Return the names in this machine's logs. They are looked up for each view, and kept only in memory."""
    return Names([Path(path) for path in Setup.current().logs])


def inventory() -> pd.DataFrame:
    """Return a summary of what the store holds: its spans by kind, service, release and model."""
    return cached("inventory", partial(read_inventory, reader()), may_be_old=False)


def labels(label: Literal["tenant", "task"]) -> list[str]:
    """Return the store's most frequent tenants or tasks."""
    return cached(("labels", label), partial(label_values, reader(), label))


def inventory_without_future() -> tuple[pd.DataFrame, int]:
    """Return the inventory without the spans that are dated in the future, and the number of those spans."""
    everything = inventory()
    horizon = datetime.now(UTC) + MAX_CLOCK_SKEW
    first = from_ns(everything["first_ns"].min())
    last = from_ns(everything["last_ns"].max())
    if not first < horizon < last:
        return everything, 0
    rows = cached("inventory_without_future", partial(read_inventory, reader(), horizon))
    return rows, int(everything["spans"].sum() - rows["spans"].sum())


def is_empty() -> bool:
    return inventory().empty


def traffic(scope: Scope) -> Traffic:
    return cached(scope, partial(Traffic, reader(), scope, inventory()), may_be_old=False)


def conversation_list(traffic: Traffic, search: str = "", page: int = 1) -> pd.DataFrame:
    """Return one page of the conversations, most expensive first."""
    key = ("conversations", traffic.scope, search, page)
    return cached(key, partial(conversations.list_conversations, traffic, search, page))


def findings(scope: Scope, kinds: tuple[str, ...] = ()) -> list[Finding]:
    """Return the findings of these kinds, or of all."""
    with st.spinner("Looking for causes"):
        return cached(("findings", scope, kinds), partial(examine, traffic(scope), kinds))
