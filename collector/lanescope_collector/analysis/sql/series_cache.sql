-- A history is cut at a different turn each time, so only stable items are told apart by id.
SELECT
    $bucket AS bucket, service, policy_release, model, cause, candidate_role,
    CASE WHEN candidate_role = 'stable' THEN candidate_id END AS stable_id,
    count(*) AS calls,
    sum(input_tokens) AS input_tokens,
    sum(cache_read_tokens) AS cache_read_tokens,
    sum(least(reusable_tokens, input_tokens)) AS reusable_tokens,
    sum(lost_tokens) AS lost_tokens,
    sum(lost_usd) AS lost_usd,
    sum(shortfall) AS shortfall,
    sum(CAST(round(gap_seconds) AS BIGINT)) AS gap_seconds
FROM cache_reuse
WHERE $calls AND cache_read_tokens IS NOT NULL AND input_tokens IS NOT NULL
GROUP BY 1, 2, 3, 4, 5, 6, 7
