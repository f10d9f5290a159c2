import pytest
import streamlit as st

from tests.dashboard.site import Site


@pytest.fixture
def site(monkeypatch):
    yield lambda store: Site(store, monkeypatch)
    st.cache_resource.clear()
