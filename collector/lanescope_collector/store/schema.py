"""The tables and their columns. Changing them needs a new format and a migration; the views are the public interface."""

import pyarrow as pa
from msgspec import Struct

from lanescope.models.cost import Rates
from lanescope.models.surcharges import SURCHARGED_COUNTS
from lanescope.vocabulary import LANES

FORMAT = 3
LANE_FIGURES = (
    "max_tokens", "candidates", "offered_tokens", "selected_tokens",
    "stranded_tokens", "oversized_tokens", "repeated_tokens",
)  # fmt: skip
PRICES = tuple(f"price_{name}" for name in Rates._fields)  # List prices, as they were at the call's time.


def _fields(kind: pa.DataType, names: str) -> list[pa.Field]:
    return [pa.field(name, kind) for name in names.split()]


def _lists(kind: pa.DataType, names: str) -> list[pa.Field]:
    return _fields(pa.list_(pa.field("element", kind)), names)


_TEXT = pa.string()
_NUMBER = pa.int64()
_REAL = pa.float64()
_FLAG = pa.bool_()
# Whole milliseconds, as in Delta's statistics and in Trino. start_ns has the full precision.
_TIME = pa.field("time", pa.timestamp("us", "UTC"))
# A request's policy and arm, and a call's prompts that were not sent. Each is a node with its settings, as the sent one is.
_ROLLOUT_FIELDS = [
    *_fields(_TEXT, "source_sha256 arm arm_unit rollout_id candidate_release"),
    *_fields(_REAL, "arm_share"),
    *_fields(_TEXT, "given_caching shadow_caching shadow_release shadow_sha256"),
    *_fields(_NUMBER, "given_node shadow_node"),
]
PROMPT_NODES = ("prompt_node", "given_node", "shadow_node")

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
        *_fields(_REAL, " ".join(PRICES[:4])),
        # Spend and scores. On another instrumentation's call, `call_id` is a gateway's id for it.
        *_fields(_TEXT, "scope account outcome unit call_id score_name"),
        *_fields(_NUMBER, "budget available held held_output used"),
        *_fields(_REAL, "score"),
        # Calls, from format 2. `prompt_node` is the prompt's last node, and `caching` its settings as JSON.
        *_fields(_TEXT, "response_model agent parent_conversation service_version service_tier server_pass"),
        *_fields(_TEXT, "price_model caching gap"),
        *_fields(_NUMBER, "prompt_node cache_write_1h_tokens web_searches revision"),
        *_fields(_FLAG, "output_estimated price_guessed"),
        *_fields(_REAL, " ".join([*PRICES[4:], "price_factor"])),
        # Allocations and their calls, from format 2
        *_fields(_NUMBER, "cleared_candidates cleared_tokens correction dropped_thinking_blocks"),
        *_fields(_FLAG, "shadow"),
        *_lists(pa.int32(), "candidate_cleared"),
        # Spend, from format 2
        *_fields(_NUMBER, "spent"),
        # Calls and spend, from format 3
        *_fields(_NUMBER, "estimated_input_tokens estimated_output_tokens run_started_ns"),
        *_fields(_NUMBER, " ".join(SURCHARGED_COUNTS)),
        *_fields(_REAL, "input_surcharge_usd output_surcharge_usd"),
        *_fields(_TEXT, "period"),
        *_fields(_FLAG, "limit_is_default"),
        # Allocations and calls, from format 3
        *_ROLLOUT_FIELDS,
        *_fields(_FLAG, "beside_live"),
    ]
)

# Each prefix of a prompt, once. `time` is that of the call that brought it.
NODES = pa.schema(
    [_TIME, *_fields(_NUMBER, "node parent digest tokens target"), *_fields(_TEXT, "kind tool tool_call_id")]
)

