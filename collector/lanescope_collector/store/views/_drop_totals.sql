-- The drops for one lane and reason in any allocation.
SELECT
    span_id AS allocation_id, trace_id, time, start_ns, service, policy_release,
    unnest(drop_lane) AS lane,
    unnest(drop_reason) AS reason,
    unnest(drop_candidates) AS candidates,
    unnest(drop_tokens) AS tokens,
    $superseded,
    simulated, $shadow, tenant, task
FROM _spans
WHERE kind = 'allocation' AND dropped_candidates > 0
