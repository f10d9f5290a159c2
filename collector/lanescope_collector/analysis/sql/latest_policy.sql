-- Reads only rows near its range.
SELECT policy, extras, adapter_release
FROM (
    SELECT span_id AS allocation_id, time, start_ns, trace_id, service, policy_release, policy, extras, adapter_release, shadow,
        tenant, task, $superseded
    FROM _spans
    WHERE kind = 'allocation' AND policy IS NOT NULL
) AS a
WHERE $requests
ORDER BY start_ns DESC, allocation_id
LIMIT 1
