-- The first call that new spans can change: one that they may be another sighting of, or one that was still running,
-- since they may lie inside it. There is none if nothing links the new spans to an older one.
WITH new AS MATERIALIZED (
    SELECT trace_id, response_id, call_id, dialect
    FROM _spans
    WHERE kind IN ('call', 'model_call', 'other') AND time BETWEEN $new_from AND $last
),
older AS (
    SELECT
        start_ns,
        start_ns + duration_ns >= $running_ns AS was_running,
        response_id IN (SELECT unnest([response_id, call_id]) FROM new)
            OR call_id IN (SELECT unnest([response_id, call_id]) FROM new) AS shares_id,
        trace_id IN (SELECT trace_id FROM new) AS shares_trace,
        server_pass IS NOT NULL OR dialect = 'monocle' OR 'monocle' IN (SELECT dialect FROM new) AS is_joined_by_counts
    FROM _spans
    WHERE kind IN ('call', 'model_call') AND time >= $first AND time < $new_from
        AND (start_ns + duration_ns >= $running_ns OR response_id IS NOT NULL OR call_id IS NOT NULL)
)
SELECT CASE WHEN bool_or(shares_id OR (was_running AND (shares_trace OR is_joined_by_counts))) THEN min(start_ns) END AS first_ns
FROM older
WHERE was_running OR shares_id
