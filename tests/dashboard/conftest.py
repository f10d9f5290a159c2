from urllib.parse import urlsplit

import pytest
import streamlit as st
from playwright.sync_api import sync_playwright

from tests.dashboard.site import Site
from tests.servers import need, serving

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]


@pytest.fixture
def site(monkeypatch):
    yield lambda store: Site(store, monkeypatch)
    st.cache_resource.clear()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 1400})
    hosts = set()
    context.on("request", lambda sent: hosts.add(urlsplit(sent.url).hostname))
    yield context.new_page()
    context.close()
    assert hosts <= {"127.0.0.1", None}  # Nothing phones home.


@pytest.fixture(scope="module")
def url(demo):
    with serving(demo.store.location.uri, ui=True) as server:
        yield server.ui
