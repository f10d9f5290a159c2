-- Reads only rows near its range.
SELECT count(*) AS calls, max(input_tokens) AS peak_input_tokens, sum(cost_usd) AS cost_usd
FROM $shown_calls
WHERE $calls AND $condition
