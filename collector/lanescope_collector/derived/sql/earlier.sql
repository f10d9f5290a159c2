-- The last calls with items before a time. A millisecond is never split, so there may be a few more than were asked for.
WITH latest AS (
    SELECT time FROM _calls WHERE thread IS NOT NULL AND time >= $first AND time < $last ORDER BY time DESC LIMIT $calls
)
SELECT $columns FROM _calls
WHERE thread IS NOT NULL AND time >= $first AND time < $last AND time >= (SELECT min(time) FROM latest)
ORDER BY start_ns, call_id, trace_id
