"""The attributes of each kind of span. A field `x` is sent as `lanescope.x`, and the collector reads the same types."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

SCHEMA_VERSION = 1
PREFIX = "lanescope."
# This resource attribute marks simulated traffic.
SIMULATED = "lanescope.simulated"
# This stands in for a packed prompt that equals the one that was sent.
SAME_ITEMS = "same"
# Figures by release use this name for requests that a rollout sent as they were given.
UNCHANGED = "unchanged"
# An `arm_unit` begins with this if its conversation has no name, and already had answers when it was first seen.
JOINED_MIDWAY = "unnamed-midway-"

Tokens = Annotated[int, Meta(ge=0, lt=2**48)]
Signed = Annotated[int, Meta(gt=-(2**62), lt=2**62)]
ByLane = Annotated[list[Tokens], Meta(min_length=6, max_length=6)]
Name = Annotated[str, Meta(max_length=512)]
Share = Annotated[float, Meta(ge=0, le=1)]


def printable(text: str) -> str:
    """Return the text with any lone surrogate replaced, since one would make an exporter or a scrape raise."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class Record(Struct, omit_defaults=True, rename=lambda name: PREFIX + name):
    """The attributes of one span. A field at its default is not sent."""

    span_name: ClassVar[str]


class AllocationRecord(Record):
    """One allocation. Lists by lane are in the order instructions, demonstrations, conversation,
    evidence, memory, tools.

    policy_release: The policy's `release`.
    policy_sha256: Digest of the policy in force.
    manifest_sha256: Digest of the manifest.
    stable_prefix_sha256: Digest of the stable prefix.
    allocator_release: The selection rules that were used.
    adapter_release: Set when the candidates came from `fit`.
    conversation: The application's conversation id.
    task: The task that chose the profile.
    tenant: The tenant that chose the profile.
    error: The error code, if it failed.
    error_candidate: The required candidate that did not fit.
    shortfall: The tokens by which that candidate exceeded the limit.
    supersedes: The allocation that this repair replaces.
    context_window: The window.
    input_capacity: Tokens that candidates may fill.
    selected_tokens: Tokens selected.
    selected_utility: Utility selected, in microunits.
    stable_prefix_tokens: Tokens in the stable prefix.
    lane_max_tokens: Each lane's maximum.
    lane_candidates: Candidates in each lane.
    lane_offered_tokens: Tokens offered to each lane.
    lane_selected_tokens: Tokens selected in each lane.
    lane_stranded_tokens: Tokens that each lane's limit dropped while the window had room.
    lane_oversized_tokens: Tokens of items too big for even the empty lane.
    lane_repeated_tokens: Selected tokens that repeat other content in the lane.
    starved: The lanes that starved.
    drops: `lane:reason:candidates:tokens` for each pair that occurred.
    detail: The policy and every candidate as JSON, deflated and in Base64 if large. Subject to a size cap and sampling.
    cleared_candidates: Messages whose results or arguments were replaced by a note.
    cleared_tokens: The tokens that this saved.
    shadow: The selection was only recorded, and the request went out as it was given.
    source_sha256: Digest of the policy as it was loaded, before any change for one request.
    arm: In a rollout, `live` or `candidate`.
    arm_unit: The conversation whose id chose the arm. For a subagent, it is the one that began the work.
    arm_share: The candidate's share at the time.
    rollout_id: Identifies the rollout's two policies by their content.
    candidate_release: The `release` of the rollout's candidate.
    beside_live: It was in shadow, and the request went out under the live policy's allocation.
    """

    span_name = "lanescope.allocate"

    policy_release: Name | None = None
    policy_sha256: Name | None = None
    manifest_sha256: Name | None = None
    stable_prefix_sha256: Name | None = None
    allocator_release: Name | None = None
    adapter_release: Name | None = None
    conversation: Name | None = None
    task: Name | None = None
    tenant: Name | None = None
    error: Name | None = None
    error_candidate: Name | None = None
    shortfall: Tokens | None = None
    supersedes: Name | None = None
    context_window: Tokens | None = None
    input_capacity: Tokens | None = None
    selected_tokens: Tokens | None = None
    selected_utility: Signed | None = None
    stable_prefix_tokens: Tokens | None = None
    lane_max_tokens: ByLane | None = None
    lane_candidates: ByLane | None = None
    lane_offered_tokens: ByLane | None = None
    lane_selected_tokens: ByLane | None = None
    lane_stranded_tokens: ByLane | None = None
    lane_oversized_tokens: ByLane | None = None
    lane_repeated_tokens: ByLane | None = None
    starved: list[str] = []
    drops: list[str] = []
    detail: str | None = None
    cleared_candidates: Tokens = 0
    cleared_tokens: Tokens = 0
    shadow: bool = False
    source_sha256: Name | None = None
    arm: Literal["live", "candidate"] | None = None
    arm_unit: Name | None = None
    arm_share: Share | None = None
    rollout_id: Name | None = None
    candidate_release: Name | None = None
    beside_live: bool = False


