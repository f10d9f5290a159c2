-- What each policy saved, the latest first. Two policies with one release name have a row each.
SELECT
    policy_release AS release, source_sha256, shadow, bool_or(given_is_modelled) AS given_is_modelled,
    count(*) AS calls, count(given_input_cost_usd + fitted_input_cost_usd) AS priced_calls,
    CAST(sum(given_input_tokens) AS BIGINT) AS given_input_tokens,
    CAST(sum(fitted_input_tokens) AS BIGINT) AS fitted_input_tokens,
    sum(CASE WHEN fitted_input_cost_usd IS NOT NULL THEN given_input_cost_usd END) AS given_input_cost_usd,
    sum(CASE WHEN given_input_cost_usd IS NOT NULL THEN fitted_input_cost_usd END) AS fitted_input_cost_usd,
    avg(fitted_input_cost_usd + output_cost_usd) AS call_cost_usd
FROM savings
WHERE $calls AND $condition
GROUP BY 1, 2, 3
ORDER BY shadow, max(start_ns) DESC
