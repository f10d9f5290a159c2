"""An edit that is followed at once by a click, and a page that is left open."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import download, pick, settled, visit
from tests.dashboard.link import Link
from tests.logs.test_advice import SESSION, named_session
from tests.provider import providing
from tests.proxy.upstream import KEY, bare
from tests.servers import eventually, serving
from tests.traces import chat, request, span


def click_at_once(page, role, name):
    """Press and release with no pause, and without Playwright's waiting for the page to be still."""
    box = page.get_by_role(role, name=name, exact=role == "link").first.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def downloaded_at_once(page, label):
    with page.expect_download() as started:
        click_at_once(page, "button", label)
    return started.value.path().read_text(encoding="utf-8-sig")


def heading_line(page):
    return page.locator("[data-testid=stMain] .ls-quiet").first


@pytest.mark.parametrize("how", ["typed", "picked"])
def test_a_date_is_kept_by_the_next_link(page, url, how):
    visit(page, f"{url}/cost?range=Custom&since=2026-12-19T00:00")
    field = page.locator("[data-testid=stDateTimeInput]").first
    if how == "typed":
        field.get_by_role("spinbutton", name="day").click()
        page.keyboard.type("23")
    else:
        field.get_by_role("spinbutton", name="day").click()
        page.get_by_role("button", name="December 23, 2026").click()
    click_at_once(page, "link", "Lanes")
    settled(page, "Lanes")
    expect(heading_line(page)).to_contain_text("23 Dec 2026 0")
    eventually(lambda: page.wait_for_timeout(50) or "since=2026-12-23" in page.url, 10)
    copy = page.context.new_page()
    visit(copy, page.url)
    expect(heading_line(copy)).to_have_text(heading_line(page).inner_text())


def test_a_filter_is_kept_by_the_next_link(page, url):
    visit(page, f"{url}/cost")
    page.get_by_role("combobox", name="Service").first.click()
    page.get_by_role("option", name="sim-search", exact=True).click()
    page.keyboard.press("Escape")
    click_at_once(page, "link", "Lanes")
    settled(page, "Lanes")
    expect(heading_line(page)).to_contain_text("Simulated data: sim-search.")
    assert "service=sim-search" in page.url


def test_edits_are_kept_by_the_next_link_and_are_what_the_next_download_holds(page, url):
    visit(page, f"{url}/what_if?target=sim-search")
    editor = page.get_by_label("Policy (TOML)")
    editor.fill(editor.input_value().replace("max_tokens = 1100", "max_tokens = 5000"))
    click_at_once(page, "link", "SQL")
    settled(page, "SQL")
    query = page.get_by_role("textbox", name="Query")
    query.fill("SELECT 7 AS seven")
    assert downloaded_at_once(page, "Download CSV").split() == ["seven", "7"]
    query.fill("SELECT 8 AS eight")
    click_at_once(page, "link", "What if")
    settled(page, "What if")
    assert "max_tokens = 5000" in editor.input_value()
    page.get_by_label("Output reserve, in tokens").fill("1234")
    saved = downloaded_at_once(page, "Download the TOML")
    assert "output = 1234" in saved
    expect(editor).to_have_value(saved)
    settled(page).page.get_by_role("link", name="SQL").click()
    settled(page, "SQL")
    assert download(page, "Download CSV").split() == ["eight", "8"]


def test_drafts_outlast_a_findings_fix_and_switching_clearing_off(page, url):
    visit(page, f"{url}/what_if?target=sim-agent")
    editor = page.get_by_label("Policy (TOML)")
    editor.fill(editor.input_value() + '\n[clear]\nexcept_tools = ["kept"]\n')
    page.get_by_role("button", name="Replay", exact=True).click()
    expect(page.get_by_text("Clear large arguments too")).to_be_visible()
    pick(page, "Clear old tool results", "Never")
    expect(page.get_by_text("Clear large arguments too")).to_be_hidden()
    pick(page, "Clear old tool results", "When full")
    eventually(lambda: '"full"' in editor.input_value())
    settled(page).page.get_by_role("link", name="Lanes").click()
    settled(page, "Lanes").get_by_role("link", name="Cause and fix").first.click()
    settled(page, "Finding").get_by_role("link", name="Edit the fix").click()
    settled(page, "What if")
    assert "sim-search-v2-edited" in editor.input_value()
    pick(page, "Service to replay", "sim-agent")
    eventually(lambda: '["kept"]' in editor.input_value())


