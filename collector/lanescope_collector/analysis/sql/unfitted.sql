-- Reads only rows near its range.
-- Requests that went out as they came, by the error that kept the policy from applying.
SELECT service, error, count(*) AS requests
FROM allocations
WHERE $requests AND $condition
GROUP BY 1, 2
ORDER BY requests DESC, service, error
