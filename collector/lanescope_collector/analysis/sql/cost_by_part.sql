-- The bill, split by what the calls held.
SELECT kind, tool, sum(tokens) AS tokens, sum(cost_usd) AS cost_usd
FROM _call_parts
WHERE $calls AND tokens > 0
GROUP BY kind, tool
