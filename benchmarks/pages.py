"""Each dashboard page in Chromium, during ingest: python -m benchmarks.pages FOLDER [ROUNDS]

benchmarks.stores makes the folder.
"""

import statistics
import sys
import time
from collections import defaultdict

from playwright.sync_api import Page, sync_playwright

from benchmarks.load import megabytes, sending
from tests.dashboard.test_browser import FLAGS, visit
from tests.servers import LANESCOPE, free_port, need, running, serving

SPANS_A_SECOND = 500
# The link to click, and the heading that it leads to.
MENU = "Cost,Conversations,Cache,Lanes,Token error,Reserves,Budgets,What if,Rollout,Requests,SQL,Overview"
WALK = {name: name for name in MENU.split(",")}
WALK |= {
    "Cause and fix": "Finding",
    "Open an example request": "Request",
    "The whole conversation": "Conversation",
}
DONE = """heading => document.querySelector('[data-test-script-state=notRunning]')
    && document.querySelector('[data-testid=stMain] h2')?.innerText.trim() === heading"""


def seconds_to_open(page: Page, link: str, heading: str) -> float:
    target = page.get_by_role("link").filter(has_text=link).first.element_handle()
    started = time.perf_counter()
    target.evaluate("link => link.click()")
    page.wait_for_function(DONE, arg=heading, polling=50, timeout=120_000)
    seconds = time.perf_counter() - started
    assert not page.locator("[data-testid=stException]").count()
    return seconds


def main(folder: str, rounds: int) -> None:
    port = free_port()
    times = defaultdict(list)
    with (
        serving(folder) as collector,
        running([*LANESCOPE, "dashboard", "--store", folder, "--ui-port", str(port)], port) as dashboard,
        sending(collector.url, SPANS_A_SECOND) as commits,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=need("chromium"), args=FLAGS).new_page()
        visit(page, f"http://127.0.0.1:{port}")
        for link, heading in [*WALK.items()] * rounds:
            seen = len(commits)
            while len(commits) < seen + 2:
                time.sleep(0.05)
            times[heading].append(seconds_to_open(page, link, heading))
        peak = megabytes(dashboard.pid)
    for heading, seconds in times.items():
        print(f"{heading}: median {statistics.median(seconds):.1f} s, slowest {max(seconds):.1f} s")
    print(f"the dashboard's peak: {peak:,.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 3)
