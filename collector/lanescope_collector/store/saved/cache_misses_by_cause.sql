-- Lost cache tokens by cause and by the candidate to blame.
SELECT cause, candidate_id, count(*) AS calls, sum(lost_tokens) AS lost_tokens, round(sum(lost_usd), 4) AS lost_usd
FROM cache_misses
GROUP BY cause, candidate_id
ORDER BY lost_tokens DESC, cause, candidate_id
LIMIT 50
