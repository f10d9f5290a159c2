SELECT candidate_id, lane, reason, count(*) AS drops, round(avg(tokens)) AS mean_tokens, max(priority) AS priority
FROM drops
WHERE $requests AND $condition
GROUP BY candidate_id, lane, reason
ORDER BY drops DESC, candidate_id, lane, reason
LIMIT 25
