-- One row for each conversation of a rollout, with its subagents, and for each request that names no conversation.
-- Only the time in which both arms had traffic counts. A conversation that a raised share moved keeps the arm that it began in.
WITH events AS (
    SELECT
        service, coalesce(arm_unit, allocation_id) AS unit, arm_unit, arm, arm_share, start_ns, start_ns AS end_ns,
        1 AS requests,
        CAST(error IS NOT NULL AND NOT shadow AS INTEGER) AS failures,
        0 AS calls,
        0 AS errors,
        0 AS truncated,
        CAST(NULL AS DOUBLE) AS cost_usd
    FROM allocations
    WHERE $any_requests AND rollout_id = $rollout_id AND NOT beside_live
    UNION ALL
    SELECT
        service, coalesce(arm_unit, allocation_id, call_id), arm_unit, arm, arm_share, start_ns, start_ns + duration_ns,
        0,
        0,
        CAST(server_pass IS NULL AS INTEGER),
        CAST(coalesce(error <> 'cancelled', FALSE) AS INTEGER),
        CAST(coalesce(output_truncated, FALSE) AS INTEGER),
        cost_usd
    FROM calls
    WHERE $calls AND rollout_id = $rollout_id AND (server_pass IS NULL OR arm_unit IS NOT NULL)
)
SELECT
    service, unit, count(arm_unit) = 0 AS stands_alone, min_by(arm, start_ns) AS arm,
    min(start_ns) AS first_ns, max(end_ns) AS last_ns, coalesce(max(pause_ns), 0) AS longest_pause_ns,
    CAST(sum(requests) AS BIGINT) AS requests, CAST(sum(failures) AS BIGINT) AS failures,
    CAST(sum(calls) AS BIGINT) AS calls, CAST(sum(errors) AS BIGINT) AS errors,
    CAST(sum(truncated) AS BIGINT) AS truncated, sum(cost_usd) AS cost_usd
FROM (
    SELECT *, end_ns - lag(end_ns) OVER (PARTITION BY service, unit ORDER BY end_ns) AS pause_ns
    FROM events
    WHERE arm_share > 0 AND arm_share < 1
) AS timed
GROUP BY 1, 2
ORDER BY first_ns, unit
