"""Each dashboard page in Chromium, under a filter and during ingest: python -m benchmarks.pages FOLDER

benchmarks.stores makes the folder. Each page is opened once under each filter, so none of its answers is cached.
"""

import sys
import time

from playwright.sync_api import Page, sync_playwright

from benchmarks.load import megabytes, sending
from tests.dashboard.browsing import visit
from tests.dashboard.conftest import FLAGS, NO_ANIMATION
from tests.servers import LANESCOPE, free_port, need, running, serving

SPANS_A_SECOND = 500
FILTERS = ("service=app", "service=sim-coder", "model=gpt-5-mini")
PAGES = [
    *("Cost", "Conversations", "Cache", "Lanes", "Token error", "Reserves"),
    *("Budgets", "What if", "Rollout", "Requests", "SQL", "Overview"),
]
# The old page's elements stay, marked as stale, until the new ones replace them.
HAS_ANSWER = """heading => document.querySelector('[data-testid=stMain] h2')?.innerText.trim() === heading
    && document.querySelector('[data-stale=false] :is(.ls-lead, textarea), [data-test-script-state=notRunning]')"""
IS_DONE = "document.querySelector('[data-test-script-state=notRunning]')"


def seconds_to_open(page: Page, name: str) -> tuple[float, float]:
    """Until the sentence that answers the page's question, or its editor, and until the end of its script."""
    link = page.get_by_role("link").filter(has_text=name).first.element_handle()
    started = time.perf_counter()
    link.evaluate("link => link.click()")
    page.wait_for_function(HAS_ANSWER, arg=name, polling=50, timeout=120_000)
    answered = time.perf_counter()
    page.wait_for_function(IS_DONE, polling=50, timeout=120_000)
    done = time.perf_counter()
    assert not page.locator("[data-testid=stException]").count()
    return answered - started, done - started


def main(folder: str) -> None:
    port = free_port()
    times: dict[str, list[str]] = {name: [] for name in PAGES}
    with (
        serving(folder) as collector,
        running([*LANESCOPE, "dashboard", "--store", folder, "--ui-port", str(port)], port) as dashboard,
        sending(collector.url, SPANS_A_SECOND) as commits,
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=need("chromium"), args=FLAGS).new_page()
        page.add_init_script(NO_ANIMATION)
        for query in FILTERS:
            visit(page, f"http://127.0.0.1:{port}/sql?{query}")
            for name in PAGES:
                seen = len(commits)
                while len(commits) == seen:
                    time.sleep(0.05)
                answered, done = seconds_to_open(page, name)
                times[name].append(f"{answered:.1f} ({done:.1f})")
        peak = megabytes(dashboard.pid)
    print("Seconds to the first answer (and to the whole page), under", ", ".join(FILTERS))
    for name, figures in times.items():
        print(f"{name}: {', '.join(figures)}")
    print(f"the dashboard's peak: {peak:,.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1])
