-- Reads only rows near its range.
-- The bill, split by a column of calls.
SELECT
    $key AS name, count(*) AS calls,
    sum(coalesce(input_tokens, estimated_input_tokens)) AS input_tokens,
    sum(coalesce(output_tokens, estimated_output_tokens)) AS output_tokens,
    sum(input_cost_usd) AS input_cost_usd, sum(cost_usd) AS cost_usd, count(cost_usd) AS priced_calls
FROM calls
LEFT JOIN _sessions ON session_service = service AND subagent = conversation
WHERE $calls
GROUP BY 1
