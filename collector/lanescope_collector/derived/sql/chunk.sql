-- Where the next chunk of calls ends.
SELECT count(*) AS calls, max(start_ns) AS last_ns
FROM (
    SELECT start_ns FROM _spans
    WHERE kind IN ('call', 'model_call') AND time BETWEEN $first AND $last
    ORDER BY start_ns LIMIT $calls
) AS chunk
