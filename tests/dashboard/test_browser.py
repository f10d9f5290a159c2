import base64
import json
import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from lanescope_collector import analysis
from tests.builders import candidates, policy
from tests.dashboard.browsing import click_first_row, download, open_list, pick, settled, visit
from tests.servers import LANESCOPE, certificate, serving
from tests.traces import chat, request, span

SEND = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
provider.get_tracer("app").start_span("hello").end()
"""


def test_an_incident_is_three_clicks_from_its_cause_and_an_example(page, url, demo):
    finding = analysis.doctor(demo)[3]
    visit(page, url)
    page.get_by_text("more:").click()
    page.get_by_role("link", name="Cause and fix").nth(3).click()
    expect(settled(page, "Finding")).to_contain_text(finding.remedy.replace("`", ""))
    page.get_by_role("link", name="Open an example request").click()
    expect(settled(page, "Request")).to_contain_text(finding.examples[0])


def test_filters_follow_links_and_a_copied_url_opens_the_same_view(page, url):
    visit(page, f"{url}/?service=support-assistant&range=Last+day")
    page.get_by_role("link", name="Cause and fix").first.click()
    settled(page, "Finding")
    assert page.url.count("service=support-assistant") == 1
    page.get_by_role("link", name="Requests", exact=True).first.click()
    assert "Simulated" not in settled(page, "Requests").inner_text()
    page.locator("[data-testid=stDataFrame]").click(position={"x": 80, "y": 55})
    trace = settled(page, "Request").get_by_text("· trace").inner_text()
    assert "service=support-assistant" in page.url
    assert "range=Last" in page.url
    expect(visit(page.context.new_page(), page.url)).to_contain_text(trace)
    expect(visit(page, f"{url}/requests?q={trace[-32:]}")).to_contain_text("1 request in the whole store")


def test_a_click_on_a_chart_opens_the_requests_behind_it(page, url):
    visit(page, f"{url}/cache").locator(".barlayer .point path").first.click(
        force=True, position={"x": 5, "y": 5}
    )
    expect(settled(page, "Requests")).to_contain_text("where the cache missed")
    page.locator("[data-testid=stDataFrame]").click(position={"x": 80, "y": 55})
    settled(page, "Request")
    page.go_back()
    expect(settled(page, "Requests")).to_contain_text("where the cache missed")
    page.go_back()
    settled(page, "Cache")


def test_a_grafana_link_sets_the_range(page, url, demo):
    end = demo.rows("SELECT max(start_ns) // 1000000 AS ms FROM spans WHERE service = 'sim-search'")[0]["ms"]
    main = visit(page, f"{url}/lanes?from={end - 3 * 86_400_000}&to={end}")
    assert "vs previous period" in main.inner_text()
    assert (
        main.get_by_text(" UTC.").first.inner_text() in visit(page.context.new_page(), page.url).inner_text()
    )


def test_each_edit_of_a_query_runs_and_downloads_and_comes_back(page, url):
    main = visit(page, f"{url}/sql")
    for rows in (3, 4, 5):
        page.get_by_role("textbox", name="Query").fill(f"SELECT '=1+1' AS text FROM range({rows})")
        page.get_by_role("button", name="Run").click()
        expect(main).to_contain_text(f"returned {rows} rows")
        settled(page)
        assert download(page, "Download CSV").split() == ["text", *["'=1+1"] * rows]
    page.go_back()
    expect(main).to_contain_text("returned 4 rows")
    expect(page.get_by_role("textbox", name="Query")).to_have_value(re.compile(r"range\(4\)"))
    page.get_by_role("link", name="Cost").click()
    settled(page, "Cost")
    page.get_by_role("link", name="SQL").click()
    expect(settled(page, "SQL")).to_contain_text("returned 4 rows")
    page.reload()
    expect(settled(page, "SQL")).to_contain_text("returned 4 rows")


def test_a_policy_edit_survives_everything_and_is_what_downloads(page, url):
    main = visit(page, f"{url}/what_if?target=sim-search")
    editor = page.get_by_label("Policy (TOML)")
    edit = editor.input_value().replace("max_tokens = 1100", "max_tokens = 5000")
    editor.fill(edit)
    edit = edit.replace("sim-search-v2", "sim-search-v2-edited")
    assert download(page, "Download the TOML") == edit
    assert "5000" in edit
    expect(main).to_contain_text("of 520 requests")
    settled(page)
    click_first_row(page.locator("[data-testid=stDataFrame]").last)
    settled(page, "Request")
    expect(page.get_by_role("heading", name="Request", exact=True, level=2)).to_be_in_viewport()
    page.go_back()
    settled(page, "What if")
    expect(editor).to_have_value(edit)
    pick(page, "Service to replay", "sim-agent")
    expect(main).to_contain_text("This is the policy that sim-agent ran")
    pick(page, "Service to replay", "sim-search")
    expect(editor).to_have_value(edit)
    settled(page)
    page.reload()
    settled(page, "What if")
    page.get_by_role("button", name="Propose a policy").click()
    # The search replays many policies, which can outlast the usual wait on busy cores.
    expect(main).to_contain_text(re.compile("Searched on|Nothing is better"), timeout=120_000)
    expect(editor).to_have_value(edit)
    pick(page, "Clear old tool results", "When it pays")
    expect(editor).to_have_value(re.compile(r"5000[^$]*\[clear\]"))
    settled(page)
    copy = page.context.new_page()
    visit(copy, page.url)
    expect(copy.get_by_label("Policy (TOML)")).to_have_value(editor.input_value())


def test_back_returns_to_a_search_and_to_a_chosen_candidate(page, url):
    main = visit(page, f"{url}/requests")
    page.get_by_role("textbox", name="Search").fill("warranty")
    page.keyboard.press("Enter")
    expect(main).to_contain_text("matches 'warranty'")
    click_first_row(settled(page).locator("[data-testid=stDataFrame]"))
    settled(page, "Request")
    open_list(page.get_by_role("combobox", name="Candidate id"))
    page.keyboard.type("system")
    page.get_by_role("option", name="system", exact=True).click()
    expect(main).to_contain_text("'system' was sent whole")
    settled(page).get_by_role("link", name="The whole conversation").click()
    settled(page, "Conversation")
    page.go_back()
    expect(settled(page, "Request")).to_contain_text("'system' was sent whole")
    page.go_back()
    page.go_back()
    expect(settled(page, "Requests")).to_contain_text("matches 'warranty'")
    expect(page.get_by_role("textbox", name="Search")).to_have_value("warranty")


def test_every_link_holds_the_filters_and_a_list_follows_the_sidebar(page, url, demo):
    visit(page, f"{url}/?service=sim-search&range=Last+day")
    for link in page.locator("[data-testid=stPageLink] a").all():
        assert {"service=sim-search", "range=Last+day"} <= set(
            urlsplit(link.get_attribute("href")).query.split("&")
        )
    main = visit(page, f"{url}/requests?subset=any_starved")
    pick(page, "Service", "support-assistant")
    (row,) = demo.rows(
        "SELECT count(*) AS n FROM allocations WHERE starved AND service = 'support-assistant'"
    )
    expect(main).to_contain_text(f"{row['n']} requests")
    settled(page).get_by_role("button", name="Page 2").click()
    expect(page).to_have_url(re.compile("page=2"))


def test_a_conversation_of_real_logs_opens_a_call_and_comes_back(page, real_logs):
    with serving(real_logs.path, ui=True) as server:
        click_first_row(visit(page, f"{server.ui}/conversations").locator("[data-testid=stDataFrame]"))
        sentence = settled(page, "Conversation").locator(".ls-lead").inner_text()
        click_first_row(page.locator("[data-testid=stDataFrame]").last)
        expect(settled(page, "Request")).to_contain_text("input tokens")
        page.go_back()
        expect(settled(page, "Conversation")).to_contain_text(sentence)


def test_uploads_and_snippets_behind_the_login_over_tls(browser, filled, app, tmp_path):
    cert, key = certificate(tmp_path)
    login = {"http_credentials": {"username": "any", "password": "pw"}, "ignore_https_errors": True}
    page = browser.new_context(**login).new_page()
    flags = [
        "--password",
        "pw",
        "--token",
        "s3cret",
        "--keep-attribute",
        "team",
        "--tls-cert",
        cert,
        "--tls-key",
        key,
    ]
    with serving(filled.path, *flags, ui=True) as server:
        address = server.ui.replace("http:", "https:")
        assert browser.new_context(ignore_https_errors=True).request.get(address).status == 401
        main = visit(page, f"{address}/add_data")
        assert all(
            cookie["secure"] for cookie in page.context.cookies() if cookie["name"] == "lanescope_session"
        )
        exports = main.locator("code", has_text="export OTEL").inner_text()
        environment = os.environ | {"LANESCOPE_TOKEN": "s3cret", "REQUESTS_CA_BUNDLE": str(cert)}
        subprocess.run(
            ["bash", "-c", f'{exports}\n"$0" -c "$1"', sys.executable, SEND], env=environment, check=True
        )
        assert filled.one("SELECT count(*) FROM spans") == 1
        assert "s3cret" not in page.content()

        contents = {"good.json": request(span(2, chat(100, team="blue"))), "plain.json": request(span(3))}
        files = {name: json.dumps(each).encode() for name, each in contents.items()} | {"empty.json": b" "}
        page.locator("input[type=file]").set_input_files(
            [{"name": name, "mimeType": "application/json", "buffer": data} for name, data in files.items()]
        )
        expect(page.get_by_text("empty.json")).to_be_visible()
        page.wait_for_timeout(1000)
        page.get_by_role("button", name="Add to the store").click()
        for said in (
            "Some files had problems or no model calls",
            "good.json: 1 model call",
            "plain.json: 0 model calls",
            "empty.json: 0",
        ):
            expect(main).to_contain_text(said)
        assert "blue" in filled.one("SELECT attributes FROM spans WHERE attributes IS NOT NULL")

        name = "**a** <b>b</b> :red[c] $d$ -> :smile:"
        with pytest.raises(Exception, match="required"):
            app.budgeter(policy(10)).allocate(candidates((name, "tools", 99, {"required": True})))
        filled.take(app)
        assert f"Required overflow: {name}" in visit(page, address).inner_text()


@pytest.mark.parametrize("flag", ["--token", "--password"])
def test_either_secret_guards_every_port(filled, flag):
    with serving(filled.path, flag, "s3cret", ui=True) as server:
        for url, credentials in [
            (server.ui, "Basic " + base64.b64encode(b"any:s3cret").decode()),
            (f"{server.url}/metrics", "Bearer s3cret"),
        ]:
            # The dashboard's port is open for some seconds before the dashboard answers.
            assert httpx.get(url, timeout=60).status_code == 401
            assert httpx.get(url, headers={"Authorization": credentials}, timeout=60).status_code == 200
    refused = subprocess.run([*LANESCOPE, "serve", flag, ""], capture_output=True, text=True)
    assert "it is empty" in refused.stderr
