-- The bill, split by what the calls held.
SELECT service, kind, tool, count(*) AS calls, sum(tokens) AS tokens, sum(cost_usd) AS cost_usd
FROM _call_parts
WHERE $calls AND tokens > 0
GROUP BY service, kind, tool
