SELECT allocation_id, provider, model, input_tokens, output_tokens, cache_read_tokens, input_price, cache_read_price
FROM calls
WHERE time BETWEEN $first AND $last AND dialect = 'lanescope' AND input_tokens IS NOT NULL
ORDER BY start_ns
