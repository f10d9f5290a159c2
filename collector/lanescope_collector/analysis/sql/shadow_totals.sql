SELECT
    max_by(policy_release, start_ns) AS release, count(*) AS requests, count(error) AS failures,
    count(*) FILTER (WHERE dropped_candidates > 0 OR cleared_candidates > 0) AS changed,
    count(*) FILTER (WHERE dropped_candidates > 0) AS dropping
FROM allocations
WHERE $any_requests AND shadow
