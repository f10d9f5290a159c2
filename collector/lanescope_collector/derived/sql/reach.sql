-- The first call that new spans can change: one that was still running, since they may lie inside it, or one that they
-- may be another sighting of.
WITH near AS (
    SELECT time, start_ns, duration_ns, coalesce(call_id, response_id) AS known_as, response_id
    FROM _spans
    WHERE kind IN ('call', 'model_call') AND time BETWEEN $first AND $last
)
SELECT min(start_ns) AS first_ns
FROM near
WHERE time <= $new_from AND (
    start_ns + duration_ns >= $running_ns
    OR known_as IN (SELECT known_as FROM near WHERE time >= $new_from)
    OR response_id IN (SELECT response_id FROM near WHERE time >= $new_from)
)
