-- Reads only rows near its range.
-- All that is needed to run allocations again.
SELECT *
FROM (
    SELECT
        span_id AS allocation_id, trace_id, time, start_ns, service, policy_release, policy_sha256, manifest_sha256,
        adapter_release, conversation, task, tenant, error, simulated, shadow, policy, extras,
        $superseded,
        candidate_id, candidate_lane, candidate_trust, candidate_stable, candidate_required, candidate_priority,
        candidate_utility, candidate_position, candidate_content, candidate_provenance, candidate_counter,
        candidate_tokens, candidate_reason, candidate_shortfall, candidate_form, candidate_turn, candidate_cleared
        $more
    FROM _spans
    WHERE kind = 'allocation'
) AS a
WHERE $condition
ORDER BY start_ns, allocation_id
