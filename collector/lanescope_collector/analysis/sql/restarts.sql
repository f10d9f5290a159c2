-- The first call after each compaction, beside the first call of its conversation.
SELECT service, input_tokens, first_tokens, input_cost_usd
FROM (
    SELECT
        service, input_tokens, input_cost_usd, compacted,
        first_value(input_tokens) OVER (PARTITION BY service, conversation ORDER BY start_ns) AS first_tokens
    FROM calls
    WHERE $calls AND input_tokens IS NOT NULL AND item_count IS NOT NULL AND server_pass IS NULL
) AS ordered
WHERE compacted
