"""`replay`: recorded traffic through the real allocator and the cache model."""

import heapq
from collections.abc import Callable, Collection, Iterator
from itertools import chain

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector import workers
from lanescope_collector.analysis.queries import Scope, Sql
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import source
from lanescope_collector.analysis.whatif.allocated import MOST_CHANGED, Allocations, Changed
from lanescope_collector.analysis.whatif.calls import read_calls
from lanescope_collector.analysis.whatif.results import Replay, result
from lanescope_collector.analysis.whatif.tally import Tally, Terms
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

REGRET_SAMPLE = 50
PARALLEL_FROM = 15_000  # Requests. Below this, starting processes costs more than it saves.
Part = tuple[Tally, Tally, list[Changed]]
Progress = Callable[[int, int], None]


def replay(
    reader: Reader,
    policy: Policy,
    scope: Scope | None = None,
    *,
    baseline: Policy | None = None,
    latest: int | None = None,
    processes: int = 1,
    progress: Progress = lambda done, total: None,
    conversation: str | None = None,
    must_keep: Collection[str] = (),
) -> Replay:
    """Compare what was recorded, or `baseline`, with `policy`. `latest` keeps about that many of the newest requests.

    `must_keep` names ids, kinds or tools. `must_keep_lost` counts the requests that would not hold them whole.
    """
    traffic = Traffic(reader, scope)
    terms = Terms(reader.store.models(), frozenset(must_keep), 1 if conversation else traffic.width_ns // 4)
    named, known = (
        Sql(f"{column} = {literal(conversation)}") if conversation else source.EVERY
        for column in ("conversation", "coalesce(conversation, inferred_conversation)")
    )
    observed = source.observed_services(traffic)
    threads, time_slots = source.threads(traffic, observed, known), []
    if traffic.requests["replayable"].any():
        time_slots = (
            source.newest(traffic, latest, named)
            if latest
            else source.time_slots(reader, traffic.scope, named)
        )
    threads = source.last_active(threads, latest) if latest else threads
    allocations = sum(part.replayable for part in time_slots)
    requests = _requests(traffic, observed) if not conversation else sum(part.requests for part in time_slots)
    if not (total := allocations + sum(thread.calls for thread in threads)):
        what = (
            f"no request of the conversation {conversation[:80]!r}"
            if conversation
            else f"none of the {requests:,} requests"
        )
        raise LanescopeError(
            "not_replayable", f"{what} in this scope has a record of its candidates or items."
        )
    stride = max(1, allocations // REGRET_SAMPLE)
    jobs = (
        (window, terms, policy, baseline, stride) for window in source.windows(traffic, time_slots, named)
    )
    processes = min(processes, workers.cores()) if allocations >= PARALLEL_FROM else 1
    parts: Iterator[Part] = chain(
        workers.in_order(_replay_window, jobs, processes, ahead=processes),
        (
            (*source.conversations(traffic, batch, terms).compare(policy, baseline), [])
            for batch in source.batches(threads)
        ),
    )
    before, after, changes = Tally(), Tally(), list[Changed]()
    for old, new, changed in parts:
        before.update(old)
        after.update(new)
        changes = heapq.nlargest(MOST_CHANGED, changes + changed, key=lambda change: change[:2])
        progress(after.totals["requests"], total)
    if not after.totals["failures"] and (
        unknown := [name for name in must_keep if not after.totals["matched", name]]
    ):
        raise LanescopeError(
            "not_found", f"no replayed request holds an item with the id, kind or tool {unknown[0][:80]!r}."
        )
    return result(before, after, requests, [change[2] for change in changes])


def _requests(traffic: Traffic, observed: list[str]) -> int:
    calls = traffic.calls[traffic.calls["service"].isin(observed)]
    return int(traffic.requests["requests"].sum() + (calls["calls"] - calls["allocated"]).sum())


def _replay_window(
    window: source.Window, terms: Terms, policy: Policy, baseline: Policy | None, stride: int
) -> Part:
    return Allocations(window.requests(), read_calls(window.calls), window.targets, terms).compare(
        policy, baseline, stride
    )
