"""`replay`: the real allocator, run again on stored requests."""

import heapq
import multiprocessing
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import pyarrow as pa
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.selection.allocation import allocate
from lanescope.selection.exact import solve_exact
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.recorded import Recorded, read_recorded
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import source
from lanescope_collector.analysis.whatif.outcomes import (
    Outcome,
    Rerun,
    Tally,
    Totals,
    as_recorded,
    by_lane,
    figures,
)
from lanescope_collector.store.reader import Reader

MOST_CHANGED = 10
REGRET_SAMPLE = 50
REGRET_STATES = 20_000
PARALLEL_FROM = 15_000  # Requests. Below this, starting processes costs more than it saves.
UNKNOWNS = (
    "Replay cannot know the answers' quality, or how other answers would have changed later turns. It has no content, "
    "so it runs no preflight. Cache hits and cost assume that the cache serves the same share of reusable tokens as before."
)
Change = tuple[int, str, dict[str, Any]]
Part = tuple[Totals, Totals, Totals, list[Change]]


class Replay(Struct, frozen=True, kw_only=True):
    requests: int  # In the scope.
    replayed: int  # Those with a record of their candidates.
    changed: int
    new_failures: int
    same_policy: int  # Requests for which this is the recorded policy,
    reproduced: int  # and how many of those gave the recorded digest.
    before: dict[str, float | None]
    after: dict[str, float | None]
    lanes: list[dict[str, Any]]
    most_changed: list[dict[str, Any]]
    regret: dict[str, float | None]
    simulated: bool
    unknowns: str = UNKNOWNS


def replay(
    reader: Reader,
    policy: Policy,
    scope: Scope | None = None,
    *,
    baseline: Policy | None = None,
    latest: int | None = None,
    processes: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Replay:
    """Compare what was recorded, or `baseline`, with `policy`. `latest` keeps about that many of the newest requests."""
    scope = scope or Scope()
    traffic = Traffic(reader, scope)
    requests = int(traffic.requests["requests"].sum())
    parts = source.newest(traffic, latest) if latest else source.slices(reader, scope)
    if not (total := sum(part.replayable for part in parts)):
        raise LanescopeError(
            "not_replayable",
            f"none of the {requests:,} requests in this scope has a record of its candidates.",
        )
    before, after, recorded = Counter[Any](), Counter[Any](), Counter[Any]()
    changes: list[Change] = []
    jobs = ((policy, baseline, rows, calls, total) for rows, calls in source.windows(reader, scope, parts))
    for part in _in_order(jobs, min(processes, os.cpu_count() or 1) if total >= PARALLEL_FROM else 1):
        for totals, more in zip((before, after, recorded), part[:3], strict=True):
            totals.update(more)
        changes = heapq.nlargest(MOST_CHANGED, changes + part[3], key=lambda change: change[:2])
        progress(after["requests"], total)
    solved = after["solved"]
    return Replay(
        requests=requests,
        replayed=after["requests"],
        changed=after["changed"],
        new_failures=after["new_failures"],
        same_policy=after["same_policy"],
        reproduced=after["reproduced"],
        before=figures(before, recorded),
        after=figures(after, recorded),
        lanes=list(by_lane(before, after)),
        most_changed=[change[2] for change in changes],
        regret={
            "solved": solved,
            "too_large": after["too_large"],
            "share_with_regret": after["with_regret"] / solved if solved else None,
            "mean_utility": after["regret"] / 1e6 / solved if solved else None,
        },
        simulated=bool(after["simulated"]),
    )


def _in_order(jobs: Iterable[tuple[Any, ...]], processes: int) -> Iterator[Part]:
    if processes == 1:
        yield from (_replay_window(*job) for job in jobs)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        running: deque[Future[Part]] = deque()
        for job in jobs:
            running.append(pool.submit(_replay_window, *job))
            if len(running) > processes:  # Executor.map would read every window ahead.
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _replay_window(
    policy: Policy, baseline: Policy | None, rows: pa.Table, call_rows: pa.Table, total: int
) -> Part:
    calls = {call["allocation_id"]: call for call in call_rows.to_pylist()}
    rerun, first = Rerun(policy), Rerun(baseline) if baseline else as_recorded
    before, after, recorded = Tally(), Tally(), Tally()
    totals, changes = after.totals, []
    stride = max(1, total // REGRET_SAMPLE)
    for request in (each for batch in rows.to_batches(500) for each in read_recorded(batch) if each.policy):
        facts = request.facts
        call, old, new = calls.get(facts["allocation_id"]), first(request), rerun(request)
        utilities = before.add(request, old, call), after.add(request, new, call)
        if baseline:
            recorded.add(request, as_recorded(request), call)
        totals["simulated"] += facts["simulated"]
        if (old.reasons, old.tokens, old.error) != (new.reasons, new.tokens, new.error):
            totals["changed"] += 1
            totals["new_failures"] += bool(new.error and not old.error)
            moved = sum(abs(a - b) for a, b in zip(_sent(request, old), _sent(request, new), strict=True))
            changes.append((moved, facts["allocation_id"], request, old, new, utilities))
            if len(changes) > 10 * MOST_CHANGED:
                changes = heapq.nlargest(MOST_CHANGED, changes, key=lambda change: change[:2])
        if new.policy.sha256 == facts["policy_sha256"]:
            totals["same_policy"] += 1
            digest = (
                None
                if new.error
                else allocate(new.policy, request.candidates, removed=request.removed).manifest_sha256
            )
            totals["reproduced"] += (digest, new.error) == (facts["manifest_sha256"], facts["error"])
        if int(facts["allocation_id"], 16) % stride == 0 and not new.error:
            _add_regret(totals, new.policy, request)
    top = heapq.nlargest(MOST_CHANGED, changes, key=lambda change: change[:2])
    described = [(change[0], change[1], _describe(*change[2:])) for change in top]
    return before.totals, totals, (recorded if baseline else before).totals, described


def _sent(request: Recorded, outcome: Outcome) -> list[int]:
    if outcome.error:
        return [0] * len(request.candidates)
    return [0 if reason else tokens for reason, tokens in zip(outcome.reasons, outcome.tokens, strict=True)]


def _describe(request: Recorded, old: Outcome, new: Outcome, utilities: tuple[int, int]) -> dict[str, Any]:
    sizes = list(zip(request.candidates, _sent(request, old), _sent(request, new), strict=True))
    return {
        "allocation_id": request.facts["allocation_id"],
        "trace_id": request.facts["trace_id"],
        "tokens_before": sum(size for _, size, _ in sizes),
        "tokens_after": sum(size for _, _, size in sizes),
        "utility_change": (utilities[1] - utilities[0]) / 1e6,
        "gained": [candidate.id for candidate, was, now in sizes if now > was],
        "lost": [candidate.id for candidate, was, now in sizes if now < was],
        "error": new.error,
    }


def _add_regret(totals: Totals, policy: Policy, request: Recorded) -> None:
    try:
        regret = solve_exact(policy, request.candidates, max_states=REGRET_STATES).regret
    except LanescopeError:
        totals["too_large"] += 1
    else:
        totals.update(solved=1, regret=regret, with_regret=regret > 0)
