-- The real calls among other instrumentations' spans, each once, with the lanescope.call above it if any.
-- This is decided when reading, because a parent can arrive long after its child.
WITH links AS (
    SELECT trace_id, span_id, parent_span_id
    FROM _spans
    WHERE kind IN ('model_call', 'other') AND trace_id IN (SELECT trace_id FROM _spans WHERE kind = 'model_call')
),
ancestry AS (
    SELECT
        c.trace_id, c.span_id, c.input_tokens, c.error,
        unnest([c.parent_span_id, p1.parent_span_id, p2.parent_span_id, p3.parent_span_id, p4.parent_span_id]) AS ancestor_id
    FROM _spans AS c
    LEFT JOIN links AS p1 ON p1.trace_id = c.trace_id AND p1.span_id = c.parent_span_id
    LEFT JOIN links AS p2 ON p2.trace_id = c.trace_id AND p2.span_id = p1.parent_span_id
    LEFT JOIN links AS p3 ON p3.trace_id = c.trace_id AND p3.span_id = p2.parent_span_id
    LEFT JOIN links AS p4 ON p4.trace_id = c.trace_id AND p4.span_id = p3.parent_span_id
    WHERE c.kind = 'model_call'
),
-- Each call inside another gives two rows: one about the inner span, and one about the outer.
nestings AS (
    SELECT
        i.trace_id,
        unnest([i.span_id, o.span_id]) AS span_id,
        unnest([TRUE, FALSE]) AS is_inner,
        -- The inner span is the real call, unless only the outer one has its usage.
        i.input_tokens IS NULL AND o.input_tokens IS NOT NULL AS only_outer_counted,
        i.error AS inner_error,
        o.kind AS outer_kind, o.span_id AS outer_id, o.allocation_id, o.policy_release, o.conversation, o.output_cap,
        CASE WHEN o.input_tokens = i.input_tokens THEN o.cache_read_tokens END AS cache_read_tokens,
        CASE WHEN o.input_tokens = i.input_tokens THEN o.cache_write_tokens END AS cache_write_tokens
    FROM ancestry AS i
    JOIN _spans AS o ON o.trace_id = i.trace_id AND o.span_id = i.ancestor_id AND o.span_id <> i.span_id
    WHERE o.kind IN ('call', 'model_call')
),
context AS (
    SELECT
        trace_id, span_id,
        bool_or(outer_kind = 'model_call' AND CASE
            WHEN is_inner THEN only_outer_counted AND inner_error IS NULL
            ELSE NOT only_outer_counted
        END) AS repeated,
        max(CASE WHEN is_inner AND outer_kind = 'call' THEN outer_id END) AS owner_id,
        max(CASE WHEN is_inner THEN allocation_id END) AS allocation_id,
        max(CASE WHEN is_inner THEN policy_release END) AS policy_release,
        max(conversation) AS conversation,
        max(output_cap) AS output_cap,
        max(cache_read_tokens) AS cache_read_tokens,
        max(cache_write_tokens) AS cache_write_tokens
    FROM nestings
    GROUP BY trace_id, span_id
),
innermost AS (
    SELECT
        c.trace_id, c.span_id, c.time, c.start_ns, c.duration_ns, c.service, c.simulated, c.weight, c.dialect,
        c.provider, c.model, c.tenant, c.error, c.input_tokens, c.output_tokens, c.reasoning_tokens, c.output_truncated,
        c.price_input, c.price_output, c.price_cache_read, c.price_cache_write,
        x.owner_id, x.allocation_id, x.policy_release,
        coalesce(c.conversation, x.conversation) AS conversation,
        coalesce(c.output_cap, x.output_cap) AS output_cap,
        coalesce(c.cache_read_tokens, x.cache_read_tokens) AS cache_read_tokens,
        coalesce(c.cache_write_tokens, x.cache_write_tokens) AS cache_write_tokens,
        -- Servers reuse response ids, so one only marks a repeat between spans of a trace that overlap in time.
        -- Those with usage come first, so that they are the ones kept.
        lag(c.start_ns + c.duration_ns) OVER (
            PARTITION BY c.trace_id, coalesce(c.response_id, c.span_id) ORDER BY c.input_tokens IS NULL, c.start_ns, c.span_id
        ) > c.start_ns AND lag(c.start_ns) OVER (
            PARTITION BY c.trace_id, coalesce(c.response_id, c.span_id) ORDER BY c.input_tokens IS NULL, c.start_ns, c.span_id
        ) < c.start_ns + c.duration_ns AS twin
    FROM _spans AS c
    LEFT JOIN context AS x ON x.trace_id = c.trace_id AND x.span_id = c.span_id
    WHERE c.kind = 'model_call' AND NOT coalesce(x.repeated, FALSE)
)
SELECT
    *,
    -- Of several attempts in one lanescope.call, the last is the one that it describes.
    owner_id IS NOT NULL
        AND row_number() OVER (PARTITION BY trace_id, owner_id ORDER BY start_ns DESC, span_id) = 1 AS is_owned
FROM innermost
WHERE NOT coalesce(twin, FALSE)
