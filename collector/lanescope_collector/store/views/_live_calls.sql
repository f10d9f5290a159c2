-- Calls as they happened. One that was only shadowed has none of its policy's predictions or reserves.
SELECT
    call_id, trace_id, time, start_ns, service, policy_release, provider, model, conversation, dialect, error, gap, simulated,
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, output_truncated, output_estimated,
    input_cost_usd, cost_usd, cache_savings_usd, price_guessed, thinking_budget, item_count, unseen_tokens, server_pass,
    tenant, task, usage_estimated, weight,
    estimated AND NOT shadow AS estimated,
    suspected_truncation AND NOT shadow AS suspected_truncation,
    CASE WHEN NOT shadow THEN allocation_id END AS allocation_id,
    CASE WHEN NOT shadow THEN counter_release END AS counter_release,
    CASE WHEN NOT shadow THEN adapter_release END AS adapter_release,
    CASE WHEN NOT shadow THEN selected_tokens END AS selected_tokens,
    CASE WHEN NOT shadow THEN predicted_tokens END AS predicted_tokens,
    CASE WHEN NOT shadow THEN token_error END AS token_error,
    CASE WHEN NOT shadow THEN stable_prefix_sha256 END AS stable_prefix_sha256,
    CASE WHEN NOT shadow THEN stable_prefix_tokens END AS stable_prefix_tokens,
    CASE WHEN NOT shadow THEN prefix_hit_tokens END AS prefix_hit_tokens,
    CASE WHEN NOT shadow THEN protocol_reserve END AS protocol_reserve,
    CASE WHEN NOT shadow THEN safety_reserve END AS safety_reserve,
    CASE WHEN NOT shadow THEN protocol_use END AS protocol_use,
    CASE WHEN NOT shadow THEN safety_use END AS safety_use,
    CASE WHEN NOT shadow THEN output_cap END AS output_cap,
    CASE WHEN NOT shadow THEN output_use END AS output_use
FROM calls
