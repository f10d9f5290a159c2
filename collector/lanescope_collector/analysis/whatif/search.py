"""`tune`: looks for a better policy on earlier traffic, and reports on later traffic that it did not see."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope.vocabulary import LANES, SCREENED
from lanescope_collector.analysis.findings.finding import round_up
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.recorded import Recorded, latest_policy, read_recorded
from lanescope_collector.analysis.tokens.advice import input_advice, output_advice
from lanescope_collector.analysis.tokens.report import DEFAULT_RISK, since_last_change
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import source
from lanescope_collector.analysis.whatif.outcomes import Call, Rerun, Tally
from lanescope_collector.analysis.whatif.policy_text import annotated, value_at
from lanescope_collector.analysis.whatif.run import Replay, replay
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms

MIN_REQUESTS = 30
SEARCH_SHARE = 0.7
SEARCH_REQUESTS = 600
CHECK_REQUESTS = 3_000
MIN_GAIN = 0.005  # A change must earn its place in the diff.
CACHED_PRICE = 0.1  # Of the uncached price, as most providers charge.
Move = tuple[dict[str, Any], str]  # Dotted keys with their values, and the reason.


class Proposal(Struct, frozen=True, kw_only=True):
    improved: bool
    message: str
    policy: Policy
    toml: str
    changes: list[dict[str, Any]]
    searched: int
    holdout: Replay  # The starting policy against the proposal, on the later traffic.


class _Score(Struct, frozen=True):
    value: float
    cost: float
    failures: set[str]


class _Judge:
    """Value = the mean share of each lane's utility that is sent − 0.1 × the starved share − cost_weight × cost."""

    def __init__(
        self, requests: list[tuple[Recorded, Call | None]], start: Policy, cost_weight: float
    ) -> None:
        self.requests, self._cost_weight = requests, cost_weight
        self._offered = Counter[str]()
        for request, _ in requests:
            distinct = {
                (c.lane, c.content_sha256): c.utility_microunits for c in request.candidates if not c.rejected
            }
            for (lane, _digest), utility in distinct.items():
                self._offered[lane] += utility + 1
        self._unit_cost = 1.0
        self._unit_cost = max(1.0, self(start).cost)

    def __call__(self, policy: Policy) -> _Score:
        rerun, tally, sent, failures = Rerun(policy), Tally(), Counter[str](), set()
        for request, call in self.requests:
            outcome = rerun(request)
            tally.add(request, outcome, call)
            if outcome.error:
                failures.add(request.facts["allocation_id"])
            pairs = zip(request.candidates, outcome.reasons, strict=False)
            for (lane, _), utility in {
                (c.lane, c.content_sha256): c.utility_microunits for c, r in pairs if r is None
            }.items():
                sent[lane] += utility + 1
        totals = tally.totals
        cost = (totals["selected_tokens"] - (1 - CACHED_PRICE) * totals["reusable_tokens"]) / self._unit_cost
        kept = sum(sent[lane] / offered for lane, offered in self._offered.items()) / max(
            1, len(self._offered)
        )
        trouble = (0.1 * totals["starved"] + totals["failures"]) / len(self.requests)
        return _Score(kept - trouble - self._cost_weight * cost, cost, failures)


