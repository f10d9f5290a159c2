-- One row for each call whose items are known: what the cache could have served, and what was lost compared with the call `baseline_id`.
-- `expected_read_tokens` is what the cache model predicted. `other_lifetime_saving_usd` is what the route's other cache
-- lifetime would have saved on this call, and `user_spoke` marks the first call after a user message.
-- `serve`, `watch` and `ingest` keep this view current.
SELECT
    call_id, allocation_id, trace_id, time, start_ns, service, policy_release, provider, model,
    input_tokens, cache_read_tokens, reusable_tokens, lost_tokens,
    CASE WHEN lost_tokens IS NOT NULL
        THEN coalesce($lost_cost * coalesce(price_factor, 1), lost_tokens * saving_per_million / 1e6) END AS lost_usd,
    cause, candidate_id, candidate_role, shortfall, gap_seconds, provider_reason, simulated,
    conversation, baseline_id, item_kind, tool, tool_call_id, expected_read_tokens,
    lifetime_seconds, other_lifetime_saving_usd, user_spoke, tenant, task
FROM (
    SELECT
        c.*, p.input AS input_price, p.cache_read AS cache_read_price,
        p.cache_write AS cache_write_price, p.cache_write_1h AS cache_write_1h_price
    FROM _cache_calls AS c
    LEFT JOIN _prices AS p ON p.model = coalesce(c.price_model, c.model)
) AS priced
