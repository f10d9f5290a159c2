-- The candidates that are dropped most often.
SELECT candidate_id, lane, reason, count(*) AS drops, round(avg(tokens)) AS mean_tokens
FROM drops
GROUP BY candidate_id, lane, reason
ORDER BY drops DESC, candidate_id, lane, reason
LIMIT 50
