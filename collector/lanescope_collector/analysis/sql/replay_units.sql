-- Reads only rows near its range.
SELECT
    unit AS name, service, conversation, count(*) AS requests,
    count(*) FILTER (WHERE by_candidates OR has_items) AS replayable,
    count(*) FILTER (WHERE by_candidates) AS allocations,
    coalesce(sum(input_cost_usd) FILTER (WHERE by_candidates OR has_items), 0) AS replayable_usd,
    coalesce(sum(input_cost_usd) FILTER (WHERE NOT (by_candidates OR has_items)), 0) AS other_usd,
    -- The proxy's calls begin before their allocations, and an application's after.
    min(least(start_ns, allocated_ns)) AS first_ns, max(greatest(start_ns, allocated_ns)) AS last_ns
FROM ($requests_query) AS requests
GROUP BY 1, 2, 3
ORDER BY first_ns, 1
