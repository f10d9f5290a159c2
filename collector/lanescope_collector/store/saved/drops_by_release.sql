-- Drops under each policy release, for every 100 of its requests.
SELECT d.policy_release, d.lane, d.reason, sum(d.candidates) AS drops,
    round(100.0 * sum(d.candidates) / r.requests, 1) AS per_100_requests
FROM drop_totals AS d
JOIN (
    SELECT policy_release, count(*) AS requests FROM allocations WHERE NOT superseded AND NOT shadow GROUP BY policy_release
) AS r ON r.policy_release = d.policy_release
GROUP BY d.policy_release, d.lane, d.reason, r.requests
ORDER BY d.policy_release, drops DESC, d.lane, d.reason
