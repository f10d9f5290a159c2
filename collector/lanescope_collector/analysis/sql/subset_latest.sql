SELECT coalesce(allocation_id, $fallback_id) AS id, start_ns
FROM $view
WHERE $within AND $condition
ORDER BY start_ns DESC, id
LIMIT $limit
