-- Reads only rows near its range.
SELECT
    $bucket AS bucket, service, policy_release,
    count(*) AS requests,
    count(error) AS failed,
    count(*) FILTER (WHERE starved) AS starved,
    count(*) FILTER (WHERE replayable) AS replayable,
    sum(stranded_tokens) AS stranded_tokens,
    sum(input_capacity) FILTER (WHERE error IS NULL) AS capacity_tokens
FROM allocations
WHERE $requests
GROUP BY 1, 2, 3
