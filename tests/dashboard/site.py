"""The dashboard's pages, run without a browser."""

import html
import json
import re
from functools import cache
from urllib.parse import parse_qs

import streamlit as st
from streamlit.components.v2 import manifest_scanner
from streamlit.testing.v1 import AppTest
from streamlit.util import calc_hash

from tests.builders import ROOT

PAGES = [
    "overview",
    "cost",
    "conversations",
    "lanes",
    "token_error",
    "cache",
    "reserves",
    "budgets",
    "requests",
    "what_if",
    "rollout",
    "sql",
    "add_data",
]
# Each AppTest would read every installed package's metadata, which takes longer than most pages do.
manifest_scanner.scan_component_manifests = cache(manifest_scanner.scan_component_manifests)


class Site:
    """Tests of one store share the dashboard's cache, as its visitors do."""

    cached = None

    def __init__(self, store, monkeypatch, engine=""):
        monkeypatch.setenv("LANESCOPE_ENGINE", engine)
        monkeypatch.setenv("LANESCOPE_STORE", str(store))
        if Site.cached != (store, engine):
            Site.cached = (store, engine)
            st.cache_resource.clear()

    def open(self, page, /, **query):
        self.app = AppTest.from_file(str(ROOT / "dashboard/lanescope_dashboard/app.py"), default_timeout=120)
        self.app._page_hash = calc_hash(page)  # switch_page knows only pages that are files.
        self.app.query_params.update(query)
        assert not self.app.run().exception, (
            page,
            self.app.exception[0].message,
            self.app.exception[0].stack_trace[-3:],
        )
        return self.text()

    def text(self):
        said = [
            getattr(each.proto, "body", None) or getattr(each.proto, "label", "") for each in self.elements()
        ]
        return html.unescape(re.sub("<[^>]*>", "", "\n".join(map(str, said))))

    def elements(self, kind=None):
        return [each for each in self.app.main if each.proto is not None and kind in (None, each.type)]

    def charts(self):
        return [json.loads(each.proto.spec) for each in self.elements("plotly_chart")]

    def tables(self):
        return [each.value for each in self.app.main.dataframe]

    def table(self, column):
        return next(each for each in self.tables() if column in each)

    def follow(self, target, **filters):
        page, _, query = target.partition("?")
        return self.open(page, **filters, **parse_qs(query, keep_blank_values=True))
