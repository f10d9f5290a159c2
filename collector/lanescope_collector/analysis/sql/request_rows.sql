-- Reads only rows near its range.
-- Allocations with each of their calls, and calls that had no allocation.
SELECT
    coalesce(a.allocation_id, c.id) AS id, c.call_id,
    coalesce(a.policy_release, c.policy_release) AS policy_release,
    c.model,
    coalesce(a.error, c.error) AS error,
    a.starved, a.selected_tokens, a.dropped_candidates,
    c.input_tokens, c.token_error, c.cache_read_tokens, c.output_tokens, c.cost_usd,
    coalesce(a.conversation, c.conversation) AS conversation,
    coalesce(a.trace_id, c.trace_id) AS trace_id,
    coalesce(a.simulated, c.simulated) AS simulated
FROM (SELECT * FROM allocations WHERE time BETWEEN $first AND $last AND allocation_id IN ($ids)) AS a
FULL JOIN (
    SELECT
        coalesce(allocation_id, call_id) AS id, call_id, start_ns, policy_release, model, error, input_tokens, token_error,
        cache_read_tokens, output_tokens, cost_usd, conversation, trace_id, simulated
    FROM $shown_calls
    WHERE time BETWEEN $first AND $last AND coalesce(allocation_id, call_id) IN ($ids)
) AS c ON c.id = a.allocation_id
ORDER BY c.start_ns, 1, 2
