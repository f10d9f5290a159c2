-- The first call whose usage another instrumentation's span may yet supply.
SELECT min(start_ns) AS first_ns
FROM _spans
WHERE kind = 'call' AND time BETWEEN $first AND $last AND (input_tokens IS NULL OR cache_read_tokens IS NULL)
