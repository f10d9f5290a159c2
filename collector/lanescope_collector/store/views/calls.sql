-- A real model call, once, with or without an allocation. Unknown is null, never 0.
-- `token_error` is null where the provider added input of its own, as in a server tool loop.
WITH joined AS (
    SELECT
        o.span_id AS call_id, o.allocation_id, o.trace_id, o.time, o.start_ns, o.duration_ns, o.service,
        o.policy_release, o.provider, o.model, o.conversation, o.tenant, 'lanescope' AS dialect,
        o.manifest_sha256, o.stable_prefix_sha256, o.settings_sha256, o.counter_release, o.adapter_release,
        o.estimated, o.accumulated, o.selected_tokens, o.stable_prefix_tokens, o.preflight_tokens,
        o.output_cap, o.protocol_reserve, o.safety_reserve,
        coalesce(o.input_tokens, r.input_tokens) AS input_tokens,
        coalesce(o.output_tokens, r.output_tokens) AS output_tokens,
        coalesce(o.cache_read_tokens, r.cache_read_tokens) AS cache_read_tokens,
        coalesce(o.cache_write_tokens, r.cache_write_tokens) AS cache_write_tokens,
        coalesce(o.reasoning_tokens, r.reasoning_tokens) AS reasoning_tokens,
        coalesce(o.output_truncated, r.output_truncated) AS output_truncated,
        o.provider_miss_reason, o.error, o.simulated, o.weight,
        o.price_input, o.price_output, o.price_cache_read, o.price_cache_write
    FROM _spans AS o
    LEFT JOIN (SELECT * FROM _reported_calls WHERE is_owned) AS r ON r.trace_id = o.trace_id AND r.owner_id = o.span_id
    WHERE o.kind = 'call'
    UNION ALL
    SELECT
        span_id, allocation_id, trace_id, time, start_ns, duration_ns, service,
        policy_release, provider, model, conversation, tenant, dialect,
        NULL, NULL, NULL, NULL, NULL,
        FALSE, FALSE, NULL, NULL, NULL,
        output_cap, NULL, NULL,
        input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, reasoning_tokens, output_truncated,
        NULL, error, simulated, weight,
        price_input, price_output, price_cache_read, price_cache_write
    FROM _reported_calls
    WHERE NOT is_owned
),
priced AS (
    SELECT
        j.*,
        CASE WHEN NOT j.accumulated THEN j.input_tokens - j.selected_tokens END AS framing_tokens,
        coalesce(p.input, j.price_input) AS input_price,
        coalesce(p.output, j.price_output) AS output_price,
        coalesce(p.cache_read, j.price_cache_read) AS cache_read_price,
        coalesce(p.cache_write, j.price_cache_write) AS cache_write_price
    FROM joined AS j
    LEFT JOIN _prices AS p ON p.model = j.model
)
SELECT
    call_id, allocation_id, trace_id, time, start_ns, duration_ns, service, policy_release, provider, model,
    conversation, tenant, dialect, manifest_sha256, stable_prefix_sha256, settings_sha256,
    counter_release, adapter_release, estimated, selected_tokens, stable_prefix_tokens, preflight_tokens,
    selected_tokens + protocol_reserve AS predicted_tokens,
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, reasoning_tokens, output_truncated,
    framing_tokens - protocol_reserve AS token_error,
    -- A real tokenizer is never this far out; a server that cuts the prompt to fit is.
    coalesce(NOT estimated AND framing_tokens < -256 AND input_tokens < 0.7 * selected_tokens, FALSE) AS suspected_truncation,
    CASE WHEN cache_read_tokens IS NOT NULL AND stable_prefix_tokens IS NOT NULL
        THEN least(cache_read_tokens, stable_prefix_tokens) END AS prefix_hit_tokens,
    output_cap, protocol_reserve, safety_reserve,
    CAST(output_tokens AS DOUBLE) / nullif(output_cap, 0) AS output_use,
    CAST(framing_tokens AS DOUBLE) / nullif(protocol_reserve, 0) AS protocol_use,
    CASE WHEN framing_tokens IS NOT NULL
        THEN CAST(greatest(0, framing_tokens - protocol_reserve) AS DOUBLE) / nullif(safety_reserve, 0) END AS safety_use,
    CASE WHEN input_tokens IS NOT NULL THEN (
        greatest(0, input_tokens - coalesce(cache_read_tokens, 0) - coalesce(cache_write_tokens, 0)) * input_price
        + coalesce(cache_read_tokens, 0) * cache_read_price
        + coalesce(cache_write_tokens, 0) * cache_write_price
        + output_tokens * output_price
    ) / 1e6 END AS cost_usd,
    (
        cache_read_tokens * (input_price - cache_read_price)
        - coalesce(cache_write_tokens, 0) * (cache_write_price - input_price)
    ) / 1e6 AS cache_savings_usd,
    input_price, cache_read_price, provider_miss_reason, error, simulated, weight
FROM priced