# What views/_resolved_calls.sql gives.
RESOLVED = pa.schema(
    [
        _TIME,
        *_fields(
            _TEXT, "call_id allocation_id trace_id service service_version policy_release provider model"
        ),
        *_fields(_TEXT, "conversation parent_conversation tenant agent task dialect error gap"),
        *_fields(_TEXT, "response_id response_model service_tier server_pass provider_miss_reason"),
        *_fields(
            _TEXT, "manifest_sha256 stable_prefix_sha256 settings_sha256 counter_release adapter_release"
        ),
        *_fields(_TEXT, "caching price_model"),
        *_fields(
            _NUMBER, "start_ns duration_ns prompt_node selected_tokens stable_prefix_tokens preflight_tokens"
        ),
        *_fields(
            _NUMBER, "output_cap protocol_reserve safety_reserve input_tokens output_tokens reasoning_tokens"
        ),
        *_fields(_NUMBER, "cache_read_tokens cache_write_tokens cache_write_1h_tokens web_searches"),
        *_fields(_NUMBER, "correction dropped_thinking_blocks"),
        *_fields(
            _FLAG, "estimated accumulated output_truncated output_estimated price_guessed simulated shadow"
        ),
        *_fields(_REAL, " ".join([*PRICES, "price_factor", "weight"])),
        # From format 3
        *_fields(_NUMBER, "estimated_input_tokens estimated_output_tokens"),
        *_fields(_REAL, "input_surcharge_usd output_surcharge_usd"),
        *_ROLLOUT_FIELDS,
    ]
)
# What a call's items add to that. A `thread` is a conversation, named by the sender or not.
ITEMISED = pa.schema(
    [
        *_fields(_NUMBER, "thread item_count unseen_tokens"),
        *_fields(_TEXT, "inferred_conversation"),
        *_fields(_FLAG, "compacted"),
        *_fields(_REAL, "items_cost_usd"),
        *_lists(_TEXT, "part_kind part_tool"),
        *_lists(_NUMBER, "part_tokens"),
        *_lists(_REAL, "part_cost_usd"),
        # From format 3: how much more than the sent prompt each unsent one would have taken and cost.
        *_fields(_NUMBER, "given_extra_tokens shadow_extra_tokens"),
        *_fields(_REAL, "given_extra_usd shadow_extra_usd"),
    ]
)
CALLS = pa.schema([*RESOLVED, *ITEMISED])

# An item in a thread. `time` is that of the thread's last call, and `began_ns` of its first.
ITEMS = pa.schema(
    [
        _TIME,
        *_fields(_TEXT, "service conversation kind tool tool_call_id"),
        *(pa.field(name, _TIME.type) for name in ("first_time", "last_time")),
        *_fields(_NUMBER, "thread began_ns digest target tokens calls sent_tokens"),
        *_fields(_REAL, "cost_usd"),
        *_fields(_FLAG, "simulated"),
    ]
)

# A call whose items are known, beside its baseline.
CACHE_CALLS = pa.schema(
    [
        _TIME,
        *_fields(_TEXT, "trace_id call_id allocation_id service policy_release provider model"),
        *_fields(_NUMBER, "start_ns input_tokens cache_read_tokens reusable_tokens lost_tokens shortfall"),
        *_fields(_TEXT, "cause candidate_id candidate_role provider_reason"),
        *_fields(_REAL, "gap_seconds saving_per_million"),
        *_fields(_FLAG, "simulated"),
        # From format 2
        *_fields(_TEXT, "conversation baseline_id item_kind tool tool_call_id price_model"),
        *_fields(_NUMBER, "expected_read_tokens lost_written_tokens lost_written_1h_tokens lifetime_seconds"),
        *_fields(_REAL, "price_factor other_lifetime_saving_usd"),
        *_fields(_FLAG, "user_spoke"),
        # From format 3
        *_fields(_TEXT, "tenant task"),
    ]
)


class Layout(Struct, frozen=True, eq=False):
    """The definition of one table."""

    name: str  # Its folder in a store. Queries read it as _NAME.
    schema: pa.Schema
    since_format: int
    derived: bool = False  # Worked out from the others, so it can be made again.
    by_time: bool = True  # A query for a range of time needs only the files near it.


TABLES = (
    Layout("spans", SPANS, since_format=1),
    Layout("nodes", NODES, since_format=2, by_time=False),
    Layout("items", ITEMS, since_format=2, derived=True, by_time=False),
    Layout("cache_calls", CACHE_CALLS, since_format=1, derived=True),
    Layout("calls", CALLS, since_format=2, derived=True),
)
