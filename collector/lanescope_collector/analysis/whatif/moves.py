"""The changes to a policy that `tune` tries."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from lanescope.selection.policy import Policy
from lanescope.vocabulary import LANES, SCREENED
from lanescope_collector.analysis.findings.finding import round_up
from lanescope_collector.analysis.recorded import RecordedAllocation
from lanescope_collector.analysis.tokens.advice import input_advice, output_advice
from lanescope_collector.analysis.tokens.report import since_last_change
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.rerun import Rerun

# The output limit of a model for which none is known.
NO_OUTPUT_LIMIT = 2**31
# A reserve that shrinks keeps this multiple of the need, and a few tokens more.
SHRINK_HEADROOM = 1.25
SHRINK_SPARE_TOKENS = 16
# The minimum that is tried for a lane, as a share of what it is offered in the median request.
LANE_FLOOR_SHARE = 0.6


class Move(Struct, frozen=True):
    """A change to a policy, with the reason that the user is given for it."""

    changes: dict[str, Any]  # By dotted key.
    why: str


# The moves that are tried for one setting, with the most modest first.
Alternatives = list[Move]


def reserve_moves(traffic: Traffic, policy: Policy, risk: float) -> tuple[list[Move], list[Move]]:
    """Return moves for the reserves that must grow to meet `risk`, and for those that may shrink."""
    needed = []
    optional = []
    calls = traffic.sample[traffic.sample["allocation_id"].notna()]
    for advice in (output_advice(calls, risk), *input_advice(since_last_change(calls), risk)):
        if advice.advised is None:
            continue
        key = f"reserves.{advice.reserve}"
        current = getattr(policy.reserves, advice.reserve)
        is_output = advice.reserve == "output"
        # Where the calls show only a lower bound, the need is guessed to be twice that.
        need = 2 * advice.advised if advice.lower_bound else advice.advised
        if is_output:
            need -= policy.reserves.reasoning
        if advice.lower_bound and 4 * need > policy.context_window:
            # A guess is not worth more than a quarter of the window.
            continue
        size = need if advice.reserve == "protocol" else round_up(need)
        if is_output:
            limit = _output_limit(traffic, calls) - policy.reserves.reasoning
            if need > limit:
                if limit > current:
                    needed.append(
                        Move({key: limit}, "answers are cut, and this is the most that the model gives")
                    )
                continue
            size = min(size, limit)
        evidence = f"{advice.calls:,} calls show a need for"
        if need > current:
            amount = f"over {advice.advised:,}" if advice.lower_bound else f"{advice.advised:,}"
            needed.append(Move({key: size}, f"{evidence} {amount}"))
        elif not advice.lower_bound:
            smaller = round_up(SHRINK_HEADROOM * need + SHRINK_SPARE_TOKENS)
            if smaller < current:
                optional.append(Move({key: smaller}, f"{evidence} only {advice.advised:,}"))
    return needed, optional


def _output_limit(traffic: Traffic, calls: pd.DataFrame) -> int:
    """Return the lowest output limit among the models of `calls`."""
    models = traffic.reader.store.models()
    routes = calls[["provider", "model"]].dropna().drop_duplicates()
    limits = [
        models.limits_of(provider, model).max_output_tokens or NO_OUTPUT_LIMIT
        for provider, model in routes.to_numpy()
    ]
    return min(limits, default=NO_OUTPUT_LIMIT)


def selection_moves(requests: list[RecordedAllocation], policy: Policy) -> Iterator[Alternatives]:
    """Yield the alternatives for each setting that decides which candidates are selected."""
    yield [Move({"deduplicate": True}, "repeats were taking room")]
    yield [Move({"protect_prefix": True}, "variable content was pushing the stable prefix out")]
    short_lanes = _lanes_short_of_room(requests, policy)
    fitted = requests[-1].facts["adapter_release"] is not None
    for lane in LANES:
        offered = [_offered_tokens(request, lane) for request in requests]
        if lane not in short_lanes or not any(offered):
            continue
        keeps_newest = policy.lanes[lane].order == "recent" or (lane == "conversation" and fitted)
        yield list(_lane_size_moves(policy, lane, offered, keeps_newest=keeps_newest))
        floor = round_up(LANE_FLOOR_SHARE * float(np.median(offered)))
        yield [Move({f"lanes.{lane}.min_tokens": floor}, "other lanes were filling the window first")]


def _lanes_short_of_room(requests: list[RecordedAllocation], policy: Policy) -> set[str]:
    """Return the lanes that drop a candidate for lack of room. If any request fails, return them all."""
    rerun = Rerun(policy)
    lanes = set[str]()
    for request in requests:
        decisions = rerun(request)
        if decisions.error:
            return set(LANES)
        for candidate, reason in zip(request.candidates, decisions.reasons, strict=True):
            if reason and reason not in SCREENED:
                lanes.add(candidate.lane)
    return lanes


def _offered_tokens(request: RecordedAllocation, lane: str) -> int:
    in_lane = [
        candidate for candidate in request.candidates if candidate.lane == lane and not candidate.rejected
    ]
    return sum(candidate.token_count.tokens for candidate in in_lane)


def _lane_size_moves(policy: Policy, lane: str, offered: list[int], *, keeps_newest: bool) -> Iterator[Move]:
    """Yield ever larger sizes for a lane. A lane that keeps the newest is also tried with cuts in steps."""
    key = f"lanes.{lane}"
    current = policy.lanes[lane].max_tokens
    quantiles = np.quantile(offered, [0.5, 0.75, 0.9, 1])
    sizes = {min(round_up(size), policy.context_window) for size in quantiles}
    larger_sizes = sorted(size for size in sizes if size > current)
    for size in [current, *larger_sizes]:
        covered = np.mean(np.array(offered) <= size)
        resized = {f"{key}.max_tokens": size}
        yield Move(resized, f"holds all that {covered:.0%} of requests offer")
        if not keeps_newest or covered == 1:
            continue
        for step in (size / 4, size / 2):
            stepped = {**resized, f"{key}.order": "recent", f"{key}.eviction_step": round_up(step)}
            yield Move(stepped, "the history is cut in steps, so that the cache keeps it between cuts")
