-- Reads only rows near its range.
SELECT
    $bucket AS bucket, service, policy_release, lane,
    count(*) AS requests,
    count(*) FILTER (WHERE starved) AS starved,
    count(*) FILTER (WHERE stranded_tokens > 0) AS stranded,
    count(*) FILTER (WHERE $stranding) AS stranding,
    count(*) FILTER (WHERE $oversized) AS oversized,
    count(*) FILTER (WHERE $repeating) AS repeating,
    sum(offered_tokens) AS offered_tokens,
    sum(selected_tokens) AS selected_tokens,
    sum(stranded_tokens) AS stranded_tokens
FROM _lane_usage
WHERE $requests AND offered_tokens > 0
GROUP BY 1, 2, 3, 4
