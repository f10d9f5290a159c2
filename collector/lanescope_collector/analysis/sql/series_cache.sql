-- Reads only rows near its range.
-- A history is cut at a different turn each time, so only stable items are told apart by id.
SELECT
    $bucket AS bucket, service, policy_release, model, cause, candidate_role,
    CASE WHEN candidate_role = 'stable' THEN candidate_id END AS stable_id,
    CAST(lifetime_seconds AS VARCHAR) AS lifetime,
    count(*) AS calls,
    count(*) FILTER (WHERE user_spoke) AS user_spoke,
    count(expected_read_tokens) AS modelled_calls,
    count(*) FILTER (WHERE abs(expected_read_tokens - cache_read_tokens) <= 0.02 * input_tokens) AS close_calls,
    sum(other_lifetime_saving_usd) AS other_lifetime_saving_usd,
    sum(lost_tokens) FILTER (WHERE lost_usd IS NULL) AS unpriced_tokens,
    sum(input_tokens) AS input_tokens,
    sum(cache_read_tokens) AS cache_read_tokens,
    sum(least(reusable_tokens, input_tokens)) AS reusable_tokens,
    sum(lost_tokens) AS lost_tokens,
    sum(lost_usd) AS lost_usd,
    sum(shortfall) AS shortfall
FROM cache_reuse
WHERE $calls AND cache_read_tokens IS NOT NULL AND input_tokens IS NOT NULL
GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
