-- Reads only rows near its range.
-- Some calls, and the earlier ones of their conversations, which warm the cache.
SELECT $columns, input_cost_usd
FROM _priced_calls
WHERE time BETWEEN $first AND $last AND input_tokens IS NOT NULL AND server_pass IS NULL AND (
    trace_id || call_id IN $keys
    OR (prompt_node IS NOT NULL AND md5(service || '/' || known_conversation) IN $units)
)
ORDER BY start_ns, call_id