def tune(
    reader: Reader,
    scope: Scope | None = None,
    *,
    policy: Policy | None = None,
    text: str | None = None,
    keep: Sequence[str] = (),
    max_cost_increase: float | None = None,
    cost_weight: float = 0.05,
    risk: float = DEFAULT_RISK,
) -> Proposal:
    """Start from `policy`, or the latest recorded one. `text` is its TOML, whose comments are then kept.

    `keep` names keys that must not change, such as `reserves.*`. `max_cost_increase` is a share.
    """
    traffic = Traffic(reader, scope)
    if len(services := sorted(set(traffic.requests["service"]))) > 1:
        raise LanescopeError(
            "invalid_query",
            f"a policy serves one service. Choose one of {', '.join(services)} with --service.",
        )
    parts = source.slices(reader, traffic.scope)
    counts = np.cumsum([part.replayable for part in parts])
    if len(parts) < 2 or counts[-1] < MIN_REQUESTS:
        found = counts[-1] if parts else 0
        raise LanescopeError(
            "too_little_data", f"tuning needs {MIN_REQUESTS} replayable requests; this scope has {found}."
        )
    split = min(len(parts) - 1, int(np.searchsorted(counts, SEARCH_SHARE * counts[-1])) + 1)
    moment = from_ms(parts[split].first_ms)
    start = policy or latest_policy(reader, traffic.scope)
    assert start

    def judge(within: list[source.Slice], count: int) -> _Judge:
        requests = []
        for rows, call_rows in source.windows(reader, traffic.scope, source.latest(within, count)):
            calls = {call["allocation_id"]: call for call in call_rows.to_pylist()}
            requests += [
                (each, calls.get(each.facts["allocation_id"])) for each in read_recorded(rows) if each.policy
            ]
        return _Judge(requests[-count:], start, cost_weight)

    earlier = judge(parts[:split], SEARCH_REQUESTS)
    needed, optional = _reserve_moves(traffic.narrowed(until=moment), start, risk)
    best, reasons = _search(earlier, start, needed, optional, keep, max_cost_increase)
    later = judge(parts[split:], CHECK_REQUESTS)
    old, new = later(start), later(best)
    mends_reserve = any(key in reasons for move, _ in needed for key in move)
    within_cost = max_cost_increase is None or new.cost <= old.cost * (1 + max_cost_increase)
    improved = bool(reasons) and (new.value > old.value or mends_reserve) and within_cost
    # The search saw a sample. No request in the whole scope may newly fail.
    improved = improved and not replay(reader, best, traffic.scope, baseline=start).new_failures
    if not improved:
        message = (
            "The best change that was found did not hold up on the rest of the traffic." if reasons else ""
        )
        best, reasons, message = start, {}, f"Nothing is better than the current policy. {message}".strip()
    else:
        reasons["release"] = "a changed policy needs its own name"
        best = best.override({"release": f"{start.release[:190]}-tuned"})
        message = f"Searched on {len(earlier.requests):,} requests before {moment:%Y-%m-%d %H:%M:%S} UTC."
    changes = [
        {"key": key, "from": value_at(start, key), "to": value_at(best, key), "why": why}
        for key, why in reasons.items()
    ]
    return Proposal(
        improved=improved,
        message=message,
        policy=best,
        toml=annotated(start, text, changes),
        changes=changes,
        searched=len(earlier.requests),
        holdout=replay(reader, best, replace(traffic.scope, since=moment), baseline=start),
    )


def _search(
    judge: _Judge,
    start: Policy,
    needed: list[Move],
    optional: list[Move],
    keep: Sequence[str],
    max_increase: float | None,
) -> tuple[Policy, dict[str, str]]:
    """Coordinate ascent: for each setting in turn, take the value that gains most."""
    best, score, reasons = start, (first := judge(start)), dict[str, str]()

    def attempt(moves: list[Move], min_gain: float) -> bool:
        nonlocal best, score
        tried = []
        for changes, why in moves:
            changes = {key: value for key, value in changes.items() if value != value_at(best, key)}
            if not changes or any(
                fnmatchcase(key, p) or key.startswith(p + ".") for key in changes for p in keep
            ):
                continue
            try:
                policy = _with(best, changes)
            except LanescopeError:
                continue
            result = judge(policy)
            if result.failures <= first.failures and (
                max_increase is None or result.cost <= first.cost * (1 + max_increase)
            ):
                tried.append((result, policy, dict.fromkeys(changes, why)))
        # Of the values that are about as good as the best, the first listed is the most modest.
        top = max((result.value for result, _, _ in tried), default=0.0)
        for result, policy, explained in tried:
            if result.value >= top - MIN_GAIN / 2 and result.value > score.value + min_gain:
                best, score = policy, result
                reasons.update(explained)
                return True
        return False

    for move in needed:
        attempt([move], -np.inf)
    for _ in range(3):
        settings = [*([move] for move in optional), *_settings(judge, start)]
        if not [moves for moves in settings if attempt(moves, MIN_GAIN)]:
            break
    return best, {key: why for key, why in reasons.items() if value_at(best, key) != value_at(start, key)}


