"""The closed sets that policies, manifests, spans, metrics and views share.

Spans and stores hold a member's index, so each set may only grow at its end.
"""

from typing import Literal, get_args

Lane = Literal["instructions", "demonstrations", "conversation", "evidence", "memory", "tools"]
Trust = Literal["instruction", "user", "untrusted"]
Placement = Literal["stable_prefix", "variable_body"]
Method = Literal["provider_count", "local_tokenizer", "conservative_estimate"]
Modality = Literal["text", "image", "audio", "video", "file"]
Reason = Literal[
    "total_budget",
    "lane_budget",
    "optional_item_limit",
    "item_too_large",
    "history_gap",
    "below_min_utility",
    "duplicate",
    "overlap",
    "rejected",
    "preflight_repair",
]

LANES: tuple[Lane, ...] = get_args(Lane)
TRUSTS: tuple[Trust, ...] = get_args(Trust)
METHODS: tuple[Method, ...] = get_args(Method)
MODALITIES: tuple[Modality, ...] = get_args(Modality)
REASONS: tuple[Reason, ...] = get_args(Reason)

# More room would not have prevented a drop for these reasons, so such candidates do not count as offered.
SCREENED: frozenset[Reason] = frozenset({"below_min_utility", "duplicate", "overlap", "rejected"})

ALLOCATION_ERRORS = (
    "required_total_budget_exceeded",
    "required_lane_budget_exceeded",
    "weak_required_count",
    "count_content_mismatch",
    "duplicate_candidate_id",
    "duplicate_position",
    "placement_order",
    "invalid_candidate",
    "preflight_failed",
    "invalid_message",
    "unpaired_tool_call",
    "unpaired_tool_result",
    "uncounted_media",
    "counter_unavailable",
    "not_portable",
    "layout_failed",
)
