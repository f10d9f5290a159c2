-- Reads only rows near its range.
SELECT
    service, coalesce(error_candidate, error) AS subject, error,
    count(*) AS requests, max(shortfall) AS shortfall,
    count(*) FILTER (WHERE $unfitted) AS unfitted
FROM allocations
WHERE $requests AND (error_candidate IS NOT NULL OR error = 'preflight_failed')
GROUP BY 1, 2, 3
ORDER BY requests DESC, subject, service, error
LIMIT 1000
