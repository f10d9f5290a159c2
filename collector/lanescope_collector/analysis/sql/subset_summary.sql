SELECT
    count(*) AS requests,
    min(start_ns) AS first_ns,
    max(start_ns) AS last_ns,
    min_by(policy_release, start_ns) AS first_release,
    bool_or(simulated) AS simulated,
    max_by(trace_id, start_ns) AS last_trace,
    max_by(coalesce(allocation_id, $fallback_id), start_ns) AS last_allocation,
    min_by(trace_id, start_ns) AS first_trace,
    min(trace_id) AS any_trace
FROM $view
WHERE $within AND $condition
