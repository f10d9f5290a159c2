-- Reads only rows near its range.
SELECT
    coalesce(c.allocation_id, c.call_id) AS id, c.call_id, c.time, c.model, c.input_tokens, c.cache_read_tokens,
    c.output_tokens, c.cost_usd, c.compacted, c.error, c.output_estimated, c.price_guessed, c.item_count,
    m.cause, m.candidate_id, m.lost_tokens, m.lost_usd
FROM (SELECT * FROM calls WHERE $calls AND conversation = $conversation) AS c
LEFT JOIN (SELECT * FROM cache_misses WHERE $calls AND conversation = $conversation AND lost_tokens > 0) AS m
    ON m.call_id = c.call_id
ORDER BY c.start_ns, c.call_id
