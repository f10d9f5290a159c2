-- The lowest priority that was kept while a higher one was dropped because there was no room.
SELECT *
FROM (
    SELECT
        time, trace_id, allocation_id, policy_release,
        min(priority) FILTER (WHERE reason IS NULL) AS lowest_kept,
        max(priority) FILTER (WHERE reason IS NOT NULL) AS highest_dropped
    FROM decisions
    WHERE NOT superseded AND NOT shadow AND NOT required
        AND coalesce(reason, '') NOT IN ('rejected', 'duplicate', 'overlap', 'below_min_utility')
    GROUP BY time, trace_id, allocation_id, policy_release
) AS requests
WHERE lowest_kept < highest_dropped
ORDER BY highest_dropped - lowest_kept DESC, time DESC, allocation_id
LIMIT 100
