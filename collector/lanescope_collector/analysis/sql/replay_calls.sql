SELECT
    allocation_id, provider, model, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, cache_write_1h_tokens,
    input_price, output_price, cache_read_price, cache_write_price, cache_write_1h_price, web_search_price
FROM _priced_calls
WHERE time BETWEEN $first AND $last AND dialect = 'lanescope' AND input_tokens IS NOT NULL
ORDER BY start_ns
