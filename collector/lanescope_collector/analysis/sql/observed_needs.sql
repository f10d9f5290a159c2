-- Reads only rows near its range.
-- What each model's calls needed, the busiest model first.
SELECT
    coalesce(response_model, model) AS model, count(*) AS calls, max(input_tokens) AS peak_input,
    coalesce(max(output_tokens), 0) AS longest_answer, coalesce(max(thinking_budget), 0) AS thinking_budget
FROM calls
WHERE $calls AND input_tokens IS NOT NULL AND model IS NOT NULL AND server_pass IS NULL
GROUP BY 1
-- A model that never writes an answer, such as one for embeddings, needs no policy.
ORDER BY coalesce(max(output_tokens), 1) = 0, sum(input_tokens) DESC, 1
