-- Reads only rows near its range.
-- The calls that gave these responses, each as its allocation if it had one.
SELECT
    coalesce(allocation_id, call_id) AS id,
    CASE WHEN allocation_id IS NOT NULL THEN 'allocation' ELSE 'model_call' END AS kind,
    time, start_ns, service, response_id
FROM _current_calls
WHERE time BETWEEN $first AND $last AND response_id IN ($responses)
