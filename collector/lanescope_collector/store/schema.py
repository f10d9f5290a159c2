"""The columns on disk. Changing them needs a new FORMAT and a migration; the views are the public interface."""

import pyarrow as pa

from lanescope.vocabulary import LANES

FORMAT = 1
LANE_FIGURES = (
    "max_tokens", "candidates", "offered_tokens", "selected_tokens",
    "stranded_tokens", "oversized_tokens", "repeated_tokens",
)  # fmt: skip
PRICES = ("price_input", "price_output", "price_cache_read", "price_cache_write")  # Dollars a million tokens.


def _fields(kind: pa.DataType, names: str) -> list[pa.Field]:
    return [pa.field(name, kind) for name in names.split()]


def _lists(kind: pa.DataType, names: str) -> list[pa.Field]:
    return _fields(pa.list_(pa.field("element", kind)), names)


_TEXT, _NUMBER, _REAL, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
# Whole milliseconds, as in Delta's statistics and in Trino. start_ns has the full precision.
_TIME = pa.field("time", pa.timestamp("us", "UTC"))

SPANS = pa.schema(
    [
        _TIME,
        *_fields(_TEXT, "kind trace_id span_id parent_span_id service name attributes"),
        *_fields(_NUMBER, "start_ns duration_ns"),
        *_fields(_FLAG, "simulated"),
        *_fields(_REAL, "weight"),
        # Allocations and calls
        *_fields(
            _TEXT,
            "policy_release manifest_sha256 stable_prefix_sha256 adapter_release conversation tenant error",
        ),
        *_fields(_NUMBER, "selected_tokens stable_prefix_tokens"),
        # Allocations. Lane totals are flat columns, which scan several times faster than a list.
        *_fields(_TEXT, "policy_sha256 allocator_release task error_candidate supersedes policy extras"),
        *_fields(
            _NUMBER,
            "shortfall context_window input_capacity selected_utility dropped_candidates dropped_tokens",
        ),
        *_fields(_NUMBER, " ".join(f"{lane}_{figure}" for lane in LANES for figure in LANE_FIGURES)),
        *_fields(_FLAG, " ".join(f"{lane}_starved" for lane in LANES)),
        *_lists(_TEXT, "drop_lane drop_reason candidate_id"),
        *_lists(_NUMBER, "drop_candidates drop_tokens candidate_utility candidate_shortfall"),
        *_lists(pa.binary(), "candidate_content candidate_provenance"),
        *_lists(
            pa.int32(),
            "candidate_lane candidate_trust candidate_stable candidate_required candidate_priority",
        ),
        *_lists(pa.int32(), "candidate_position candidate_counter candidate_tokens candidate_reason"),
        *_lists(pa.int32(), "candidate_form candidate_turn"),
        # Calls
        *_fields(_TEXT, "allocation_id provider model counter_release settings_sha256 provider_miss_reason"),
        *_fields(_TEXT, "dialect response_id"),
        *_fields(_NUMBER, "preflight_tokens output_cap protocol_reserve safety_reserve"),
        *_fields(_NUMBER, "input_tokens output_tokens cache_read_tokens cache_write_tokens reasoning_tokens"),
        *_fields(_FLAG, "estimated output_truncated accumulated"),
        *_fields(_REAL, " ".join(PRICES)),
        # Spend and scores
        *_fields(_TEXT, "scope account outcome unit call_id score_name"),
        *_fields(_NUMBER, "budget available held held_output used"),
        *_fields(_REAL, "score"),
    ]
)

# Derived from the spans: one row for each call whose candidates are known.
CACHE_CALLS = pa.schema(
    [
        _TIME,
        *_fields(_TEXT, "trace_id call_id allocation_id service policy_release provider model"),
        *_fields(_NUMBER, "start_ns input_tokens cache_read_tokens reusable_tokens lost_tokens shortfall"),
        *_fields(_TEXT, "cause candidate_id candidate_role provider_reason"),
        *_fields(_REAL, "gap_seconds saving_per_million"),
        *_fields(_FLAG, "simulated"),
    ]
)
