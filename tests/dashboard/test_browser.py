import json
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from lanescope_collector import analysis
from tests.builders import candidates, policy
from tests.servers import need, serving
from tests.traces import chat, request, span

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    context, hosts = browser.new_context(viewport={"width": 1280, "height": 1400}), set()
    context.on("request", lambda sent: hosts.add(urlsplit(sent.url).hostname))
    yield context.new_page()
    context.close()
    assert hosts <= {"127.0.0.1", None}  # Nothing phones home.


@pytest.fixture(scope="module")
def site(demo):
    with serving(demo.store.location.uri, ui=True) as server:
        yield server.ui


def settled(page, heading=None):
    expect(page.get_by_role("heading", name=heading, exact=True, level=2).first).to_be_visible()
    page.wait_for_selector("[data-test-script-state=notRunning]", timeout=60_000)
    expect(page.locator("[data-testid=stSkeleton]")).to_have_count(0)
    assert page.locator("[data-testid=stException]").all_inner_texts() == [], page.url
    return page.locator("[data-testid=stMain]")


def visit(page, url):
    page.goto(url)
    return settled(page)


def test_an_incident_is_three_clicks_from_its_cause_and_an_example(page, site, demo):
    finding = analysis.doctor(demo)[3]
    visit(page, site)
    page.get_by_text("more:").click()
    page.get_by_role("link", name="Cause and fix").nth(3).click()
    expect(settled(page, "Finding")).to_contain_text(finding.remedy)
    page.get_by_role("link", name="Open an example request").click()
    expect(settled(page, "Request")).to_contain_text(finding.examples[0])


def test_filters_follow_links_and_a_copied_url_opens_the_same_view(page, site):
    visit(page, f"{site}/?service=support-assistant&range=Last+day")
    page.get_by_role("link", name="Cause and fix").first.click()
    settled(page, "Finding")
    assert page.url.count("service=support-assistant") == 1
    page.get_by_role("link", name="Requests", exact=True).first.click()
    assert "Simulated" not in settled(page, "Requests").inner_text()
    page.locator("[data-testid=stDataFrame]").click(position={"x": 80, "y": 55})
    trace = settled(page, "Request").get_by_text("· trace").inner_text()
    assert "service=support-assistant" in page.url and "range=Last" in page.url
    expect(visit(page.context.new_page(), page.url)).to_contain_text(trace)
    expect(visit(page, f"{site}/requests?q={trace[-32:]}")).to_contain_text("The latest 1;")


def test_a_click_on_a_chart_opens_the_requests_behind_it(page, site):
    visit(page, f"{site}/cache").locator(".barlayer .point path").first.click(
        force=True, position={"x": 5, "y": 5}
    )
    expect(settled(page, "Requests")).to_contain_text("Showing where the cache missed")
    page.locator("[data-testid=stDataFrame]").click(position={"x": 80, "y": 55})
    settled(page, "Request")
    page.go_back()
    expect(settled(page, "Requests")).to_contain_text("Showing where the cache missed")
    page.go_back()
    settled(page, "Cache")


def test_a_grafana_link_sets_the_range(page, site, demo):
    end = demo.rows("SELECT max(start_ns) // 1000000 AS ms FROM spans WHERE service = 'sim-search'")[0]["ms"]
    main = visit(page, f"{site}/lanes?from={end - 3 * 86_400_000}&to={end}")
    assert "vs previous period" in main.inner_text() and "range=Custom" in page.url
    assert (
        main.get_by_text(" UTC.").first.inner_text() in visit(page.context.new_page(), page.url).inner_text()
    )


def test_what_if_replays_an_edit_and_sql_downloads(page, site):
    editor = visit(page, f"{site}/what_if?target=sim-search").get_by_label("Policy (TOML)")
    editor.fill(editor.input_value().replace("max_tokens = 1100", "max_tokens = 5000"))
    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_text("of 1,300 requests")).to_be_visible()
    visit(page, f"{site}/sql?query=SELECT+'%3D1%2B1'+AS+text")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert download.value.path().read_text(encoding="utf-8-sig").split() == ["text", "'=1+1"]


def test_an_upload_behind_the_login_and_markup_in_a_name(browser, filled, app):
    page = browser.new_context(http_credentials={"username": "any", "password": "pw"}).new_page()
    with serving(filled.path, "--password", "pw", ui=True) as server:
        visit(page, f"{server.ui}/add_data")
        trace = json.dumps(request(span(2, chat(100, gen_ai__request__model="gpt-4o")))).encode()
        page.locator("input[type=file]").set_input_files(
            {"name": "t.json", "mimeType": "application/json", "buffer": trace}
        )
        expect(page.get_by_text("t.json")).to_be_visible()
        page.wait_for_timeout(1000)
        page.get_by_role("button", name="Add to the store").click()
        expect(page.get_by_text("Stored 1 span")).to_be_visible()

        name = "**a** <b>b</b> :red[c] $d$ -> :smile:"
        with pytest.raises(Exception, match="required"):
            app.budgeter(policy(10)).allocate(candidates((name, "tools", 99, {"required": True})))
        filled.take(app)
        assert f"Required overflow: {name}" in visit(page, server.ui).inner_text()
