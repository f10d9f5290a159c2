from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from tests.dashboard.site import Site
from tests.servers import need, serving

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
# With no GPU, each spinner would keep a core busy for as long as a page is waited for.
NO_ANIMATION = """{
  const sheet = new CSSStyleSheet();
  sheet.replaceSync("*, ::before, ::after { animation: none !important; transition: none !important }");
  document.adoptedStyleSheets.push(sheet);
}"""


@pytest.fixture
def site(monkeypatch):
    return lambda store: Site(store, monkeypatch)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=FLAGS)


@pytest.fixture(scope="module")
def context(browser):
    """One for many tests, which then share the browser's cache of compiled scripts."""
    context = browser.new_context(viewport={"width": 1280, "height": 1400})
    context.add_init_script(NO_ANIMATION)
    return context


@pytest.fixture
def page(context):
    hosts = set()

    def note_host(sent):
        hosts.add(urlsplit(sent.url).hostname)

    context.on("request", note_host)
    yield context.new_page()
    for opened in context.pages:
        opened.close()
    context.clear_cookies()
    context.remove_listener("request", note_host)
    assert hosts <= {"127.0.0.1", None}  # Nothing phones home.


@pytest.fixture(scope="module")
def url(demo):
    with serving(demo.store.location.uri, ui=True) as server:
        yield server.ui
