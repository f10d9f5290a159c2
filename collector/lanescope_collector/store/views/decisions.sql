-- One row for each candidate in a successful allocation. `reason` is null if it was selected. `form` is above 0 if a
-- fallback was sent, and `cleared` marks a fallback that is a note in place of tool results. `turn` is the candidate's place in the order of consideration.
SELECT
    allocation_id, trace_id, time, start_ns, service, policy_release, candidate_id,
    $lanes[lane_index + 1] AS lane,
    tokens,
    CASE WHEN reason_index >= 0 THEN $reasons[reason_index + 1] END AS reason,
    shortfall, priority, utility_microunits,
    is_required = 1 AS required,
    CASE WHEN is_stable = 1 THEN 'stable_prefix' ELSE 'variable_body' END AS placement,
    original_position, turn, form,
    lower(hex(content)) AS content_sha256,
    superseded, simulated, coalesce(is_cleared = 1, FALSE) AS cleared, shadow, tenant, task
FROM (
    SELECT
        span_id AS allocation_id, trace_id, time, start_ns, service, policy_release, simulated, $shadow,
        $superseded, tenant, task,
        unnest(candidate_id) AS candidate_id,
        unnest(candidate_lane) AS lane_index,
        unnest(candidate_tokens) AS tokens,
        unnest(candidate_reason) AS reason_index,
        unnest(candidate_shortfall) AS shortfall,
        unnest(candidate_priority) AS priority,
        unnest(candidate_utility) AS utility_microunits,
        unnest(candidate_required) AS is_required,
        unnest(candidate_stable) AS is_stable,
        unnest(candidate_position) AS original_position,
        unnest(candidate_turn) AS turn,
        unnest(candidate_form) AS form,
        unnest(candidate_content) AS content,
        unnest(candidate_cleared) AS is_cleared
    FROM _spans
    WHERE kind = 'allocation' AND error IS NULL
) AS candidates
