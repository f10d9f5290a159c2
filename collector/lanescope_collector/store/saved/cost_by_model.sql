-- Calls, tokens and cost by model. An unknown price leaves the cost empty.
SELECT provider, model, count(*) AS calls, sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
    sum(cache_read_tokens) AS cache_read_tokens, round(sum(cost_usd), 4) AS cost_usd,
    round(sum(cache_savings_usd), 4) AS cache_savings_usd, sum(coalesce(weight, 1)) AS calls_before_sampling
FROM calls
GROUP BY provider, model
ORDER BY calls DESC, provider, model
