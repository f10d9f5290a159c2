-- Reads only rows near its range.
SELECT
    candidate_id, service, lane, count(*) AS drops, min(reason) AS first_reason, max(reason) AS last_reason,
    round(avg(tokens)) AS mean_tokens, count(*) OVER () AS found
FROM _drops
WHERE $requests AND $condition
GROUP BY candidate_id, service, lane
ORDER BY drops DESC, candidate_id, service, lane
LIMIT 500
