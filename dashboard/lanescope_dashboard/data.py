"""What pages read, kept until the store changes. All sessions share it."""

import os

import pandas as pd
import streamlit as st

from lanescope_collector import Reader, connect
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.run import examine
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic, read_inventory


@st.cache_resource(show_spinner=False)
def reader() -> Reader:
    return connect(os.environ["LANESCOPE_STORE"], engine=os.environ.get("LANESCOPE_ENGINE"))


def refresh() -> None:
    st.session_state["version"] = reader().refresh()


def has_changed() -> bool:
    return bool(reader().refresh() != st.session_state["version"])


def inventory() -> pd.DataFrame:
    return _inventory(st.session_state["version"])


def is_empty() -> bool:
    return inventory().empty


def traffic(scope: Scope) -> Traffic:
    return _traffic(st.session_state["version"], repr(scope), scope)


def findings(scope: Scope) -> list[Finding]:
    return _findings(st.session_state["version"], repr(scope), scope)


@st.cache_resource(max_entries=2, show_spinner=False)
def _inventory(version: object) -> pd.DataFrame:
    return read_inventory(reader())


@st.cache_resource(max_entries=8, show_spinner=False)
def _traffic(version: object, key: str, _scope: Scope) -> Traffic:
    return Traffic(reader(), _scope, inventory())


@st.cache_resource(max_entries=8, show_spinner="Looking for causes")
def _findings(version: object, key: str, _scope: Scope) -> list[Finding]:
    return examine(traffic(_scope))
