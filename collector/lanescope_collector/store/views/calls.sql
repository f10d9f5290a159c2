-- One row for each real model call, with or without an allocation. An unknown value is null, never 0.
-- `model` is the model requested, and `response_model` the one that answered. A `conversation` that begins `inferred-` was inferred from the items.
-- `unseen_tokens` is the input that no item accounts for, and `item_count` is null if no items are known.
-- `token_error` is null where the provider added input of its own, as in a server tool loop. Work that it billed separately,
-- such as a compaction, is a row of its own with `server_pass` set. `gap` says what the telemetry lost on the way.
-- With `usage_estimated`, the provider left out a count, and the cost goes by `estimated_input_tokens` or `estimated_output_tokens`.
-- In a rollout, `arm` is `live` or `candidate`, and `arm_unit` is the conversation that chose it. `source_sha256` tells apart two policies with one release name.
SELECT
    call_id, allocation_id, trace_id, time, start_ns, duration_ns, service, policy_release, provider, model,
    known_conversation AS conversation, tenant, dialect, manifest_sha256, stable_prefix_sha256, settings_sha256,
    counter_release, adapter_release, estimated, selected_tokens, stable_prefix_tokens, preflight_tokens,
    selected_tokens + protocol_reserve + coalesce(correction, 0) AS predicted_tokens,
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, reasoning_tokens, output_truncated,
    framing_tokens - protocol_reserve AS token_error,
    -- A real tokenizer is never this far out; a server that cuts the prompt to fit is.
    coalesce(NOT estimated AND framing_tokens < -256 AND input_tokens < 0.7 * selected_tokens, FALSE) AS suspected_truncation,
    CASE WHEN cache_read_tokens IS NOT NULL AND stable_prefix_tokens IS NOT NULL
        THEN least(cache_read_tokens, stable_prefix_tokens) END AS prefix_hit_tokens,
    output_cap, protocol_reserve, safety_reserve,
    CAST(output_tokens AS DOUBLE) / nullif(output_cap, 0) AS output_use,
    -- The calibrated counter learns the framing, so the protocol reserve has nothing to cover.
    CASE WHEN framing_tokens IS NOT NULL AND NOT starts_with(coalesce(counter_release, ''), 'calibrated')
        THEN CAST(greatest(0, framing_tokens) AS DOUBLE) / nullif(protocol_reserve, 0) END AS protocol_use,
    CASE WHEN framing_tokens IS NOT NULL
        THEN CAST(greatest(0, framing_tokens - protocol_reserve) AS DOUBLE) / nullif(safety_reserve, 0) END AS safety_use,
    cost_usd, cache_savings_usd, input_price, cache_read_price, provider_miss_reason, error, simulated, weight,
    response_id, response_model, agent, task, parent_conversation, service_version, service_tier, server_pass,
    coalesce(cache_write_1h_tokens, CASE WHEN cache_write_tokens IS NOT NULL THEN 0 END) AS cache_write_1h_tokens,
    input_cost_usd, guessed AS price_guessed, output_estimated,
    coalesce(unseen_tokens, input_tokens) AS unseen_tokens, item_count, coalesce(compacted, FALSE) AS compacted, gap,
    dropped_thinking_blocks, shadow,
    TRY_CAST(regexp_extract(caching, '"thinking_budget":([0-9]+)', 1) AS BIGINT) AS thinking_budget,
    usage_estimated, estimated_input_tokens, estimated_output_tokens,
    source_sha256, arm, arm_unit, arm_share, rollout_id, candidate_release
FROM _priced_calls
