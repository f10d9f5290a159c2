-- Each source's account of a call: ours, with what a span beneath adds to them, and then everyone else's.
SELECT
    o.span_id AS call_id, o.allocation_id, o.trace_id, o.time, o.start_ns, o.duration_ns, o.service, o.service_version,
    o.policy_release, o.provider, o.model, o.conversation, o.parent_conversation, o.tenant, o.task, o.server_pass,
    CASE WHEN o.allocation_id IS NULL OR o.adapter_release LIKE 'wire-%' THEN 'wire' ELSE 'allocator' END AS observer,
    FALSE AS is_logged,
    'lanescope' AS dialect, o.provider_miss_reason, o.gap, o.accumulated, o.simulated, o.weight,
    coalesce(o.output_estimated, FALSE) AS output_estimated,
    o.manifest_sha256, o.stable_prefix_sha256, o.settings_sha256, o.counter_release, o.adapter_release, o.estimated,
    o.selected_tokens, o.stable_prefix_tokens, o.preflight_tokens, o.protocol_reserve, o.safety_reserve, o.output_cap,
    o.correction, coalesce(o.shadow, FALSE) AS shadow,
    coalesce(o.dropped_thinking_blocks, r.dropped_thinking_blocks) AS dropped_thinking_blocks,
    coalesce(o.error, CASE WHEN o.input_tokens IS NULL THEN r.error END) AS error,
    coalesce(o.agent, r.agent) AS agent,
    coalesce(o.prompt_node, r.prompt_node) AS prompt_node,
    coalesce(o.caching, r.caching) AS caching,
    coalesce(o.response_id, r.response_id) AS response_id,
    coalesce(o.response_model, r.response_model) AS response_model,
    coalesce(o.service_tier, r.service_tier) AS service_tier,
    coalesce(o.input_tokens, r.input_tokens) AS input_tokens,
    coalesce(o.output_tokens, r.output_tokens) AS output_tokens,
    coalesce(o.reasoning_tokens, r.reasoning_tokens) AS reasoning_tokens,
    coalesce(o.cache_read_tokens, r.cache_read_tokens) AS cache_read_tokens,
    coalesce(o.cache_write_tokens, r.cache_write_tokens) AS cache_write_tokens,
    coalesce(o.cache_write_1h_tokens, r.cache_write_1h_tokens) AS cache_write_1h_tokens,
    coalesce(o.web_searches, r.web_searches) AS web_searches,
    coalesce(o.output_truncated, r.output_truncated) AS output_truncated,
    -- The span that saw the answer knows which model gave it, and on which tier.
    if(r.prices_it AND o.input_tokens IS NULL, r.price_model, o.price_model) AS price_model,
    if(r.prices_it AND o.input_tokens IS NULL, r.price_guessed, o.price_guessed) AS price_guessed,
    if(r.prices_it AND o.input_tokens IS NULL, r.price_factor, o.price_factor) AS price_factor,
    if(r.prices_it AND o.input_tokens IS NULL, r.price_input, o.price_input) AS price_input,
    if(r.prices_it AND o.input_tokens IS NULL, r.price_output, o.price_output) AS price_output,
    if(r.prices_it AND o.input_tokens IS NULL, r.price_cache_read, o.price_cache_read) AS price_cache_read,
    if(r.prices_it AND o.input_tokens IS NULL, r.price_cache_write, o.price_cache_write) AS price_cache_write,
    if(r.prices_it AND o.input_tokens IS NULL, r.price_cache_write_1h, o.price_cache_write_1h) AS price_cache_write_1h,
    if(r.prices_it AND o.input_tokens IS NULL, r.price_web_search, o.price_web_search) AS price_web_search,
    o.estimated_input_tokens, o.estimated_output_tokens,
    coalesce(o.input_surcharge_usd, r.input_surcharge_usd) AS input_surcharge_usd,
    coalesce(o.output_surcharge_usd, r.output_surcharge_usd) AS output_surcharge_usd,
    o.source_sha256, o.arm, o.arm_unit, o.rollout_id, o.candidate_release, o.arm_share,
    o.given_caching, o.shadow_caching, o.shadow_release, o.shadow_sha256, o.given_node, o.shadow_node
FROM _nearby AS o
LEFT JOIN (SELECT *, price_input IS NOT NULL AS prices_it FROM _reported_calls WHERE is_owned) AS r
    ON r.trace_id = o.trace_id AND r.owner_id = o.span_id
WHERE o.kind = 'call'
UNION ALL
SELECT
    span_id, allocation_id, trace_id, time, start_ns, duration_ns, service, service_version,
    policy_release, provider, model, conversation, parent_conversation, tenant, task, server_pass,
    dialect, revision IS NOT NULL,
    dialect, provider_miss_reason, gap, coalesce(accumulated, FALSE), simulated, weight,
    coalesce(output_estimated, FALSE),
    NULL, NULL, NULL, NULL, NULL, FALSE,
    NULL, NULL, NULL, NULL, NULL, output_cap,
    NULL, FALSE, dropped_thinking_blocks,
    error, agent, prompt_node, caching, response_id, response_model, service_tier,
    input_tokens, output_tokens, reasoning_tokens, cache_read_tokens, cache_write_tokens, cache_write_1h_tokens,
    web_searches, output_truncated,
    price_model, price_guessed, price_factor, price_input, price_output, price_cache_read,
    price_cache_write, price_cache_write_1h, price_web_search,
    NULL, NULL, input_surcharge_usd, output_surcharge_usd,
    NULL, NULL, NULL, NULL, NULL, NULL,
    NULL, NULL, NULL, NULL, NULL, NULL
FROM _reported_calls
WHERE NOT is_owned
