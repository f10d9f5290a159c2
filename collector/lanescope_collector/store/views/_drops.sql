-- A dropped candidate of any allocation.
SELECT
    allocation_id, trace_id, time, start_ns, service, policy_release, candidate_id,
    $lanes[lane_index + 1] AS lane,
    tokens,
    CASE WHEN reason_index >= 0 THEN $reasons[reason_index + 1] END AS reason,
    shortfall, priority, superseded, simulated, shadow, tenant, task
FROM (
    SELECT
        span_id AS allocation_id, trace_id, time, start_ns, service, policy_release, simulated, $shadow,
        $superseded, tenant, task,
        unnest(candidate_id) AS candidate_id,
        unnest(candidate_lane) AS lane_index,
        unnest(candidate_tokens) AS tokens,
        unnest(candidate_reason) AS reason_index,
        unnest(candidate_shortfall) AS shortfall,
        unnest(candidate_priority) AS priority
    FROM _spans
    WHERE kind = 'allocation' AND dropped_candidates > 0
) AS candidates
WHERE reason_index >= 0
