-- Reads only rows near its range.
-- What the store holds: the choices for each filter, and the time that each covers.
SELECT
    $bucket AS bucket, kind, service, policy_release, model, simulated, coalesce(shadow, FALSE) AS shadow,
    count(*) AS spans, min(start_ns) AS first_ns, max(start_ns) AS last_ns,
    count(*) FILTER (WHERE weight > 1) AS sampled
FROM _spans
-- A change of limit is not traffic, and must not move the end of a range.
WHERE $calls AND outcome IS DISTINCT FROM 'limit_changed'
GROUP BY 1, 2, 3, 4, 5, 6, 7