class CallRecord(Record):
    """One call to a provider. A count that is not known is left out.

    allocation_id: The span id of the allocation that was sent.
    policy_release: The policy's `release`.
    manifest_sha256: Digest of the manifest.
    stable_prefix_sha256: Digest of the stable prefix.
    conversation: The application's conversation id.
    tenant: The tenant that it was made for.
    provider: The provider's name.
    model: The model that was asked for.
    counter_release: The counter behind most of the selected tokens.
    adapter_release: The code that rendered the request.
    settings_sha256: Digest of the settings that invalidate a cache: tool choice, thinking, cache key.
    estimated: Whether the prediction rests on a conservative estimate.
    selected_tokens: Tokens selected.
    stable_prefix_tokens: Tokens in the stable prefix.
    preflight_tokens: The count of the whole compiled request.
    output_cap: The output and reasoning reserves together.
    protocol_reserve: The protocol reserve.
    safety_reserve: The safety reserve.
    input_tokens: The provider's input count, cache reads and writes included.
    output_tokens: The provider's output count, reasoning included.
    cache_read_tokens: Input read from the cache.
    cache_write_tokens: Input written to the cache.
    reasoning_tokens: Output spent on reasoning.
    output_truncated: Whether the answer stopped for length.
    accumulated: Whether the provider added input of its own, as in a server tool loop.
    provider_miss_reason: The provider's own reason for a cache miss.
    error: `context_overflow`, `cancelled`, `provider_error`, `incomplete_stream`, or the exception's class name.
    cache_write_1h_tokens: The part of the writes that is kept for an hour.
    web_searches: Searches that the provider ran and bills.
    response_id: The provider's id for the answer.
    response_model: The model that answered.
    service_tier: The tier, unless it is the usual one.
    server_pass: On a span of its own, work billed on top of a call, such as `compaction`, `advisor` or `declined`.
    task: The application's name for the task.
    agent: The agent that made the call.
    parent_conversation: For a subagent, the conversation that started it.
    output_estimated: Whether the output count is an estimate from the content.
    items: The kind, size, tool and digest of every block that was sent, packed. It holds no text.
    correction: What the prediction adds to the selected tokens and the protocol reserve.
    dropped_thinking_blocks: Thinking blocks that the provider left out, because an edit had invalidated them.
    shadow: The request went out as it was given, and `selected_tokens` is all of it.
    estimated_input_tokens: The input that the call is priced by, where the provider gave no count.
    estimated_output_tokens: The output that the call is priced by, where the provider gave no count.
    input_audio_tokens: The part of the input that is audio.
    input_image_tokens: The part of the input that is images.
    cache_audio_read_tokens: The part of the audio that was read from the cache.
    cache_image_read_tokens: The part of the images that was read from the cache.
    cache_write_12h_tokens: The part of the writes that is kept for twelve hours.
    output_audio_tokens: The part of the output that is audio.
    output_image_tokens: The part of the output that is images.
    source_sha256: Digest of the policy as it was loaded, before any change for one request.
    arm: In a rollout, `live` or `candidate`.
    arm_unit: The conversation whose id chose the arm. For a subagent, it is the one that began the work.
    arm_share: The candidate's share at the time.
    rollout_id: Identifies the rollout's two policies by their content.
    candidate_release: The `release` of the rollout's candidate.
    given_items: Under an enforced policy, the prompt as it was given, packed as `items` is, or `same`.
    shadow_items: The prompt as a policy in shadow would have fitted it, in the same form.
    shadow_release: That policy's `release`.
    shadow_sha256: Its digest as it was loaded.
    log_dialect: For a call that `watch --collector` read in an agent's log, the kind of log.
    log_revision: Of that call's spans, which share a trace, the one with the highest revision counts.
    """

    span_name = "lanescope.call"

    allocation_id: Name | None = None
    policy_release: Name | None = None
    manifest_sha256: Name | None = None
    stable_prefix_sha256: Name | None = None
    conversation: Name | None = None
    tenant: Name | None = None
    provider: Name | None = None
    model: Name | None = None
    counter_release: Name | None = None
    adapter_release: Name | None = None
    settings_sha256: Name | None = None
    estimated: bool = False
    selected_tokens: Tokens | None = None
    stable_prefix_tokens: Tokens | None = None
    preflight_tokens: Tokens | None = None
    output_cap: Tokens | None = None
    protocol_reserve: Tokens | None = None
    safety_reserve: Tokens | None = None
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    cache_read_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None
    reasoning_tokens: Tokens | None = None
    output_truncated: bool | None = None
    accumulated: bool = False
    provider_miss_reason: Name | None = None
    error: Name | None = None
    cache_write_1h_tokens: Tokens | None = None
    web_searches: Tokens | None = None
    response_id: Name | None = None
    response_model: Name | None = None
    service_tier: Name | None = None
    server_pass: Name | None = None
    task: Name | None = None
    agent: Name | None = None
    parent_conversation: Name | None = None
    output_estimated: bool = False
    items: str | None = None
    correction: Annotated[int, Meta(gt=-(2**48), lt=2**48)] | None = None
    dropped_thinking_blocks: Tokens | None = None
    shadow: bool = False
    estimated_input_tokens: Tokens | None = None
    estimated_output_tokens: Tokens | None = None
    input_audio_tokens: Tokens | None = None
    input_image_tokens: Tokens | None = None
    cache_audio_read_tokens: Tokens | None = None
    cache_image_read_tokens: Tokens | None = None
    cache_write_12h_tokens: Tokens | None = None
    output_audio_tokens: Tokens | None = None
    output_image_tokens: Tokens | None = None
    source_sha256: Name | None = None
    arm: Literal["live", "candidate"] | None = None
    arm_unit: Name | None = None
    arm_share: Share | None = None
    rollout_id: Name | None = None
    candidate_release: Name | None = None
    given_items: str | None = None
    shadow_items: str | None = None
    shadow_release: Name | None = None
    shadow_sha256: Name | None = None
    log_dialect: Name | None = None
    log_revision: Signed | None = None


