-- Reads only rows near its range.
-- The bill, split by what the calls held.
SELECT $bucket AS bucket, service, policy_release, model, kind, tool, count(*) AS calls, sum(tokens) AS tokens, sum(cost_usd) AS cost_usd
FROM _call_parts
WHERE $calls AND tokens > 0
GROUP BY 1, 2, 3, 4, 5, 6
