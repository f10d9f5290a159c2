-- Reads only rows near its range.
SELECT
    substr(stable_prefix_sha256, 1, 12) AS prefix, service, model,
    count(*) AS calls,
    max(stable_prefix_tokens) AS tokens,
    1.0 * sum(prefix_hit_tokens)
        / nullif(sum(stable_prefix_tokens) FILTER (WHERE prefix_hit_tokens IS NOT NULL), 0) AS hit_rate,
    count(*) OVER () AS found
FROM $shown_calls
WHERE $calls AND stable_prefix_tokens > 0
GROUP BY 1, 2, 3
ORDER BY calls DESC, prefix, service, model
LIMIT 500
