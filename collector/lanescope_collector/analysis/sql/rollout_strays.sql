-- A rollout's calls, and those of them that strayed, which means that they were given an arm apart from their conversation.
-- A call has strayed if the store inferred a growing conversation for it, most of which is in another unit. So has one that
-- already held answers, and is in a unit by itself.
WITH pieces AS (
    SELECT
        service, conversation, count(*) AS calls, min(item_count) AS fewest_items, max(item_count) AS most_items,
        count(*) = 1 AND starts_with(max(arm_unit), $joined_midway) AS is_cut_off
    FROM calls
    WHERE $calls AND rollout_id = $rollout_id AND arm_share > 0 AND arm_share < 1 AND server_pass IS NULL
    GROUP BY service, conversation, coalesce(arm_unit, allocation_id, call_id)
),
by_conversation AS (
    SELECT
        sum(calls) AS calls,
        CASE
            WHEN conversation LIKE 'inferred-%' AND max(most_items) > min(fewest_items) THEN sum(calls) - max(calls)
            ELSE count(*) FILTER (WHERE is_cut_off)
        END AS strays
    FROM pieces
    GROUP BY service, conversation
)
SELECT CAST(coalesce(sum(calls), 0) AS BIGINT) AS calls, CAST(coalesce(sum(strays), 0) AS BIGINT) AS strays
FROM by_conversation
