-- The policies that each release name has covered, the latest first.
SELECT service, policy_release, source_sha256, count(*) AS requests
FROM allocations
WHERE $any_requests
GROUP BY 1, 2, 3
ORDER BY max(start_ns) DESC
