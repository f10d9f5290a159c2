-- Reads only rows near its range.
-- The fields of a Call, in order, and then its rates.
SELECT
    call_id, allocation_id, service, provider, model, coalesce(response_model, model) AS answered,
    known_conversation, task, tenant, thread, prompt_node, start_ns, duration_ns,
    input_tokens, output_tokens, output_truncated, cache_read_tokens, cache_write_tokens, cache_write_1h_tokens,
    input_cost_usd, accumulated, simulated, coalesce($counted, FALSE) AS counted, caching, settings_sha256,
    input_price, output_price, cache_read_price, cache_write_price, cache_write_1h_price, web_search_price
FROM _priced_calls
WHERE time BETWEEN $first AND $last AND input_tokens IS NOT NULL AND server_pass IS NULL AND $condition
ORDER BY start_ns, call_id
