-- The calls that other instrumentations' spans and agents' logs tell of, with the lanescope.call above it if any.
WITH links AS (
    SELECT trace_id, span_id, parent_span_id, conversation, tenant, agent
    FROM _nearby
    WHERE kind IN ('model_call', 'other') AND trace_id IN (SELECT trace_id FROM _nearby WHERE kind = 'model_call')
),
lineage AS (
    SELECT
        c.trace_id, c.span_id, c.input_tokens, c.error, c.prompt_node, c.caching,
        [c.parent_span_id, p1.parent_span_id, p2.parent_span_id, p3.parent_span_id, p4.parent_span_id] AS ancestor_ids,
        -- Whose call it is, where only a span above it says so.
        coalesce(p1.conversation, p2.conversation, p3.conversation, p4.conversation) AS conversation,
        coalesce(p1.tenant, p2.tenant, p3.tenant, p4.tenant) AS tenant,
        coalesce(p1.agent, p2.agent, p3.agent, p4.agent) AS agent
    FROM _nearby AS c
    LEFT JOIN links AS p1 ON p1.trace_id = c.trace_id AND p1.span_id = c.parent_span_id
    LEFT JOIN links AS p2 ON p2.trace_id = c.trace_id AND p2.span_id = p1.parent_span_id
    LEFT JOIN links AS p3 ON p3.trace_id = c.trace_id AND p3.span_id = p2.parent_span_id
    LEFT JOIN links AS p4 ON p4.trace_id = c.trace_id AND p4.span_id = p3.parent_span_id
    WHERE c.kind = 'model_call' AND c.parent_span_id IS NOT NULL
),
ancestry AS (
    SELECT
        trace_id, span_id, input_tokens, error, prompt_node, caching, conversation, tenant, agent,
        unnest(ancestor_ids) AS ancestor_id
    FROM lineage
),
-- Each call inside another gives two rows: one about the inner span, and one about the outer.
nestings AS (
    SELECT
        i.trace_id,
        unnest([i.span_id, o.span_id]) AS span_id,
        unnest([TRUE, FALSE]) AS is_inner,
        unnest([o.prompt_node, i.prompt_node]) AS others_prompt_node,
        unnest([o.caching, i.caching]) AS others_caching,
        -- The inner span is the real call, unless only the outer one has its usage.
        i.input_tokens IS NULL AND o.input_tokens IS NOT NULL AS only_outer_counted,
        coalesce(i.input_tokens = o.input_tokens, TRUE) AS same_prompt,
        i.error AS inner_error, i.tenant, i.agent, coalesce(o.conversation, i.conversation) AS conversation,
        o.kind AS outer_kind, o.span_id AS outer_id, o.allocation_id, o.policy_release, o.output_cap,
        o.error AS outer_error,
        CASE WHEN o.input_tokens = i.input_tokens THEN o.cache_read_tokens END AS cache_read_tokens,
        CASE WHEN o.input_tokens = i.input_tokens THEN o.cache_write_tokens END AS cache_write_tokens,
        CASE WHEN o.input_tokens = i.input_tokens THEN o.cache_write_1h_tokens END AS cache_write_1h_tokens
    FROM ancestry AS i
    LEFT JOIN (SELECT * FROM _nearby WHERE kind IN ('call', 'model_call')) AS o
        ON o.trace_id = i.trace_id AND o.span_id = i.ancestor_id AND o.span_id <> i.span_id
    WHERE i.ancestor_id IS NOT NULL
),
context AS (
    SELECT
        trace_id, span_id,
        bool_or(outer_kind = 'model_call' AND CASE
            WHEN is_inner THEN only_outer_counted AND inner_error IS NULL
            ELSE NOT only_outer_counted
        END) AS repeated,
        bool_or(is_inner AND outer_error = 'context_overflow') AS overflowed,
        max(CASE WHEN is_inner AND outer_kind = 'call' THEN outer_id END) AS owner_id,
        max(CASE WHEN is_inner THEN allocation_id END) AS allocation_id,
        max(CASE WHEN is_inner THEN policy_release END) AS policy_release,
        max(CASE WHEN same_prompt THEN others_prompt_node END) AS prompt_node,
        max_by(others_caching, CASE WHEN same_prompt THEN others_prompt_node END) AS caching,
        max(conversation) AS conversation, max(tenant) AS tenant, max(agent) AS agent, max(output_cap) AS output_cap,
        max(cache_read_tokens) AS cache_read_tokens,
        max(cache_write_tokens) AS cache_write_tokens,
        max(cache_write_1h_tokens) AS cache_write_1h_tokens
    FROM nestings
    WHERE span_id IS NOT NULL
    GROUP BY trace_id, span_id
),
innermost AS (
    SELECT
        c.trace_id, c.span_id, c.time, c.start_ns, c.duration_ns, c.service, c.service_version, c.simulated, c.weight,
        c.dialect, c.provider, c.model, c.task, c.parent_conversation, c.gap, c.revision, c.accumulated,
        c.response_id, c.response_model, c.service_tier, c.server_pass, c.provider_miss_reason, c.dropped_thinking_blocks,
        c.input_tokens, c.output_tokens, c.reasoning_tokens, c.web_searches, c.output_truncated, c.output_estimated,
        c.price_model, c.price_guessed, c.price_factor, c.price_input, c.price_output, c.price_cache_read,
        c.price_cache_write, c.price_cache_write_1h, c.price_web_search, c.input_surcharge_usd, c.output_surcharge_usd,
        x.owner_id, x.allocation_id, x.policy_release,
        CASE WHEN c.error IS NOT NULL AND x.overflowed THEN 'context_overflow' ELSE c.error END AS error,
        coalesce(c.conversation, x.conversation) AS conversation,
        coalesce(c.tenant, x.tenant) AS tenant,
        coalesce(c.agent, x.agent) AS agent,
        coalesce(c.output_cap, x.output_cap) AS output_cap,
        coalesce(c.cache_read_tokens, x.cache_read_tokens) AS cache_read_tokens,
        coalesce(c.cache_write_tokens, x.cache_write_tokens) AS cache_write_tokens,
        coalesce(c.cache_write_1h_tokens, x.cache_write_1h_tokens) AS cache_write_1h_tokens,
        coalesce(c.prompt_node, x.prompt_node) AS prompt_node,
        coalesce(c.caching, x.caching) AS caching,
        -- A log gives each call a trace, and tells of it again as it learns more. A gateway can log one request twice.
        CASE
            WHEN c.revision IS NOT NULL THEN c.trace_id
            ELSE coalesce(c.call_id || ' ' || c.input_tokens || ' ' || c.output_tokens, c.trace_id || c.span_id)
        END AS account
    FROM _nearby AS c
    LEFT JOIN context AS x ON x.trace_id = c.trace_id AND x.span_id = c.span_id
    WHERE c.kind = 'model_call' AND NOT coalesce(x.repeated, FALSE)
),
fullest AS (
    SELECT * FROM innermost
    QUALIFY row_number() OVER (
        PARTITION BY account
        ORDER BY input_tokens IS NULL, revision DESC, response_id IS NULL, prompt_node IS NULL, start_ns, span_id
    ) = 1
)
SELECT
    *,
    -- Of several attempts in one lanescope.call, the last is the one that it describes.
    owner_id IS NOT NULL
        AND row_number() OVER (PARTITION BY trace_id, owner_id ORDER BY start_ns DESC, span_id) = 1 AS is_owned
FROM fullest
