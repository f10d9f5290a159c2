"""`replay`: recorded traffic through the real allocator and the cache model."""

from collections.abc import Callable, Collection, Sequence
from functools import cache

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector import workers
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.engine import Engine
from lanescope_collector.analysis.whatif.results import Coverage, Replay, result
from lanescope_collector.analysis.whatif.source import ReplayBatch, ReplayUnit, Source, at_random, last_active
from lanescope_collector.analysis.whatif.tally import ReplaySettings, Tally
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.store import Store

REGRET_SAMPLE = 50
PARALLEL_FROM = 15_000  # Allocations. Below this, starting processes costs more than it saves.
Progress = Callable[[int, int], None]
_opened = cache(Store)


def replay(
    reader: Reader,
    policy: Policy,
    scope: Scope | None = None,
    *,
    baseline: Policy | None = None,
    latest: int | None = None,
    sample: int | None = None,
    processes: int = 1,
    progress: Progress = lambda done, total: None,
    conversation: str | None = None,
    must_keep: Collection[str] = (),
) -> Replay:
    """Compare what was recorded, or `baseline`, with `policy`.

    `latest` keeps about that many of the newest requests. `sample` draws about that many at random, and scales the
    result to the whole scope. Both take whole conversations.
    `must_keep` names ids, kinds or tools. `must_keep_lost` counts the requests that would not hold them whole.
    """
    traffic = Traffic(reader, scope)
    is_narrowed = baseline or conversation or traffic.scope.releases
    left_out = [] if is_narrowed else _other_releases(traffic, policy)
    source = Source(traffic, conversation=conversation, left_out=left_out)
    if not source.units:
        what = f"none of the {source.requests:,} requests"
        if conversation:
            what = f"no request of the conversation {conversation[:80]!r}"
        raise LanescopeError(
            "not_replayable", f"{what} in this scope has a record of its candidates or items."
        )
    whole = last_active(source.units, latest) if latest else source.units
    units = at_random(whole, sample) if sample else whole
    terms = ReplaySettings(
        reader.store.models(), frozenset(must_keep), 1 if conversation else traffic.width_ns // 4
    )
    before, after = compare(source, units, terms, policy, baseline, processes, progress)
    unknown = [name for name in must_keep if not after.totals["matched", name]]
    if unknown and not after.totals["failures"]:
        message = f"no replayed request holds an item with the id, kind or tool {unknown[0][:80]!r}."
        raise LanescopeError("not_found", message)
    coverage = Coverage(
        requests=source.requests,
        replayed=after.totals["requests"],
        scaled=len(units) < len(whole),
        uncovered_usd=source.uncovered_usd,
        left_out_releases=sorted({release for _, release in left_out}),
    )
    if coverage.scaled:
        counts = sum(unit.replayable for unit in whole) / sum(unit.replayable for unit in units)
        drawn_usd = sum(unit.replayable_usd for unit in units)
        dollars = sum(unit.replayable_usd for unit in whole) / drawn_usd if drawn_usd else counts
        before.scale(counts, dollars)
        after.scale(counts, dollars)
    return result(before, after, coverage)


def compare(
    source: Source,
    units: Sequence[ReplayUnit],
    terms: ReplaySettings,
    policy: Policy,
    baseline: Policy | None,
    processes: int = 1,
    progress: Progress = lambda done, total: None,
) -> tuple[Tally, Tally]:
    total = sum(unit.replayable for unit in units)
    allocations = sum(unit.allocations for unit in units)
    stride = max(1, allocations // REGRET_SAMPLE)
    processes = min(processes, workers.cores()) if allocations >= PARALLEL_FROM else 1
    store = source.traffic.reader.store
    shared = store if processes == 1 else store.location.uri
    jobs = ((batch, shared, terms, policy, baseline, stride) for batch in source.batches(units))
    before = Tally()
    after = Tally()
    for old, new in workers.in_order(_compare_batch, jobs, processes, ahead=processes):
        before.update(old)
        after.update(new)
        progress(after.totals["requests"], total)
    return before, after


def _compare_batch(
    batch: ReplayBatch,
    store: Store | str,
    terms: ReplaySettings,
    policy: Policy,
    baseline: Policy | None,
    stride: int,
) -> tuple[Tally, Tally]:
    """Another process is given the store's address."""
    requests = batch.requests(_opened(store) if isinstance(store, str) else store, terms.models)
    return Engine(requests, batch.targets, terms).compare(policy, baseline, stride)


def _other_releases(traffic: Traffic, policy: Policy) -> list[tuple[str, str]]:
    """Of a service's live releases, all but the policy's own or else the latest.

    A policy would otherwise take the credit for each change that was made since the oldest of them.
    """
    rows = traffic.inventory
    rows = rows[(rows["kind"] == "allocation") & ~rows["shadow"]]
    others = []
    for service, own in rows.groupby("service"):
        releases = list(own.groupby("policy_release")["last_ns"].max().sort_values().index)
        kept = policy.release if policy.release in releases or not releases else releases[-1]
        others += [(str(service), release) for release in releases if release != kept]
    return others
