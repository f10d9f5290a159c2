-- Reads only rows near its range.
SELECT
    $bucket AS bucket, service, policy_release, scope, unit,
    count(*) AS holds, min(start_ns) AS first_ns, max(start_ns) AS last_ns,
    count(*) FILTER (WHERE outcome = 'refused') AS refused,
    count(*) FILTER (WHERE outcome = 'settled') AS settled,
    count(*) FILTER (WHERE estimated) AS estimated,
    count(*) FILTER (WHERE overshoot) AS overshoots,
    sum(held) FILTER (WHERE outcome = 'settled') AS held,
    sum(used) FILTER (WHERE outcome = 'settled') AS used
FROM spend
WHERE $calls AND outcome <> 'stopped'
GROUP BY 1, 2, 3, 4, 5
