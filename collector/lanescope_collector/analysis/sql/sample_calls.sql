-- Reads only rows near its range.
-- Span ids are random, so those below a bound are a uniform sample, and the same one on every engine.
SELECT
    call_id, allocation_id, start_ns, service, policy_release, provider, model, counter_release, adapter_release,
    estimated, suspected_truncation, selected_tokens, predicted_tokens, input_tokens, token_error,
    output_tokens, output_truncated, output_cap, protocol_reserve, safety_reserve,
    output_use, protocol_use, safety_use, thinking_budget
FROM $shown_calls
WHERE $calls AND call_id < $bound
ORDER BY start_ns, call_id
