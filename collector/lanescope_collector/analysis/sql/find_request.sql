-- Allocations first, newest first.
SELECT span_id AS id, kind, time, start_ns
FROM _spans
WHERE kind IN ('allocation', 'model_call') AND $calls AND $condition
ORDER BY kind, start_ns DESC, revision DESC NULLS LAST, id
LIMIT 200
