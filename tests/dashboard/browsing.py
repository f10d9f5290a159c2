"""Steps in Chromium."""

import re

from playwright.sync_api import expect

expect.set_options(timeout=30_000)


def settled(page, heading=None):
    expect(page.get_by_role("heading", name=heading, exact=True, level=2).first).to_be_visible()
    page.wait_for_timeout(150)
    page.wait_for_selector("[data-test-script-state=notRunning]", timeout=60_000)
    expect(page.locator("[data-testid=stSkeleton]")).to_have_count(0)
    assert page.locator("[data-testid=stException]").all_inner_texts() == [], page.url
    return page.locator("[data-testid=stMain]")


def download(page, label):
    with page.expect_download() as started:
        page.get_by_role("button", name=label).click()
    return started.value.path().read_text(encoding="utf-8-sig")


def open_list(box):
    """A list closes when the page scrolls, and the browser reports a scroll only with its next frame."""
    box.evaluate("""async element => {
        element.scrollIntoView({block: "center", behavior: "instant"});
        await new Promise(requestAnimationFrame);
        await new Promise(requestAnimationFrame);
    }""")
    box.click()


def pick(page, label, option):
    open_list(page.get_by_role("combobox", name=re.compile(f"{label}$")).first)
    page.get_by_role("option", name=option, exact=True).click()
    page.keyboard.press("Escape")


def click_first_row(table):
    table.click(position={"x": 60, "y": 55})


def visit(page, address):
    page.goto(address)
    return settled(page)