class SpendRecord(Record):
    """One hold on a budget, its refusal, or a change of limit. Money is in billionths of a US dollar.

    scope: `run` or `tenant`.
    account: The run's id or the tenant's name.
    outcome: `settled`, `refused`, `stopped` (by another budget), `unmetered` (to be charged later) or `limit_changed`.
    unit: `tokens` or `nanousd`.
    budget: The limit.
    available: The balance before the hold.
    held: The amount held, or asked for.
    held_output: The part of it that was for output.
    used: The amount charged.
    allocation_id: The allocation that it paid for.
    policy_release: The policy's `release`.
    model: The model that was asked for.
    spent: The account's total for its period, including this charge.
    estimated: The provider did not report all of the usage, so the charge is an estimate.
    tenant: The tenant that the call was made for.
    task: The application's name for the task.
    period: `total`, or the month or day that a tenant's account is for, such as `2026-03`.
    limit_is_default: The tenant has no limit of its own, and takes that of `*`.
    run_started_ns: When the run began. It tells apart two runs with one id.
    """

    span_name = "lanescope.spend"

    scope: Literal["run", "tenant"] | None = None
    account: Name | None = None
    outcome: Literal["settled", "refused", "stopped", "unmetered", "limit_changed"] | None = None
    unit: Literal["tokens", "nanousd"] | None = None
    budget: Signed | None = None
    available: Signed | None = None
    held: Signed | None = None
    held_output: Signed | None = None
    used: Signed | None = None
    allocation_id: Name | None = None
    policy_release: Name | None = None
    model: Name | None = None
    spent: Signed | None = None
    estimated: bool | None = None
    tenant: Name | None = None
    task: Name | None = None
    period: Name | None = None
    limit_is_default: bool = False
    run_started_ns: Signed | None = None


class ScoreRecord(Record):
    """The application's own rating of a call.

    call_id: The call's `id`.
    score_name: What was rated.
    score: The rating. Higher is better.
    """

    span_name = "lanescope.score"

    call_id: Name | None = None
    score_name: Name | None = None
    score: Annotated[float, Meta(gt=-1e100, lt=1e100)] | None = None


RECORDS: dict[str, type[Record]] = {
    kind.span_name: kind for kind in (AllocationRecord, CallRecord, SpendRecord, ScoreRecord)
}


def split_drop(entry: str) -> tuple[str, str, int, int]:
    """Return the lane, reason, candidates and tokens in one entry of `AllocationRecord.drops`."""
    lane, reason, candidates, tokens = entry.split(":")
    return lane, reason, int(candidates), int(tokens)
