-- The first call that spans from a moment on can change: one that was still running, since they may lie inside it.
SELECT min(start_ns) AS first_ns
FROM _spans
WHERE kind IN ('call', 'model_call') AND time BETWEEN $first AND $last AND start_ns + duration_ns >= $running_ns
