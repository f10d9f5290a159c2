-- Reads only rows near its range.
SELECT
    $bucket AS bucket, service, policy_release,
    count(*) AS requests, min(start_ns) AS first_ns, max(start_ns) AS last_ns,
    count(error) AS failed,
    count(*) FILTER (WHERE starved) AS starved,
    count(*) FILTER (WHERE replayable) AS replayable,
    sum(stranded_tokens) AS stranded_tokens,
    sum(input_capacity) FILTER (WHERE error IS NULL) AS capacity_tokens
FROM allocations
WHERE $requests
GROUP BY 1, 2, 3
