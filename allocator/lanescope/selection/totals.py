"""Each lane's totals for one selection. Starvation and stranding are defined here, and nowhere else."""

from collections.abc import Sequence

from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Decision, LaneUsage
from lanescope.selection.policy import LanePolicy, Policy
from lanescope.vocabulary import LANES, SCREENED, Lane


def lane_totals(
    policy: Policy, candidates: Sequence[Candidate], decisions: Sequence[Decision], remaining: int
) -> dict[Lane, LaneUsage]:
    by_lane: dict[Lane, list[tuple[Candidate, Decision]]] = {lane: [] for lane in LANES}
    for pair in zip(candidates, decisions, strict=True):
        by_lane[pair[1].lane].append(pair)
    capacity = policy.input_capacity
    return {lane: _usage(policy.lanes[lane], pairs, capacity, remaining) for lane, pairs in by_lane.items()}


def _usage(
    limits: LanePolicy, pairs: list[tuple[Candidate, Decision]], capacity: int, remaining: int
) -> LaneUsage:
    offered = selected = oversized = repeated = over_lane = behind_gap = 0
    lost = False
    recent = limits.order == "recent"
    largest = min(limits.max_tokens, limits.max_item_tokens or capacity, capacity)
    sent = set()
    for candidate, decision in pairs:
        tokens = decision.tokens
        reason = decision.reason
        if reason is None:
            offered += candidate.token_count.tokens
            selected += tokens
            if candidate.content_sha256 in sent and not recent:
                repeated += tokens
            sent.add(candidate.content_sha256)
        elif reason not in SCREENED:
            offered += tokens
            lost = True
            if reason == "history_gap":
                behind_gap += tokens
                continue
            if reason == "lane_budget":
                over_lane += tokens
            if tokens > largest and all(form.token_count.tokens > largest for form in candidate.fallbacks):
                oversized += tokens
    due = min(offered, limits.max_tokens if recent or limits.overflow_expected else capacity)
    stranded = min(over_lane + behind_gap, remaining) if over_lane else 0
    starved = lost and 2 * selected < due
    return LaneUsage(limits.max_tokens, len(pairs), offered, selected, stranded, oversized, repeated, starved)
