-- Reads only rows near its range.
-- Calls that read nothing, though they came in time after a slightly shorter one. With no items, that suggests a repeat.
SELECT count(*) AS calls, sum(shorter * (input_price - cache_read_price)) / 1e6 AS lost_usd
FROM (
    SELECT
        input_tokens, cache_read_tokens, input_price, cache_read_price,
        lag(input_tokens) OVER steps AS shorter, start_ns - lag(start_ns) OVER steps AS gap_ns
    FROM calls
    WHERE $calls AND model = $model AND input_tokens IS NOT NULL
    WINDOW steps AS (PARTITION BY service, conversation ORDER BY start_ns, call_id)
) AS paired
WHERE cache_read_tokens = 0 AND gap_ns <= $lifetime_ns AND shorter >= $minimum AND shorter BETWEEN input_tokens / 2 AND input_tokens
