-- Reads only rows near its range.
SELECT
    candidate_id, candidate_role AS role, cause, service,
    count(*) AS calls, sum(lost_tokens) AS lost_tokens, sum(lost_usd) AS lost_usd,
    max(provider_reason) AS provider_reason, count(*) OVER () AS found
FROM cache_misses
WHERE $calls AND $condition
GROUP BY 1, 2, 3, 4
ORDER BY lost_tokens DESC, candidate_id, role, cause, service
LIMIT 500
