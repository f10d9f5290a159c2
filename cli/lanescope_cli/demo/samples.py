"""Fills a store with the recorded traffic, and a simulated week that has incidents in it."""

from lanescope_cli.assets import asset
from lanescope_cli.demo.agent import simulate_agent
from lanescope_cli.demo.rollouts import simulate_rollouts
from lanescope_cli.demo.simulator import simulate
from lanescope_cli.demo.workloads import Fault, Workload
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.ingest.files import FileContent, find_files, read_stream
from lanescope_collector.ingest.importer import Importer
from lanescope_collector.ingest.spans import Span
from lanescope_collector.store.store import Store

AGENT_CALLS = (70, 420, 45, 160, 30, 90)  # The length of each of the simulated agent's conversations.
HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
SMALLER_LANE = {"release": "sim-search-v2", "lanes": {"evidence": {"max_tokens": 1100}}}
WORKLOADS = (
    Workload(
        service="sim-search",
        requests=1300,
        mishaps=0.004,
        faults=(Fault("lane_starvation", start=0.6, policy=SMALLER_LANE),),
    ),
    Workload(
        service="sim-copilot",
        provider="anthropic",
        model="claude-sonnet-4-5",
        requests=1100,
        mishaps=0.004,
        faults=(Fault("prefix_break", start=0.75), Fault("counter_drift", size=1.12, start=0.3, end=0.5)),
    ),
    Workload(
        service="sim-agent",
        model="gpt-4.1",
        requests=900,
        mishaps=0.004,
        run_tokens=58_000,
        faults=(
            Fault("required_overflow", share=0.1, start=0.85),
            Fault("reserve_exhausted", share=0.3, start=0.45, end=0.7),
        ),
    ),
)


def fill(store: Store) -> None:
    """Add the sample traffic to the store. The spans are the same every time, so a second run adds nothing."""
    importer = Importer(store)
    last_ns = 0
    for path in find_files([asset("sample_traces")]):
        with path.open("rb") as file:
            for _, found in read_stream(FileContent(file), path.name):
                importer.add(found)
                if isinstance(found, Span):
                    last_ns = max(last_ns, found.start_ns)
    # The week ends with the recording, so that both stay on one time axis however old the recording is.
    week_start = last_ns / 1e9 - WEEK
    for workload in WORKLOADS:
        for span in simulate(workload, seed=1, start=week_start, seconds=WEEK - HOUR):
            importer.add(span)
    for span in simulate_agent(seed=1, start=week_start, seconds=WEEK - DAY, lengths=AGENT_CALLS):
        importer.add(span)
    for span in simulate_rollouts(seed=1, start=week_start + 5 * DAY, seconds=2 * DAY - HOUR):
        importer.add(span)
    importer.finish()
    Deriver(store).catch_up()
