-- One row for each call and each policy that fitted it: what its input cost as it was given, and as the policy fitted it.
-- The prompt that was sent has its billed cost, and the cache model prices any other: `given_is_modelled` and `shadow` say which.
-- A call has two rows if a candidate was in shadow beside the live policy. Calls that `allocate` prepared have none.
SELECT
    call_id, trace_id, time, start_ns, service, model, known_conversation AS conversation, tenant, task,
    policy_release, source_sha256, arm, rollout_id, FALSE AS shadow, TRUE AS given_is_modelled,
    input_tokens + given_extra_tokens AS given_input_tokens,
    input_tokens AS fitted_input_tokens,
    input_cost_usd + given_extra_usd AS given_input_cost_usd,
    input_cost_usd AS fitted_input_cost_usd,
    cost_usd - input_cost_usd AS output_cost_usd, simulated, allocation_id
FROM _priced_calls
WHERE given_extra_tokens IS NOT NULL
UNION ALL
SELECT
    call_id, trace_id, time, start_ns, service, model, known_conversation, tenant, task,
    shadow_release, shadow_sha256, arm, rollout_id, TRUE, given_extra_tokens IS NOT NULL,
    input_tokens + coalesce(given_extra_tokens, 0),
    input_tokens + shadow_extra_tokens,
    input_cost_usd + coalesce(given_extra_usd, 0),
    input_cost_usd + shadow_extra_usd,
    cost_usd - input_cost_usd, simulated, allocation_id
FROM _priced_calls
WHERE shadow_extra_tokens IS NOT NULL