def test_an_open_page_says_that_there_is_more_and_leaves_typing_alone(page, filled):
    filled.send(span(1, chat(100)))
    with serving(filled.path, ui=True) as server:
        main = visit(page, f"{server.ui}/requests")
        page.get_by_role("textbox", name="Search").press_sequentially("half a wo")
        filled.send(span(2, chat(200), trace=2))
        expect(main).to_contain_text("New calls have arrived")
        expect(page.get_by_role("textbox", name="Search")).to_have_value("half a wo")
        page.get_by_role("textbox", name="Search").fill("")
        page.get_by_role("button", name="Refresh").click()
        expect(main).to_contain_text("2 requests")


@pytest.mark.parametrize("is_one_burst", [False, True])
def test_a_double_click_uploads_each_call_once_and_keeps_the_report(page, filled, is_one_burst):
    link = Link(page)
    good = json.dumps(request(span(1, chat(100)))).encode()
    files = {"good.json": good, "copy.json": good, "bad.json": b"{not json"}
    with serving(filled.path, ui=True) as server:
        main = visit(page, server.ui)
        page.locator("input[type=file]").set_input_files(
            [{"name": name, "mimeType": "application/json", "buffer": data} for name, data in files.items()]
        )
        expect(page.get_by_text("bad.json")).to_be_visible()
        page.wait_for_timeout(1000)
        submit = page.get_by_role("button", name="Add to the store")
        if is_one_burst:
            with link.requests.stalled():
                submit.dblclick()
                link.wait_until(lambda: len(link.requests.held) >= 2)
        else:
            with link.replies.stalled():
                submit.click()
                link.wait_for_held_label("Add to the store", times=1)
                submit.click()
                link.wait_for_held_label("Add to the store", times=2)
        expect(main).to_contain_text("Found 1 model call in 3 files")
        expect(settled(page)).to_contain_text("bad.json: 0 model calls")
        assert "The store is empty" not in main.inner_text()
        expect(page.get_by_test_id("stFileUploader")).not_to_contain_text("good.json")


def test_each_snippet_runs_as_shown(page, filled, tmp_path):
    (tmp_path / ".claude/projects").mkdir(parents=True)
    (tmp_path / f".claude/projects/{SESSION}.jsonl").write_text(named_session())
    messages = [{"role": "user", "content": "Hi."}]
    call = f"import openai; openai.OpenAI().chat.completions.create(model='gpt-5-mini', messages={messages})"
    (tmp_path / "my_agent.py").write_text(call)
    with serving(filled.path, ui=True) as server, providing() as provider:
        ingest, run, exports, application = (
            visit(page, server.ui).locator("[data-testid=stCode] code").all_inner_texts()
        )
        (tmp_path / "application.py").write_text(application)
        first_step = application.splitlines()[0].removeprefix("# First: ")
        instrumented = (
            "opentelemetry-instrument --metrics_exporter none --logs_exporter none python my_agent.py"
        )
        environment = bare(HOME=str(tmp_path), OPENAI_BASE_URL=f"{provider.url}/v1", OPENAI_API_KEY=KEY)
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        for script in (ingest, run, f"{first_step}\npython application.py", f"{exports}\n{instrumented}"):
            subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, check=True)
        eventually(lambda: filled.one("SELECT count(*), count(DISTINCT service) FROM calls") == (5, 4))


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_names_are_text_and_are_shown_only_on_loopback(page, filled, tmp_path, host):
    (tmp_path / f"{SESSION}.jsonl").write_text(named_session())
    filled.read(named_session())
    flags = ("--logs", str(tmp_path), "--host", host, "--insecure")
    with serving(filled.path, *flags, ui=True, stderr=subprocess.PIPE, text=True) as server:
        shown = visit(page, f"{server.ui}/conversation?id={SESSION}&of=claude-code").inner_text()
        shown += visit(page, f"{server.ui}/request?id=toolu_2").inner_text()
        metrics = page.request.get(f"{server.url}/metrics").text()
    for name in ("CANARY <b>title</b>", "CANARY-branch", "CANARY --all"):
        assert (name in shown) == (host == "127.0.0.1")
    assert "CANARY" not in metrics + server.process.stderr.read() + filled.stored_text()
