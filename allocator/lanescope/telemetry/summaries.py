"""Reduces a manifest to the few totals that spans and metrics carry."""

from collections import Counter
from collections.abc import Sequence

from lanescope.models.surcharges import SURCHARGED_COUNTS
from lanescope.providers.usage import Usage
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry.records import AllocationRecord, CallRecord


def describe_allocation(
    record: AllocationRecord, candidates: Sequence[Candidate], manifest: Manifest
) -> None:
    """Fill in the record with the manifest's digests and totals."""
    record.allocator_release = manifest.allocator_release
    record.manifest_sha256 = manifest.manifest_sha256
    record.stable_prefix_sha256 = manifest.stable_prefix_sha256
    record.selected_tokens = manifest.selected_tokens
    record.selected_utility = manifest.selected_utility
    record.stable_prefix_tokens = manifest.stable_prefix_tokens
    lanes = manifest.lanes.values()
    record.lane_max_tokens = [lane.max_tokens for lane in lanes]
    record.lane_candidates = [lane.candidates for lane in lanes]
    record.lane_offered_tokens = [lane.offered_tokens for lane in lanes]
    record.lane_selected_tokens = [lane.selected_tokens for lane in lanes]
    record.lane_stranded_tokens = _unless_all_zero([lane.stranded_tokens for lane in lanes])
    record.lane_oversized_tokens = _unless_all_zero([lane.oversized_tokens for lane in lanes])
    record.lane_repeated_tokens = _unless_all_zero([lane.repeated_tokens for lane in lanes])
    record.starved = [name for name, lane in manifest.lanes.items() if lane.starved]
    dropped_sizes: dict[tuple[str, str], list[int]] = {}
    for decision in manifest.decisions:
        if decision.reason:
            sizes = dropped_sizes.setdefault((decision.lane, decision.reason), [])
            sizes.append(decision.tokens)
    record.drops = [
        f"{lane}:{reason}:{len(sizes)}:{sum(sizes)}" for (lane, reason), sizes in dropped_sizes.items()
    ]
    if manifest.history and manifest.history.shrunk:
        pairs = zip(candidates, manifest.decisions, strict=True)
        saved = [
            candidate.token_count.tokens - decision.tokens
            for candidate, decision in pairs
            if decision.cleared
        ]
        record.cleared_candidates = len(saved)
        record.cleared_tokens = sum(saved)


def _unless_all_zero(values: list[int]) -> list[int] | None:
    """Return None if every value is 0, so that the span leaves the attribute out."""
    return values if any(values) else None


def describe_call(
    record: CallRecord, policy: Policy, candidates: Sequence[Candidate], manifest: Manifest
) -> None:
    """Fill in a call's record with what is known before it is sent: its reserves and its selection."""
    record.policy_release = policy.release
    record.manifest_sha256 = manifest.manifest_sha256
    record.stable_prefix_sha256 = manifest.stable_prefix_sha256
    record.selected_tokens = manifest.selected_tokens
    record.stable_prefix_tokens = manifest.stable_prefix_tokens
    record.output_cap = policy.output_cap
    record.protocol_reserve = policy.reserves.protocol
    record.safety_reserve = policy.reserves.safety
    tokens_by_counter: Counter[str] = Counter()
    for candidate, decision in zip(candidates, manifest.decisions, strict=True):
        if decision.reason is None:
            sent = candidate.form(decision.form) if decision.form else candidate
            count = sent.token_count
            tokens_by_counter[count.counter_release] += count.tokens
            if count.method == "conservative_estimate":
                record.estimated = True
    record.counter_release = max(
        tokens_by_counter, key=lambda release: tokens_by_counter[release], default=None
    )


def describe_usage(record: CallRecord, usage: Usage) -> None:
    """Fill in a call's record with what the provider reported."""
    record.input_tokens = usage.input_tokens
    record.output_tokens = usage.output_tokens
    record.cache_read_tokens = usage.cache_read_tokens
    record.cache_write_tokens = usage.cache_write_tokens
    record.cache_write_1h_tokens = usage.cache_write_1h_tokens
    record.reasoning_tokens = usage.reasoning_tokens
    record.accumulated = usage.accumulated
    record.provider_miss_reason = usage.cache_miss_reason
    record.response_id = usage.response_id
    record.response_model = usage.model
    record.service_tier = usage.service_tier
    record.web_searches = usage.web_searches
    record.server_pass = usage.server_pass
    record.dropped_thinking_blocks = usage.dropped_thinking_blocks
    for name in SURCHARGED_COUNTS:
        setattr(record, name, getattr(usage, name))
    if usage.output_tokens is not None or usage.output_truncated:
        record.output_truncated = usage.output_truncated


def describe_pass(call: CallRecord, usage: Usage) -> CallRecord:
    """Return a record for extra work that the provider billed on top of `call`, such as a compaction.

    It is recorded as a separate call, because it has its own model and price.
    """
    record = CallRecord(
        policy_release=call.policy_release,
        provider=call.provider,
        model=usage.model or call.model,
        conversation=call.conversation,
        parent_conversation=call.parent_conversation,
        tenant=call.tenant,
        task=call.task,
        agent=call.agent,
        arm=call.arm,
        arm_unit=call.arm_unit,
        arm_share=call.arm_share,
        rollout_id=call.rollout_id,
    )
    describe_usage(record, usage)
    record.response_model = usage.model or call.response_model
    record.accumulated = True
    return record
