-- A lane in any successful allocation.
SELECT
    span_id AS allocation_id, trace_id, time, start_ns, service, policy_release,
    '$lane' AS lane,
    ${lane}_max_tokens AS max_tokens,
    ${lane}_candidates AS candidates,
    ${lane}_offered_tokens AS offered_tokens,
    ${lane}_selected_tokens AS selected_tokens,
    ${lane}_stranded_tokens AS stranded_tokens,
    ${lane}_oversized_tokens AS oversized_tokens,
    ${lane}_repeated_tokens AS repeated_tokens,
    ${lane}_starved AS starved,
    input_capacity,
    input_capacity - selected_tokens AS remaining_tokens,
    $superseded,
    simulated, $shadow, tenant, task
FROM _spans
WHERE kind = 'allocation' AND ${lane}_offered_tokens IS NOT NULL
