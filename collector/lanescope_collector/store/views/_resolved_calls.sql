-- Each real call once, however many sources saw it. Sightings are one call if they agree on the response and its input.
WITH sightings AS MATERIALIZED (
    SELECT
        *,
        CASE
            -- Not every source gives the provider's extra work an id.
            WHEN server_pass IS NOT NULL THEN 'extra work: ' || server_pass || output_tokens
            WHEN response_id IS NOT NULL THEN response_id
            -- A store can hold a call of pi's under two traces, since releases have named them differently.
            WHEN dialect = 'pi_log' THEN conversation || start_ns
            -- Monocle keeps traces of its own and no ids, so only the counts show that a framework reported the call too.
            WHEN (input_tokens, output_tokens) IN (
                SELECT (input_tokens, output_tokens) FROM _nearby WHERE dialect = 'monocle'
            ) THEN input_tokens || '+' || output_tokens
        END AS response
    FROM _sightings
),
-- Most calls are seen once, and never come into the windows below.
repeated AS (
    SELECT
        *,
        start_ns - lag(start_ns) OVER (PARTITION BY response ORDER BY start_ns) > 3600e9 AS is_an_hour_later
    FROM sightings
    WHERE response IN (SELECT response FROM sightings GROUP BY response HAVING count(*) > 1)
),
-- The deriver looks only an hour around a call, so to join beyond that would depend on the order of arrival.
nearby AS (
    SELECT
        * REPLACE (
            response || ' ' || count(*) FILTER (WHERE is_an_hour_later) OVER (PARTITION BY response ORDER BY start_ns) AS response
        ),
        -- Servers reuse short ids.
        length(response) >= 16 AS has_long_id
    FROM repeated
),
repeats AS (
    SELECT
        trace_id, call_id, response, start_ns, duration_ns, service, observer, is_logged, has_long_id,
        -- A log's clock is rough.
        is_logged AND has_long_id AS is_timeless,
        coalesce(output_tokens, min(output_tokens) OVER (PARTITION BY response, observer)) AS answer,
        coalesce(input_tokens, min(input_tokens) OVER (PARTITION BY response)) AS usage,
        -- The source that knows most comes first: the usage, then the allocation, then the exact request.
        row_number() OVER (
            PARTITION BY response
            ORDER BY
                input_tokens IS NULL, allocation_id IS NULL, shadow, dialect <> 'lanescope', is_logged,
                cache_read_tokens IS NULL, start_ns, trace_id, call_id
        ) AS rank,
        prompt_node, caching, conversation, parent_conversation, tenant, agent, task, service_version, output_cap,
        cache_read_tokens, cache_write_tokens, cache_write_1h_tokens
    FROM nearby
),
-- A cache or a mock gives one response again later, and that is another call. So sightings must overlap in time.
gaps AS (
    SELECT
        *,
        start_ns >= max(start_ns + greatest(duration_ns, 1)) OVER (
            PARTITION BY response, usage, is_timeless ORDER BY start_ns, rank
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS follows_a_gap
    FROM repeats
),
stretches AS (
    SELECT
        *,
        count(*) FILTER (WHERE follows_a_gap AND NOT is_timeless) OVER (
            PARTITION BY response, usage, is_timeless ORDER BY start_ns, rank
        ) AS stretch
    FROM gaps
),
-- Within one observer, two spans of ours are two calls. So are two of anyone's whose answers differ in length, or that
-- are in different traces and have a short id.
turns AS (
    SELECT
        *,
        dense_rank() OVER (
            PARTITION BY response, usage, stretch, observer
            ORDER BY CASE
                WHEN observer IN ('wire', 'allocator', 'monocle') THEN call_id
                WHEN is_timeless THEN ''
                WHEN is_logged THEN CAST(start_ns AS VARCHAR)
                WHEN has_long_id THEN concat(answer)
                ELSE concat(trace_id, answer)
            END
        ) AS turn
    FROM stretches
),
merged AS (
    SELECT
        trace_id, call_id,
        rank = min(rank) OVER one_call AS is_kept,
        arg_min(CASE WHEN is_logged THEN service END, rank) OVER one_call AS logged_service,
        arg_min(prompt_node, rank) OVER one_call AS prompt_node,
        arg_min(CASE WHEN prompt_node IS NOT NULL THEN caching END, rank) OVER one_call AS caching,
        arg_min(conversation, rank) OVER one_call AS conversation,
        arg_min(parent_conversation, rank) OVER one_call AS parent_conversation,
        arg_min(tenant, rank) OVER one_call AS tenant,
        arg_min(task, rank) OVER one_call AS task,
        arg_min(service_version, rank) OVER one_call AS service_version,
        arg_min(output_cap, rank) OVER one_call AS output_cap,
        arg_min(cache_read_tokens, rank) OVER one_call AS cache_read_tokens,
        arg_min(cache_write_tokens, rank) OVER one_call AS cache_write_tokens,
        arg_min(cache_write_1h_tokens, rank) OVER one_call AS cache_write_1h_tokens,
        -- A log has a subagent's name, where the proxy knows only that it is one.
        arg_min(agent, (NOT is_logged, rank)) OVER one_call AS agent
    FROM turns
    WINDOW one_call AS (PARTITION BY response, usage, stretch, turn)
)
SELECT
    s.* EXCLUDE (response, observer, is_logged) REPLACE (
        -- A call that the proxy had no name for belongs with the rest of its log. One that was allocated stays with that.
        coalesce(CASE WHEN s.service = 'proxy' AND s.allocation_id IS NULL THEN m.logged_service END, s.service) AS service,
        coalesce(m.prompt_node, s.prompt_node) AS prompt_node,
        coalesce(m.caching, s.caching) AS caching,
        coalesce(m.conversation, s.conversation) AS conversation,
        coalesce(m.parent_conversation, s.parent_conversation) AS parent_conversation,
        coalesce(m.tenant, s.tenant) AS tenant,
        coalesce(m.task, s.task) AS task,
        coalesce(m.agent, s.agent) AS agent,
        coalesce(m.service_version, s.service_version) AS service_version,
        coalesce(m.output_cap, s.output_cap) AS output_cap,
        coalesce(m.cache_read_tokens, s.cache_read_tokens) AS cache_read_tokens,
        coalesce(m.cache_write_tokens, s.cache_write_tokens) AS cache_write_tokens,
        coalesce(m.cache_write_1h_tokens, s.cache_write_1h_tokens) AS cache_write_1h_tokens
    )
FROM sightings AS s
LEFT JOIN merged AS m ON m.trace_id = s.trace_id AND m.call_id = s.call_id
WHERE coalesce(m.is_kept, TRUE)
