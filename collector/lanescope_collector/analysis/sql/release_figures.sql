-- Reads only rows near its range.
-- Every figure is a ratio, sum(a) / sum(b). The sums of squares give its interval.
SELECT $bucket AS bucket, service, figure, policy_release, count(*) AS n,
    sum(a) AS a, sum(b) AS b, sum(a * a) AS aa, sum(a * b) AS ab, sum(b * b) AS bb
FROM (
    SELECT
        start_ns, service, policy_release,
        unnest(['failure_rate', 'starved_rate', 'dropped_candidates', 'selected_tokens', 'stranded_tokens']) AS figure,
        unnest([
            CAST(error IS NOT NULL AS DOUBLE), CAST(starved AS DOUBLE), CAST(dropped_candidates AS DOUBLE),
            CAST(selected_tokens AS DOUBLE), CAST(stranded_tokens AS DOUBLE)
        ]) AS a,
        CAST(1 AS DOUBLE) AS b
    FROM allocations
    WHERE $requests
    UNION ALL
    SELECT
        start_ns, service, policy_release,
        unnest(['token_error', 'token_hit_rate', 'prefix_hit_rate', 'output_use', 'truncated_rate', 'cost_usd']) AS figure,
        unnest([
            CAST(CASE WHEN NOT estimated THEN token_error END AS DOUBLE), CAST(cache_read_tokens AS DOUBLE),
            CAST(prefix_hit_tokens AS DOUBLE), output_use, CAST(output_truncated AS DOUBLE), cost_usd
        ]) AS a,
        unnest([1e0, CAST(input_tokens AS DOUBLE), CAST(stable_prefix_tokens AS DOUBLE), 1e0, 1e0, 1e0]) AS b
    FROM $shown_calls
    WHERE $calls AND allocation_id IS NOT NULL
) AS measurements
WHERE a IS NOT NULL AND b IS NOT NULL AND policy_release IS NOT NULL
GROUP BY 1, 2, 3, 4
