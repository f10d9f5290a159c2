-- One row for each request: an allocation with its last call, or a call that had no allocation.
SELECT
    coalesce(a.allocation_id, c.id) AS id,
    coalesce(a.time, c.time) AS time,
    coalesce(a.service, c.service) AS service,
    coalesce(a.policy_release, c.policy_release) AS policy_release,
    c.model,
    coalesce(a.error, c.error) AS error,
    a.starved, a.selected_tokens, a.dropped_candidates,
    c.input_tokens, c.token_error, c.cache_read_tokens, c.output_tokens,
    coalesce(a.conversation, c.conversation) AS conversation,
    coalesce(a.trace_id, c.trace_id) AS trace_id,
    coalesce(a.simulated, c.simulated) AS simulated
FROM (SELECT * FROM allocations WHERE time BETWEEN $first AND $last AND allocation_id IN ($ids)) AS a
FULL JOIN (
    SELECT
        coalesce(allocation_id, call_id) AS id, time, service, policy_release, model, error, input_tokens, token_error,
        cache_read_tokens, output_tokens, conversation, trace_id, simulated,
        row_number() OVER (PARTITION BY coalesce(allocation_id, call_id) ORDER BY start_ns DESC) AS recency
    FROM calls
    WHERE time BETWEEN $first AND $last AND coalesce(allocation_id, call_id) IN ($ids)
) AS c ON c.id = a.allocation_id
WHERE coalesce(c.recency, 1) = 1
ORDER BY 2 DESC, 1
