-- Drops by hour and reason.
SELECT date_trunc('hour', time) AS hour, reason, sum(candidates) AS drops, sum(tokens) AS tokens
FROM drop_totals
GROUP BY 1, 2
ORDER BY 1, 2
