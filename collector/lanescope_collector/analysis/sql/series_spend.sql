-- Reads only rows near its range.
SELECT
    $bucket AS bucket, service, policy_release, scope, unit,
    count(*) AS holds,
    count(*) FILTER (WHERE outcome = 'refused') AS refused,
    count(*) FILTER (WHERE outcome = 'settled') AS settled,
    count(*) FILTER (WHERE estimated) AS estimated,
    count(*) FILTER (WHERE overshoot) AS overshoots,
    sum(held) FILTER (WHERE outcome = 'settled') AS held,
    sum(used) FILTER (WHERE outcome = 'settled') AS used
FROM spend
WHERE $calls AND outcome <> 'stopped'
GROUP BY 1, 2, 3, 4, 5
