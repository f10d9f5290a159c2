-- One row for each allocation, including failed ones. One that a preflight repair replaced is `superseded`: leave it out of rates.
-- One whose detail was cut or not sampled is not `replayable`, and has totals but no decisions.
-- A `shadow` one was only recorded: its request was sent unchanged or, with `beside_live`, under the live policy.
SELECT
    span_id AS allocation_id, trace_id, time, start_ns, service, policy_release, conversation, task, tenant,
    manifest_sha256, policy_sha256, stable_prefix_sha256, allocator_release, adapter_release,
    error, error_candidate, shortfall,
    $superseded,
    supersedes,
    policy IS NOT NULL AS replayable,
    context_window, input_capacity, selected_tokens,
    input_capacity - selected_tokens AS remaining_tokens,
    stable_prefix_tokens, selected_utility, dropped_candidates, dropped_tokens,
    CASE WHEN error IS NULL THEN least(
        input_capacity - selected_tokens,
        instructions_stranded_tokens + demonstrations_stranded_tokens + conversation_stranded_tokens
            + evidence_stranded_tokens + memory_stranded_tokens + tools_stranded_tokens
    ) END AS stranded_tokens,
    instructions_starved OR demonstrations_starved OR conversation_starved
        OR evidence_starved OR memory_starved OR tools_starved AS starved,
    duration_ns, simulated, weight, policy,
    coalesce(cleared_candidates, 0) AS cleared_candidates, coalesce(cleared_tokens, 0) AS cleared_tokens, $shadow,
    source_sha256, arm, arm_unit, arm_share, rollout_id, candidate_release, coalesce(beside_live, FALSE) AS beside_live
FROM _spans
WHERE kind = 'allocation'
