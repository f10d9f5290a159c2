-- Each figure comes with the number of calls that it rests on. Estimates are kept apart: they are meant to be high.
SELECT
    $bucket AS bucket, service, policy_release, provider, model, estimated,
    count(*) AS calls,
    count(allocation_id) AS allocated,
    count(*) FILTER (WHERE error = 'context_overflow') AS overflows,
    count(*) FILTER (WHERE suspected_truncation) AS suspected_truncations,
    sum(input_tokens) AS input_tokens,
    count(token_error) AS error_calls,
    sum(token_error) AS error_tokens,
    count(cache_read_tokens) FILTER (WHERE input_tokens IS NOT NULL) AS cache_calls,
    sum(input_tokens) FILTER (WHERE cache_read_tokens IS NOT NULL) AS cacheable_tokens,
    sum(cache_read_tokens) FILTER (WHERE input_tokens IS NOT NULL) AS cache_read_tokens,
    count(prefix_hit_tokens) AS prefix_calls,
    sum(stable_prefix_tokens) FILTER (WHERE prefix_hit_tokens IS NOT NULL) AS prefix_tokens,
    sum(prefix_hit_tokens) AS prefix_hit_tokens,
    count(output_use) AS output_calls,
    sum(output_use) AS output_use,
    count(*) FILTER (WHERE $output_out) AS output_out,
    count(protocol_use) AS protocol_calls,
    sum(protocol_use) AS protocol_use,
    count(*) FILTER (WHERE token_error > 0) AS protocol_out,
    count(safety_use) AS safety_calls,
    sum(safety_use) AS safety_use,
    count(*) FILTER (WHERE $safety_out) AS safety_out,
    count(cost_usd) AS priced_calls,
    sum(cost_usd) AS cost_usd,
    sum(cache_savings_usd) AS savings_usd
FROM calls
WHERE $calls
GROUP BY 1, 2, 3, 4, 5, 6
