-- Drops by lane and reason.
SELECT lane, reason, sum(candidates) AS drops, sum(tokens) AS tokens, count(*) AS requests
FROM drop_totals
GROUP BY lane, reason
ORDER BY drops DESC, lane, reason
