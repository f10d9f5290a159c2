-- The bill of some calls, split by what they held.
SELECT kind, tool, sum(tokens) AS tokens, sum(cost_usd) AS cost_usd
FROM _call_parts
WHERE $calls AND call_id IN $call_ids AND tokens > 0
GROUP BY 1, 2
