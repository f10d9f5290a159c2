-- Reads only rows near its range.
SELECT
    $bucket AS bucket, service, policy_release, lane, reason,
    count(*) AS requests, sum(candidates) AS candidates, sum(tokens) AS tokens
FROM _drop_totals
WHERE $requests
GROUP BY 1, 2, 3, 4, 5
