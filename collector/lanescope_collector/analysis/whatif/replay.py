"""`replay` runs recorded traffic through the real allocator and the cache model."""

from collections.abc import Callable, Collection, Sequence
from functools import cache

from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector import workers
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.engine import SUMMARY_TOKENS, Engine, Rules
from lanescope_collector.analysis.whatif.from_settings import AgentSettings
from lanescope_collector.analysis.whatif.results import Coverage, Replay, build_replay
from lanescope_collector.analysis.whatif.source import (
    ReplayBatch,
    ReplayUnit,
    ServiceRelease,
    Source,
    at_random,
    last_active,
)
from lanescope_collector.analysis.whatif.tally import ReplaySettings, Tally
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.store import Store

# About this many allocations are also solved exactly.
REGRET_SAMPLE = 50
# With fewer allocations than this, starting processes costs more than it saves.
PARALLEL_FROM = 15_000
MIN_OWN_COMPACTIONS = 3
Progress = Callable[[int, int], None]
_open_store = cache(Store)


def replay(
    reader: Reader,
    policy: Rules,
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
    """Compare what was recorded, or `baseline`, with `policy`, or with other settings of an agent.

    `latest` keeps about that many of the newest requests. `sample` draws about that many at random, and scales the
    result to the whole scope. Both take whole conversations.
    `must_keep` names ids, kinds or tools. `must_keep_lost` counts the requests that would not hold them whole.
    """
    traffic = Traffic(reader, scope)
    is_narrowed = baseline or conversation or traffic.scope.releases
    left_out = []
    if isinstance(policy, AgentSettings):
        policy = with_own_restart(policy, traffic)
    elif not is_narrowed:
        left_out = _other_releases(traffic, policy)
    source = Source(traffic, conversation=conversation, left_out=left_out)
    if not source.units:
        subject = f"none of the {source.requests:,} requests"
        if conversation:
            subject = f"no request of the conversation {conversation[:80]!r}"
        message = f"{subject} in this scope has a record of its candidates or items."
        raise LanescopeError("not_replayable", message)
    population = last_active(source.units, latest) if latest else source.units
    units = at_random(population, sample) if sample else population
    settings = ReplaySettings(
        models=reader.store.models(),
        must_keep=frozenset(must_keep),
        # One conversation's timeline has a point for each call.
        bucket_ns=1 if conversation else traffic.width_ns // 4,
    )
    before, after = compare(
        source, units, settings, policy=policy, baseline=baseline, processes=processes, progress=progress
    )
    unmatched = [name for name in must_keep if not after.totals["matched", name]]
    if unmatched and not after.totals["failures"]:
        message = f"no replayed request holds an item with the id, kind or tool {unmatched[0][:80]!r}."
        raise LanescopeError("not_found", message)
    coverage = Coverage(
        requests=source.requests,
        replayed=after.totals["requests"],
        scaled=len(units) < len(population),
        uncovered_usd=source.uncovered_usd,
        left_out_releases=sorted({release.name for release in left_out}),
    )
    if coverage.scaled:
        scale_up(before, units, population)
        scale_up(after, units, population)
    return build_replay(before, after, coverage)


def with_own_restart(settings: AgentSettings, traffic: Traffic) -> AgentSettings:
    """Return the settings with the size of a restart taken from the traffic's own compactions, if it has enough."""
    if settings.restart_tokens or not settings.compact_at:
        return settings
    restarts = traffic.frame("restarts")
    if len(restarts) < MIN_OWN_COMPACTIONS:
        return settings
    added_tokens = (restarts["input_tokens"] - restarts["first_tokens"]).median()
    return replace(settings, restart_tokens=max(SUMMARY_TOKENS, round(added_tokens)))


def scale_up(tally: Tally, sample: Sequence[ReplayUnit], population: Sequence[ReplayUnit]) -> None:
    """Scale counts by the number of requests, and dollars by the recorded bill."""
    count_factor = sum(unit.replayable for unit in population) / sum(unit.replayable for unit in sample)
    sample_usd = sum(unit.replayable_usd for unit in sample)
    population_usd = sum(unit.replayable_usd for unit in population)
    dollar_factor = population_usd / sample_usd if sample_usd else count_factor
    tally.scale(count_factor, dollar_factor)


def compare(
    source: Source,
    units: Sequence[ReplayUnit],
    settings: ReplaySettings,
    *,
    policy: Rules,
    baseline: Policy | None,
    processes: int = 1,
    progress: Progress = lambda done, total: None,
) -> tuple[Tally, Tally]:
    """Replay `units` batch by batch, and return the tallies under `baseline` and under `policy`."""
    total = sum(unit.replayable for unit in units)
    allocations = sum(unit.allocations for unit in units)
    solve_every = max(1, allocations // REGRET_SAMPLE)
    processes = min(processes, workers.cores()) if allocations >= PARALLEL_FROM else 1
    store = source.traffic.reader.store
    store_or_uri = store if processes == 1 else store.location.uri
    jobs = ((batch, store_or_uri, settings, policy, baseline, solve_every) for batch in source.batches(units))
    before = Tally()
    after = Tally()
    for batch_before, batch_after in workers.in_order(_compare_batch, jobs, processes, ahead=processes):
        before.update(batch_before)
        after.update(batch_after)
        progress(after.totals["requests"], total)
    return before, after


def _compare_batch(
    batch: ReplayBatch,
    store: Store | str,
    settings: ReplaySettings,
    policy: Rules,
    baseline: Policy | None,
    solve_every: int,
) -> tuple[Tally, Tally]:
    """Replay one batch. In a worker process, `store` is the store's address."""
    if isinstance(store, str):
        store = _open_store(store)
    requests = batch.requests(store, settings.models)
    return Engine(requests, batch.targets, settings).compare(policy, baseline, solve_every)


def _other_releases(traffic: Traffic, policy: Policy) -> list[ServiceRelease]:
    """Return the live releases to leave out: for each service, all but the policy's own or else the latest.

    A policy would otherwise take the credit for each change that was made since the oldest of them.
    """
    inventory = traffic.inventory
    live = inventory[(inventory["kind"] == "allocation") & ~inventory["shadow"]]
    others = []
    for service, rows in live.groupby("service"):
        last_used = rows.groupby("policy_release")["last_ns"].max()
        releases = list(last_used.sort_values().index)
        if not releases:
            continue
        kept = policy.release if policy.release in releases else releases[-1]
        others += [ServiceRelease(str(service), release) for release in releases if release != kept]
    return others
