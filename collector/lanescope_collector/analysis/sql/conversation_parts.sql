-- Reads only rows near its range.
SELECT call_id, kind, tool, sum(tokens) AS tokens, sum(cost_usd) AS cost_usd
FROM _call_parts
WHERE $calls AND conversation = $conversation AND tokens > 0
GROUP BY call_id, kind, tool
