SELECT coalesce(allocation_id, $fallback_id) AS id, $fallback_id AS call_id, time, start_ns, service
FROM $view
WHERE $within AND $condition
ORDER BY start_ns DESC, 1, 2
LIMIT $limit
