-- Reads only rows near its range.
-- Requests by part of a candidate's id, with its fate, or by part of their conversation's id. Failed ones are found too.
WITH offered AS (
    SELECT
        span_id AS allocation_id, trace_id, time, start_ns, service, policy_release, tenant, task, shadow, $superseded,
        unnest(candidate_id) AS name, unnest(candidate_reason) AS reason, unnest(candidate_form) AS form
    FROM _spans
    WHERE kind = 'allocation'
),
matches AS (
    SELECT allocation_id AS id, time, start_ns, service, name, reason, form, lower(name) = $text AS is_exact
    FROM offered WHERE $requests AND strpos(lower(name), $text) > 0
    UNION ALL
    SELECT allocation_id, time, start_ns, service, NULL, NULL, NULL, lower(conversation) = $text
    FROM allocations WHERE $requests AND strpos(lower(conversation), $text) > 0
    UNION ALL
    SELECT call_id, time, start_ns, service, NULL, NULL, NULL, lower(conversation) = $text
    FROM $shown_calls WHERE $calls AND allocation_id IS NULL AND strpos(lower(conversation), $text) > 0
),
ranked AS (
    SELECT
        *, count(name) OVER (PARTITION BY id) AS matches,
        row_number() OVER (PARTITION BY id ORDER BY reason DESC NULLS LAST, form DESC, name) AS place
    FROM matches
    -- An exact id leaves out the longer ones that hold it.
    WHERE $among AND (is_exact OR NOT EXISTS (SELECT 1 FROM matches WHERE is_exact))
)
SELECT id, CAST(NULL AS VARCHAR) AS call_id, time, start_ns, service, name, reason, form, matches, count(*) OVER () AS found
FROM ranked
WHERE place = 1
ORDER BY start_ns DESC, id
LIMIT $limit
