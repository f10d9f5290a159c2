"""Each lane's totals for one selection. Starvation and stranding are defined here, and nowhere else."""

from collections.abc import Sequence

from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Decision, LaneUsage
from lanescope.selection.policy import LanePolicy, Policy
from lanescope.vocabulary import LANES, SCREENED, Lane


def lane_totals(
    policy: Policy, candidates: Sequence[Candidate], decisions: Sequence[Decision], remaining: int
) -> dict[Lane, LaneUsage]:
    """Return each lane's totals. `remaining` is the input capacity that the selection left unused."""
    by_lane: dict[Lane, list[tuple[Candidate, Decision]]] = {lane: [] for lane in LANES}
    for candidate, decision in zip(candidates, decisions, strict=True):
        by_lane[decision.lane].append((candidate, decision))
    capacity = policy.input_capacity
    return {lane: _usage(policy.lanes[lane], pairs, capacity, remaining) for lane, pairs in by_lane.items()}


def _usage(
    limits: LanePolicy, pairs: list[tuple[Candidate, Decision]], capacity: int, remaining: int
) -> LaneUsage:
    offered = 0
    selected = 0
    oversized = 0
    repeated = 0
    dropped_by_lane_limit = 0
    dropped_behind_gap = 0
    has_drops = False
    is_recent = limits.order == "recent"
    size_limit = min(limits.max_tokens, limits.max_item_tokens or capacity, capacity)
    sent_digests = set()
    for candidate, decision in pairs:
        tokens = decision.tokens
        reason = decision.reason
        if reason is None:
            offered += candidate.token_count.tokens
            selected += tokens
            if candidate.content_sha256 in sent_digests and not is_recent:
                repeated += tokens
            sent_digests.add(candidate.content_sha256)
        elif reason not in SCREENED:
            offered += tokens
            has_drops = True
            if reason == "history_gap":
                dropped_behind_gap += tokens
                continue
            if reason == "lane_budget":
                dropped_by_lane_limit += tokens
            if tokens > size_limit and all(
                form.token_count.tokens > size_limit for form in candidate.fallbacks
            ):
                oversized += tokens

    # Tokens are stranded when the lane's own limit dropped them, although the window had room.
    stranded = 0
    if dropped_by_lane_limit:
        stranded = min(dropped_by_lane_limit + dropped_behind_gap, remaining)
    # A lane starves when it gets under half of what it could expect.
    ceiling = limits.max_tokens if is_recent or limits.overflow_expected else capacity
    expected = min(offered, ceiling)
    return LaneUsage(
        max_tokens=limits.max_tokens,
        candidates=len(pairs),
        offered_tokens=offered,
        selected_tokens=selected,
        stranded_tokens=stranded,
        oversized_tokens=oversized,
        repeated_tokens=repeated,
        starved=has_drops and 2 * selected < expected,
    )
