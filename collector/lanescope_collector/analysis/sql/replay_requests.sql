-- Each call, and each allocation that made none. A request with no conversation belongs to a stretch of time.
SELECT
    *,
    md5(service || '/' || coalesce(conversation, '/' || CAST(start_ns - start_ns % $slot_ns AS VARCHAR))) AS unit
FROM (
    SELECT
        c.call_key, a.allocation_id, c.input_cost_usd,
        coalesce(c.service, a.service) AS service,
        CASE WHEN NOT $by_time THEN coalesce(c.known_conversation, a.conversation) END AS conversation,
        coalesce(c.start_ns, a.start_ns) AS start_ns,
        coalesce(a.start_ns, c.start_ns) AS allocated_ns,
        -- A proxy in shadow sent all that it was given, so its calls are replayed like those that it only observed.
        coalesce(a.replayable AND NOT (a.is_on_wire AND a.shadow AND coalesce(c.has_items, FALSE)), FALSE) AS by_candidates,
        coalesce(c.has_items, FALSE) AS has_items
    FROM (
        SELECT
            trace_id || call_id AS call_key, allocation_id, service, known_conversation, start_ns, input_cost_usd,
            prompt_node IS NOT NULL AND input_tokens IS NOT NULL AND server_pass IS NULL AS has_items,
            CASE WHEN server_pass IS NULL THEN allocation_id END AS own_allocation_id
        FROM _priced_calls
        WHERE $calls AND $included AND (input_tokens IS NOT NULL OR allocation_id IS NULL)
    ) AS c
    FULL JOIN (
        SELECT *, coalesce(adapter_release LIKE 'wire-%', FALSE) AS is_on_wire
        FROM allocations
        WHERE $any_requests AND $included AND NOT beside_live
    ) AS a ON a.allocation_id = c.own_allocation_id
    -- A request that the proxy could not even read went out all the same, as a call of its own.
    WHERE c.call_key IS NOT NULL OR NOT (a.is_on_wire AND a.error IS NOT NULL)
) AS requests
WHERE $condition
