"""What pages read, kept until the store changes. All sessions share it."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeVar

import pandas as pd
import streamlit as st

from lanescope_collector import Reader
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.run import examine
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.spending import conversations
from lanescope_collector.analysis.traffic import Traffic, from_ns, read_inventory
from lanescope_collector.reading import connect_for_pages
from lanescope_collector.store import freshness, losses
from lanescope_collector.store.store import LAST_REMOVAL
from lanescope_dashboard import state
from lanescope_dashboard.answers import AnswerCache
from lanescope_dashboard.setup import Setup

T = TypeVar("T")
SKEW = timedelta(days=1)  # A span later than this from now has a wrong clock.


class _Shared:
    def __init__(self) -> None:
        setup = Setup.current()
        self.reader = connect_for_pages(setup.store, setup.engine)
        self.answers = AnswerCache()
        self.is_large = False
        self._terms: object = None

    def version(self) -> object:
        """To catch a large store up can take minutes, so this is a slow answer too."""
        return self.answers.get("version", object(), self._refresh, may_be_old=self.is_large).result.result()

    def _refresh(self) -> object:
        version = self.reader.refresh()
        store = self.reader.store
        with store.storage_errors():
            self.is_large = not self.reader.damage.faults and freshness.is_large(store)
            terms = (store.location.read(LAST_REMOVAL), store.models())
        if terms != self._terms:  # An older answer would be wrong, and not only behind.
            self._terms = terms
            self.answers.forget()
        return version


@st.cache_resource(show_spinner=False)
def _shared() -> _Shared:
    return _Shared()


def reader() -> Reader:
    return _shared().reader


def refresh() -> None:
    state.remember("version", _shared().version())
    state.remember("old_answers", [])


def warnings() -> list[str]:
    """What every page must say, if its figures may be incomplete."""
    faults = reader().damage.of_sources
    named = "; ".join(faults[:3])
    damaged = f"The store is damaged, so these figures are incomplete: {named}. Run lanescope store repair."
    return [*[damaged] * bool(faults), *filter(None, [losses.note(reader().store.location)])]


def has_changed() -> bool:
    return bool(state.remembered("old_answers") or _shared().version() != state.remembered("version"))


def oldest_answer() -> datetime | None:
    """When the oldest of this page's answers was begun, if the store has changed since."""
    return min(state.remembered("old_answers"), default=None)


def kept(key: object, work: Callable[[], T], *, may_be_old: bool = True) -> T:
    """The result of `work`, which must not draw. On a large store it may be the last one, while the next is worked out."""
    shared = _shared()
    version = state.remembered("version")
    answer = shared.answers.get(repr(key), version, work, may_be_old=may_be_old and shared.is_large)
    if answer.version != version:
        state.remembered("old_answers").append(answer.began)
    result: T = answer.result.result()
    return result


def inventory() -> pd.DataFrame:
    return kept("inventory", partial(read_inventory, reader()), may_be_old=False)


def present() -> tuple[pd.DataFrame, int]:
    """The inventory without the spans that are dated in the future, and their number."""
    whole = inventory()
    horizon = datetime.now(UTC) + SKEW
    if not from_ns(whole["first_ns"].min()) < horizon < from_ns(whole["last_ns"].max()):
        return whole, 0
    rows = kept("present", partial(read_inventory, reader(), horizon))
    return rows, int(whole["spans"].sum() - rows["spans"].sum())


def is_empty() -> bool:
    return inventory().empty


def traffic(scope: Scope) -> Traffic:
    return kept(scope, partial(Traffic, reader(), scope, inventory()), may_be_old=False)


def conversation_list(of: Traffic, search: str = "", page: int = 1) -> pd.DataFrame:
    return kept(("conversations", of.scope, search, page), partial(conversations.listed, of, search, page))


def findings(scope: Scope) -> list[Finding]:
    with st.spinner("Looking for causes"):
        return kept(("findings", scope), partial(examine, traffic(scope)))
