-- How often each lane starves, by release.
SELECT policy_release, lane, count(*) AS requests,
    round(100.0 * count(*) FILTER (WHERE starved) / count(*), 1) AS starved_percent
FROM lane_usage
WHERE offered_tokens > 0
GROUP BY policy_release, lane
ORDER BY starved_percent DESC, policy_release, lane
