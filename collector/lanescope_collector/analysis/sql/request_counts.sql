-- Reads only rows near its range.
SELECT
    $bucket AS bucket, count(*) AS requests, count(*) FILTER (WHERE replayable) AS replayable,
    min(start_ns) AS first_ns, max(start_ns) AS last_ns
FROM allocations
WHERE $requests AND $condition
GROUP BY 1
ORDER BY 1
