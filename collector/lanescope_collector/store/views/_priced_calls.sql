-- Calls with their costs. A price in models.toml comes before the list price; it may name the model that answered.
WITH rated AS (
    SELECT
        c.*,
        coalesce(c.input_tokens, c.estimated_input_tokens) AS billed_input_tokens,
        coalesce(c.output_tokens, c.estimated_output_tokens) AS billed_output_tokens,
        coalesce(c.conversation, c.inferred_conversation) AS known_conversation,
        coalesce(c.price_guessed, FALSE) AND p.model IS NULL AS guessed,
        coalesce(p.input * coalesce(c.price_factor, 1), c.price_input) AS input_price,
        coalesce(p.output * coalesce(c.price_factor, 1), c.price_output) AS output_price,
        coalesce(p.cache_read * coalesce(c.price_factor, 1), c.price_cache_read) AS cache_read_price,
        coalesce(p.cache_write * coalesce(c.price_factor, 1), c.price_cache_write) AS cache_write_price,
        coalesce(p.cache_write_1h * coalesce(c.price_factor, 1), c.price_cache_write_1h, c.price_cache_write)
            AS cache_write_1h_price,
        coalesce(p.web_search, c.price_web_search, 0) AS web_search_price
    FROM _current_calls AS c
    LEFT JOIN _prices AS answered ON answered.model = c.response_model
    LEFT JOIN _prices AS p ON p.model = coalesce(answered.model, c.price_model, c.model)
)
SELECT
    *,
    (input_tokens IS NULL AND estimated_input_tokens IS NOT NULL)
        OR (output_tokens IS NULL AND estimated_output_tokens IS NOT NULL) AS usage_estimated,
    CASE WHEN billed_input_tokens IS NOT NULL THEN $input_cost + coalesce(input_surcharge_usd, 0) END AS input_cost_usd,
    -- A call that failed midway is billed for its input, though its output is not known.
    CASE WHEN billed_input_tokens IS NOT NULL AND (billed_output_tokens IS NOT NULL OR error IS NOT NULL)
        THEN $cost + coalesce(input_surcharge_usd, 0) + coalesce(output_surcharge_usd, 0) END AS cost_usd,
    CASE WHEN input_tokens IS NOT NULL AND cache_read_tokens IS NOT NULL THEN $uncached_cost - $input_cost END
        AS cache_savings_usd,
    CASE WHEN NOT accumulated THEN input_tokens - selected_tokens - coalesce(correction, 0) END AS framing_tokens
FROM rated
