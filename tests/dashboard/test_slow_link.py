"""Over a slow link, the browser reports values that the page has since replaced, and its messages arrive in bursts."""

import tomllib

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import download, pick, settled, visit
from tests.dashboard.link import Link

CLEARING = "Clear old tool results"
EDITOR = "Policy (TOML)"


@pytest.fixture
def link(page, url):
    link = Link(page)
    visit(page, f"{url}/what_if?target=sim-agent")
    return link


def saved_policy(page):
    settled(page)
    return tomllib.loads(download(page, "Download the TOML"))


def test_a_choice_outlasts_a_click_that_is_made_before_the_editor_shows_it(page, link):
    with link.replies.stalled():
        pick(page, CLEARING, "When full")
        link.wait_for_held_label(EDITOR, times=1)
        page.get_by_role("button", name="Replay", exact=True).click()
        link.wait_for_held_label(EDITOR, times=2)
    settled(page)
    expect(page.get_by_role("combobox", name=CLEARING)).to_have_value("When full")
    assert saved_policy(page)["clear"] == {"when": "full"}


def test_a_choice_outlasts_the_timer_that_looks_for_new_calls(page, link):
    editor = page.get_by_label(EDITOR)
    editor.fill(editor.input_value() + "\n[clear]\nkeep_steps = 3\n")
    editor.blur()
    expect(page.get_by_text("Clear large arguments too")).to_be_visible()
    settled(page)
    with link.replies.stalled():
        pick(page, CLEARING, "Never")
        link.wait_for_held_label(EDITOR, times=1)
        link.wait_for_timer()
    expect(page.get_by_text("Clear large arguments too")).to_be_hidden()
    pick(page, CLEARING, "When full")
    assert saved_policy(page)["clear"] == {"when": "full", "keep_steps": 3}


def test_edits_that_arrive_in_one_burst_are_all_kept(page, link):
    editor = page.get_by_label(EDITOR)
    with link.requests.stalled():
        editor.fill(editor.input_value().replace("safety = 300", "safety = 321"))
        pick(page, CLEARING, "When full")
        page.get_by_label("Output reserve, in tokens").fill("1234")
        page.get_by_role("button", name="Replay", exact=True).click()
        link.wait_until(lambda: len(link.requests.held) >= 4)
    policy = saved_policy(page)
    assert policy["clear"] == {"when": "full"}
    assert policy["reserves"] == {"output": 1234, "protocol": 30, "safety": 321}


def test_a_value_that_the_page_replaced_can_be_chosen_again(page, link):
    pick(page, CLEARING, "When full")
    page.get_by_role("button", name="Discard edits").click()
    expect(page.get_by_role("button", name="Discard edits")).to_be_hidden()
    pick(page, CLEARING, "When full")
    assert saved_policy(page)["clear"] == {"when": "full"}


def test_a_replaced_value_that_is_typed_again_later_arrives_with_the_next_click(page, link):
    reserve = page.get_by_label("Output reserve, in tokens")
    reserve.fill("1234")
    reserve.blur()
    page.get_by_role("button", name="Discard edits").click()
    expect(reserve).to_have_value("1000")
    settled(page)
    link.wait_for_timer()
    with link.requests.stalled():
        reserve.fill("1234")
        page.get_by_role("button", name="Replay", exact=True).click()
    assert saved_policy(page)["reserves"]["output"] == 1234


def test_a_draft_outlasts_a_run_whose_replies_were_dropped(page, link):
    """Streamlit drops the replies that it has not yet sent when the next message starts a new run."""
    pick(page, CLEARING, "When full")
    settled(page).page.get_by_role("link", name="SQL").click()
    settled(page, "SQL")
    with link.replies.stalled():
        page.get_by_role("link", name="What if").click()
        link.wait_for_held_end_of_run()
        link.replies.held.clear()
        page.get_by_role("link", name="What if").click()
    settled(page, "What if")
    expect(page.get_by_role("combobox", name=CLEARING)).to_have_value("When full")
    assert saved_policy(page)["clear"] == {"when": "full"}
