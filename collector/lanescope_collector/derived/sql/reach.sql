-- Whether new spans are linked to any older one, in one of the ways that nearby.sql follows. If they are, `first_ns` is
-- the first call that they can change: one that they may be another sighting of, or one that was still running, since
-- they may lie inside it.
WITH new AS MATERIALIZED (
    SELECT trace_id, response_id, call_id, server_pass, dialect
    FROM _spans
    WHERE kind IN ('call', 'model_call', 'other') AND time BETWEEN $new_from AND $last
),
new_ids AS (
    SELECT unnest([response_id, call_id]) AS id FROM new
),
older AS (
    SELECT
        start_ns,
        kind <> 'other' AND start_ns + duration_ns >= $running_ns AS was_running,
        response_id IN (SELECT id FROM new_ids) OR call_id IN (SELECT id FROM new_ids) AS shares_id,
        trace_id IN (SELECT trace_id FROM new) AS shares_trace,
        dialect = 'monocle' AS is_monocle
    FROM _spans
    WHERE kind IN ('call', 'model_call', 'other') AND time >= $first AND time < $new_from
)
SELECT
    bool_or(shares_id OR shares_trace OR is_monocle)
        OR (SELECT bool_or(server_pass IS NOT NULL OR dialect = 'monocle') FROM new) AS is_linked,
    min(start_ns) FILTER (WHERE was_running OR shares_id) AS first_ns
FROM older
