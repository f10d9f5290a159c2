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


class Move(Struct, frozen=True):
    changes: dict[str, Any]  # By dotted key.
    why: str


Alternatives = list[Move]  # For one setting, the most modest first.


def reserve_moves(traffic: Traffic, policy: Policy, risk: float) -> tuple[list[Move], list[Move]]:
    """Reserves that must grow to meet `risk`, and those that may shrink if the room is of use."""
    needed = []
    optional = []
    calls = traffic.sample[traffic.sample["allocation_id"].notna()]
    for advice in (output_advice(calls, risk), *input_advice(since_last_change(calls), risk)):
        if advice.advised is None:
            continue
        key = f"reserves.{advice.reserve}"
        current = getattr(policy.reserves, advice.reserve)
        need = 2 * advice.advised if advice.lower_bound else advice.advised
        if advice.reserve == "output":
            need -= policy.reserves.reasoning
        if advice.lower_bound and 4 * need > policy.context_window:
            continue  # Doubling is a guess, and not one to stake over a quarter of the window on.
        if advice.reserve == "output" and need > (
            most := _most_output(traffic, calls) - policy.reserves.reasoning
        ):
            if most > current:
                needed.append(Move({key: most}, "answers are cut, and this is the most that the model gives"))
            continue
        shown = f"{advice.calls:,} calls show a need for"
        if need > current:
            size = need if advice.reserve == "protocol" else round_up(need)
            size = min(size, most) if advice.reserve == "output" else size
            amount = f"over {advice.advised:,}" if advice.lower_bound else f"{advice.advised:,}"
            needed.append(Move({key: size}, f"{shown} {amount}"))
        elif not advice.lower_bound and (size := round_up(1.25 * need + 16)) < current:
            optional.append(Move({key: size}, f"{shown} only {advice.advised:,}"))
    return needed, optional


def _most_output(traffic: Traffic, calls: pd.DataFrame) -> int:
    models = traffic.reader.store.models()
    routes = calls[["provider", "model"]].dropna().drop_duplicates()
    return min(
        (models.limits_of(*route).max_output_tokens or 2**31 for route in routes.to_numpy()), default=2**31
    )


def selection_choices(requests: list[RecordedAllocation], policy: Policy) -> Iterator[Alternatives]:
    yield [Move({"deduplicate": True}, "repeats were taking room")]
    yield [Move({"protect_prefix": True}, "variable content was pushing the stable prefix out")]
    short = _lanes_short_of_room(requests, policy)
    fitted = requests[-1].facts["adapter_release"] is not None
    for lane in LANES:
        offered = [_offered_tokens(request, lane) for request in requests]
        if lane not in short or not any(offered):
            continue
        recent = policy.lanes[lane].order == "recent" or (lane == "conversation" and fitted)
        yield list(_lane_sizes(policy, lane, offered, recent=recent))
        floor = round_up(0.6 * float(np.median(offered)))
        yield [Move({f"lanes.{lane}.min_tokens": floor}, "other lanes were filling the window first")]


def _lanes_short_of_room(requests: list[RecordedAllocation], policy: Policy) -> set[str]:
    rerun = Rerun(policy)
    lanes = set[str]()
    for request in requests:
        outcome = rerun(request)
        if outcome.error:
            return set(LANES)
        for candidate, reason in zip(request.candidates, outcome.reasons, strict=True):
            if reason and reason not in SCREENED:
                lanes.add(candidate.lane)
    return lanes


def _offered_tokens(request: RecordedAllocation, lane: str) -> int:
    in_lane = (each for each in request.candidates if each.lane == lane and not each.rejected)
    return sum(each.token_count.tokens for each in in_lane)


def _lane_sizes(policy: Policy, lane: str, offered: list[int], *, recent: bool) -> Iterator[Move]:
    key = f"lanes.{lane}"
    current = policy.lanes[lane].max_tokens
    quantiles = np.quantile(offered, [0.5, 0.75, 0.9, 1])
    sizes = {min(round_up(size), policy.context_window) for size in quantiles}
    for size in [current, *sorted(size for size in sizes if size > current)]:
        covered = np.mean(np.array(offered) <= size)
        resized = {f"{key}.max_tokens": size}
        yield Move(resized, f"holds all that {covered:.0%} of requests offer")
        if not recent or covered == 1:
            continue
        for step in (size / 4, size / 2):
            stepped = {**resized, f"{key}.order": "recent", f"{key}.eviction_step": round_up(step)}
            yield Move(stepped, "the history is cut in steps, so that the cache keeps it between cuts")
