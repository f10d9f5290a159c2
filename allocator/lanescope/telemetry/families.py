"""Defines each Prometheus metric that records feed: its name, help text, labels and buckets."""

from typing import NamedTuple

TOKEN_BUCKETS = (0, 16, 64, 256, 1024, 4096, 16384, 65536, 262144, 1048576)
RATIO_BUCKETS = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 1.5, 2.0)
SECOND_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0)
BY_RELEASE = ("policy_release",)
BY_LANE = (*BY_RELEASE, "lane")
BY_ROUTE = (*BY_RELEASE, "provider", "model")
BY_ARM = ("candidate_release", "arm")
SHADOW_PREFIX = "shadow_"


class Family(NamedTuple):
    """The definition of one metric. It is a histogram if it has buckets, and otherwise a counter."""

    help: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] | None = None


ALLOCATION_FAMILIES: dict[str, Family] = {
    "allocations_total": Family(
        "Allocations, failed ones included. A repair is not counted again.", BY_RELEASE
    ),
    "allocation_errors_total": Family(
        "Failed allocations, such as required overflow.", (*BY_RELEASE, "code")
    ),
    "repairs_total": Family("Preflight repairs.", BY_RELEASE),
    "candidates_total": Family("Candidates offered.", BY_LANE),
    "selections_total": Family("Candidates selected, before any repair.", BY_LANE),
    "drops_total": Family("Candidates dropped.", (*BY_LANE, "reason")),
    "dropped_tokens_total": Family("Tokens of dropped candidates.", (*BY_LANE, "reason")),
    "cleared_total": Family("Messages that were sent with a note in place of their results.", BY_RELEASE),
    "cleared_tokens_total": Family("Tokens saved by clearing, counted again on every call.", BY_RELEASE),
    "selected_tokens_total": Family("Tokens selected, before any repair.", BY_LANE),
    "lane_starved_total": Family("Allocations in which the lane starved.", BY_LANE),
    "allocation_duration_seconds": Family("Time to allocate.", BY_RELEASE, SECOND_BUCKETS),
    "remaining_tokens": Family("Input capacity left unused.", BY_RELEASE, TOKEN_BUCKETS),
    "stable_prefix_tokens": Family("Length of the stable prefix.", BY_RELEASE, TOKEN_BUCKETS),
}
_SHADOW_FAMILIES = {
    SHADOW_PREFIX + name: family._replace(help=f"`lanescope_{name}`, for policies in shadow.")
    for name, family in ALLOCATION_FAMILIES.items()
}
FAMILIES: dict[str, Family] = {
    **ALLOCATION_FAMILIES,
    **_SHADOW_FAMILIES,
    "calls_total": Family("Model calls, by outcome: ok, context_overflow or error.", (*BY_ROUTE, "outcome")),
    "input_tokens_total": Family("Input that the provider counted.", BY_ROUTE),
    "output_tokens_total": Family("Output that the provider counted.", BY_ROUTE),
    "cacheable_input_tokens_total": Family("Input of calls that report cache reads.", BY_ROUTE),
    "cache_read_tokens_total": Family("Input read from the cache.", BY_ROUTE),
    "cache_write_tokens_total": Family("Input written to the cache.", BY_ROUTE),
    "prefix_sent_tokens_total": Family("Stable prefix of calls that report cache reads.", BY_ROUTE),
    "prefix_hit_tokens_total": Family("Stable prefix covered by cache reads.", BY_ROUTE),
    "token_error_tokens": Family(
        "Difference between predicted and provider input counts. Direction `under` uses up the safety reserve.",
        (*BY_ROUTE, "counting", "direction"),
        TOKEN_BUCKETS,
    ),
    "reserve_use_ratio": Family(
        "Share of a reserve that a call used.", (*BY_RELEASE, "reserve"), RATIO_BUCKETS
    ),
    "reserve_exhausted_total": Family("Calls in which a reserve ran out.", (*BY_RELEASE, "reserve")),
    "rollout_requests_total": Family("Requests in each arm of a rollout.", BY_ARM),
    "rollout_failures_total": Family("Those that could not be fitted, or whose call failed.", BY_ARM),
    "budget_holds_total": Family("Holds on a budget: settled, refused or unmetered.", ("scope", "outcome")),
    "budget_overshoots_total": Family("Holds that were charged more than they held.", ("scope",)),
}
