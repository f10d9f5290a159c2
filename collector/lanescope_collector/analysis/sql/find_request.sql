-- Reads only rows near its range.
-- Allocations first, newest first. A call stands for its allocation, if it had one.
SELECT
    CASE WHEN kind = 'call' THEN coalesce(allocation_id, span_id) ELSE span_id END AS id,
    CASE WHEN kind = 'allocation' OR allocation_id IS NOT NULL THEN 'allocation' ELSE 'model_call' END AS kind,
    time, start_ns, service, response_id
FROM _spans
WHERE kind IN ($kinds) AND $calls AND $condition
ORDER BY 2, start_ns DESC, revision DESC NULLS LAST, 1
LIMIT 200