def _settings(judge: _Judge, policy: Policy) -> Iterator[list[Move]]:
    yield [({"deduplicate": True}, "repeats were taking room")]
    yield [({"protect_prefix": True}, "variable content was pushing the stable prefix out")]
    requests = [request for request, _ in judge.requests]
    for lane in LANES:
        offered = [
            sum(c.token_count.tokens for c in each.candidates if c.lane == lane and not c.rejected)
            for each in requests
        ]
        losing = any(
            c.lane == lane and reason and reason not in SCREENED
            for each in requests[::3]
            for c, reason in zip(each.candidates, Rerun(policy)(each).reasons, strict=False)
        ) if any(offered) else False  # fmt: skip
        if (not losing and not any(each.facts["error"] for each in requests)) or not any(offered):
            continue
        key, current = f"lanes.{lane}", policy.lanes[lane].max_tokens
        sizes = {
            min(round_up(size), policy.context_window) for size in np.quantile(offered, [0.5, 0.75, 0.9, 1])
        }
        recent = policy.lanes[lane].order == "recent" or (
            lane == "conversation" and requests[-1].facts["adapter_release"]
        )
        moves: list[Move] = []
        for size in [current, *sorted(size for size in sizes if size > current)]:
            covered = np.mean(np.array(offered) <= size)
            moves.append(({f"{key}.max_tokens": size}, f"holds all that {covered:.0%} of requests offer"))
            for part in (4, 2) if recent and covered < 1 else ():
                stepped = {
                    f"{key}.max_tokens": size,
                    f"{key}.order": "recent",
                    f"{key}.eviction_step": round_up(size / part),
                }
                moves.append(
                    (stepped, "the history is cut in steps, so that the cache keeps it between cuts")
                )
        yield moves
        yield [
            (
                {f"{key}.min_tokens": round_up(0.6 * float(np.median(offered)))},
                "other lanes were filling the window first",
            )
        ]


def _reserve_moves(traffic: Traffic, policy: Policy, risk: float) -> tuple[list[Move], list[Move]]:
    """Reserves that must grow to meet `risk`, and those that may shrink if the room is of use."""
    needed, optional = [], []
    calls = traffic.sample[traffic.sample["allocation_id"].notna()]
    for advice in (output_advice(calls, risk), *input_advice(since_last_change(calls), risk)):
        if advice.advised is None:
            continue
        key, current = f"reserves.{advice.reserve}", getattr(policy.reserves, advice.reserve)
        need = advice.advised * (2 if advice.lower_bound else 1) - (
            policy.reserves.reasoning if advice.reserve == "output" else 0
        )
        if advice.lower_bound and 4 * need > policy.context_window:
            continue  # Doubling is a guess, and not one to stake over a quarter of the window on.
        if need > current:
            size = need if advice.reserve == "protocol" else round_up(need)
            needed.append(
                (
                    {key: size},
                    f"{advice.calls:,} calls show a need for {'over ' * advice.lower_bound}{advice.advised:,}",
                )
            )
        elif (size := round_up(1.25 * need + 16)) < current:
            optional.append(({key: size}, f"{advice.calls:,} calls show a need for only {advice.advised:,}"))
    return needed, optional


def _with(policy: Policy, changes: dict[str, Any]) -> Policy:
    nested: dict[str, Any] = {}
    for key, value in changes.items():
        *path, last = key.split(".")
        table = nested
        for name in path:
            table = table.setdefault(name, {})
        table[last] = value
    return policy.override(nested)
